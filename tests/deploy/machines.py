"""Real machines on loopback, and a proxy that some of them sit behind."""

import json
import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

import psutil

from fedsap_app.common.machine import free_port
from fedsap_app.deploy import folders
from fedsap_app.federation.flower.environments import flower_environment
from tests.commands import cli
from tests.support import wait_for


def init(root, sites, host="127.0.0.1"):
    ports = set()
    while len(ports) < 2:
        ports.add(free_port())
    folders.init(host, sites, root, *ports, [])
    settings = root / "server/server.yaml"
    settings.write_text(settings.read_text().replace("0.0.0.0", "127.0.0.1"))
    return root / "server"


@contextmanager
def machine(folder, *arguments, environment=None):
    log = folder / "output.log"
    with log.open("wb") as output:
        process = psutil.Popen(
            [folder / "start.sh", *arguments],
            stdout=output,
            stderr=output,
            env=flower_environment() | (environment or {}),
            cwd="/",
        )
    try:
        yield process, log.read_text
    finally:
        if process.poll() is None:
            process.terminate()
            process.wait(60)
        print(log.read_text()[-3000:])


@contextmanager
def ready_server(folder, environment=None):
    with machine(folder, environment=environment) as (process, log):
        wait_for(lambda: "ready" in log() or process.poll() is not None)
        assert "ready" in log()
        yield process, log


def status(server):
    done = cli("deploy", "status", server, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def programs(process, word):
    found = []
    for child in process.children():
        with suppress(psutil.Error):
            if word in " ".join(child.cmdline()[:4]):
                found.append(child)
    return found


class _Tunnel(socketserver.StreamRequestHandler):
    def handle(self):
        method, target, _ = self.rfile.readline().decode().split()
        self.server.asked.append(target)
        while self.rfile.readline().strip():
            pass
        host, _, port = target.rpartition(":")
        if method != "CONNECT" or not host.endswith(".test"):
            self.wfile.write(b"HTTP/1.1 403 Forbidden\r\n\r\n")
            return
        with suppress(OSError), socket.create_connection(("127.0.0.1", int(port))) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: self.connection, self.connection: far}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(65536):
                other[source].sendall(data)


@contextmanager
def mock_proxy():
    """Yields its address and the targets that it was asked for. Only it knows the hosts *.test."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Tunnel) as server:
        server.asked, server.daemon_threads = [], True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}", server.asked
        finally:
            server.shutdown()


def behind(proxy):
    names = ("http_proxy", "https_proxy", "all_proxy")
    return dict.fromkeys([*names, *map(str.upper, names)], proxy) | {"no_proxy": "", "NO_PROXY": ""}
