"""The nginx gateway: the one thing that listens beyond loopback.

Flower serves nodes, operators and its own runtime on one port, and asks operators for no
credentials. The gateway passes the exact routes that a registered node uses, and nothing else.
Flower also reads a whole body before it checks who sent it, so the gateway asks about that first.
"""

import os
import shutil
import subprocess
from pathlib import Path

from fedsap_app.common.errors import InputError
from fedsap_app.deploy.layout import (
    ARRIVALS,
    AUTHORITY,
    ENCODING,
    PROGRESS_HEADER,
    SERVER_CERTIFICATE,
    SERVER_KEY,
    SITE_HEADER,
    WORK,
    ServerSettings,
    address,
)
from fedsap_app.federation.flower.environments import ADMIT, LARGE_ROUTES, NODE_ROUTES


def find_nginx(search_path: str) -> str:
    program = shutil.which(
        os.environ.get("FEDSAP_NGINX") or "nginx", path=os.pathsep.join([search_path, "/usr/sbin"])
    )
    if program is None and (given := os.environ.get("FEDSAP_NGINX")):
        raise InputError(
            f"FEDSAP_NGINX={given} is no program that can be run. Correct or unset it."
        )
    if program is None:
        raise InputError("The server needs nginx. On Debian or Ubuntu: sudo apt-get install nginx")
    return program


def nginx_command(program: str, folder: Path) -> list[str]:
    """Return the command that starts the gateway.

    Without `-e`, nginx first tries to open its system's log, and says so if it cannot.
    """
    usage = subprocess.run([program, "-h"], capture_output=True, text=True, check=False).stderr
    log = ["-e", "stderr"] if "-e filename" in usage else []  # Since 1.19.5.
    return [program, "-p", f"{folder}/", "-c", "nginx.conf", *log]


def nginx_config(server: ServerSettings) -> str:
    """Return nginx.conf.

    Paths are relative to the server's folder, where this is saved and nginx is started.
    """
    # Each route names its own upstream path, so that nothing of the caller's path is passed on.
    extra = {"activate-node": f" access_log {ARRIVALS} arrival if=$accepted;"}
    extra["send-node-heartbeat"] = f" access_log {ENCODING} encoding if=$is_encoding;"
    extra |= dict.fromkeys(LARGE_ROUTES, f" auth_request {ADMIT}; client_max_body_size 6m;")
    routes = "\n".join(
        f"        location = /v1/fleet/{name} {{ proxy_pass https://superlink/v1/fleet/{name};"
        f"{extra.get(name, '')} }}"
        for name in NODE_ROUTES
    )
    site_header, progress_header = (h.replace("-", "_") for h in (SITE_HEADER, PROGRESS_HEADER))
    temporary = "\n".join(
        f"    {kind}_temp_path {WORK}/nginx-{kind};"
        for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    return f"""\
# Written from server.yaml at every start: make changes there.
daemon off;
pid {WORK}/nginx.pid;
error_log stderr warn;
events {{ worker_connections 4096; }}

http {{
    access_log off;
    server_tokens off;
    log_format arrival '$http_flwr_public_key $http_{site_header}';
    log_format encoding '$http_flwr_public_key $msec $http_{progress_header}';
    map $status:$http_{progress_header} $is_encoding {{ "~^200:[0-9]{{1,3}}$" 1; default 0; }}
    limit_conn_zone $binary_remote_addr zone=addresses:1m;
    map $status $accepted {{ 200 1; default 0; }}
{temporary}

    upstream superlink {{
        server 127.0.0.1:{server.control_port};
        keepalive 32;
        keepalive_timeout 2s;
    }}

    server {{
        listen {address(server.listen, server.port)} ssl;
        ssl_certificate {SERVER_CERTIFICATE};
        ssl_certificate_key {SERVER_KEY};
        ssl_protocols TLSv1.2 TLSv1.3;

        client_max_body_size 16k;
        client_header_timeout 10s;
        limit_conn addresses 512;
        proxy_http_version 1.1;
        proxy_set_header Connection "";
        proxy_buffering off;
        proxy_request_buffering off;
        proxy_read_timeout 300s;
        proxy_ssl_verify on;
        proxy_ssl_name localhost;
        proxy_ssl_trusted_certificate {AUTHORITY};

{routes}
        location = {ADMIT} {{
            internal;
            client_max_body_size 6m;
            proxy_pass https://superlink{ADMIT};
            proxy_pass_request_body off;
            proxy_set_header Connection "";
            proxy_set_header Content-Length "";
        }}
        location / {{ return 403; }}
    }}
}}
"""
