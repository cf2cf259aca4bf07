#!/bin/sh
# Usage: install-programs.sh BIN_FOLDER
# The deployment tests need nginx, and libfaketime to shift a site's clock. This unpacks Debian's
# into BIN_FOLDER. It needs no root, and unlike installing the packages it starts no service.
set -eu
bin=$(cd "$1" && pwd)
wanted=
PATH="$bin:$PATH:/usr/sbin" command -v nginx >/dev/null || wanted=nginx
[ -f "$bin/libfaketime.so.1" ] || wanted="$wanted libfaketime"
[ -n "$wanted" ] || exit 0
if ! command -v apt-get >/dev/null; then
    echo "The deployment tests need these in $bin: $wanted" >&2
    exit 1
fi
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
chmod 755 "$scratch"
cd "$scratch"
mkdir -p lists/partial cache
set -- -qq -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch/cache"
apt-get "$@" update
apt-get "$@" download $wanted
for package in *.deb; do dpkg-deb --extract "$package" unpacked; done
find unpacked -type f \( -path '*/sbin/nginx' -o -name libfaketime.so.1 \) -exec cp {} "$bin" \;
