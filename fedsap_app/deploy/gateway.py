"""The nginx gateway: the one thing that listens beyond loopback.

Flower serves nodes, operators and its own runtime on one port, and asks operators for no
credentials. The gateway passes the exact routes that a registered node uses, and nothing else.
"""

import os
import shutil

from fedsap_app.common.errors import InputError
from fedsap_app.deploy.layout import (
    AUTHORITY,
    SERVER_CERTIFICATE,
    SERVER_KEY,
    WORK,
    ServerSettings,
    address,
)

NODE_ROUTES = (
    "activate-node",
    "deactivate-node",
    "send-node-heartbeat",
    "pull-messages",
    "push-messages",
    "pull-object",
    "push-object",
    "confirm-message-received",
    "get-run",
    "get-fab",
)


def find_nginx(search_path: str) -> str:
    program = shutil.which("nginx", path=os.pathsep.join([search_path, "/usr/sbin"]))
    if program is None:
        raise InputError("The server needs nginx. On Debian or Ubuntu: sudo apt-get install nginx")
    return program


def nginx_config(server: ServerSettings) -> str:
    """Paths are relative to the server's folder, where this is saved and nginx is started."""
    # Each route names its own upstream path, so that nothing of the caller's path is passed on.
    routes = "\n".join(
        f"        location = /v1/fleet/{name} {{ proxy_pass https://superlink/v1/fleet/{name}; }}"
        for name in NODE_ROUTES
    )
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

        client_max_body_size 64m;
        proxy_http_version 1.1;
        proxy_set_header Connection "";
        proxy_buffering off;
        proxy_request_buffering off;
        proxy_read_timeout 300s;
        proxy_ssl_verify on;
        proxy_ssl_name localhost;
        proxy_ssl_trusted_certificate {AUTHORITY};

{routes}
        location / {{ return 403; }}
    }}
}}
"""
