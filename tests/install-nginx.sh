#!/bin/sh
# Usage: install-nginx.sh BIN_FOLDER
# Unless there is an nginx already, unpacks Debian's into BIN_FOLDER. This needs no root, and
# unlike installing the package it starts no service.
set -eu
bin=$(cd "$1" && pwd)
if PATH="$bin:$PATH:/usr/sbin" command -v nginx >/dev/null; then exit 0; fi
if ! command -v apt-get >/dev/null; then
    echo "The deployment tests need nginx. Install it, then run them again." >&2
    exit 1
fi
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
chmod 755 "$scratch"
cd "$scratch"
mkdir -p lists/partial cache
set -- -qq -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch/cache"
apt-get "$@" update
apt-get "$@" download nginx
dpkg-deb --extract nginx_*.deb unpacked
cp unpacked/usr/sbin/nginx "$bin/nginx"
