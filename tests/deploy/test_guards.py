"""On real machines: strangers at the gateway and at a node's port, and sites that get stuck."""

import http.client
import os
import ssl
import time
from contextlib import ExitStack

import httpx
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.proto.message_pb2 import PushObjectRequest
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedsap_app.deploy import activity
from fedsap_app.deploy.layout import read_machine
from fedsap_app.results.folder import RunFolder
from tests.commands import cli
from tests.deploy.machines import init, machine, programs, ready_server
from tests.support import wait_for, write_sites

# A node whose link stalls after it has announced a reply, and a supervisor with little patience.
SITECUSTOMIZE = """
import os, sys, time
if "fedsap_app.deploy.node" in sys.orig_argv:
    from flwr.supernode.fleet_http_client import FleetHttpClient
    push = FleetHttpClient.PushObject
    def stalling(self, request):
        while b"NUMPY" in request.object_content[:300] and os.path.exists(os.environ["STALL"]):
            time.sleep(0.1)
        return push(self, request)
    FleetHttpClient.PushObject = stalling
elif "start" in sys.orig_argv:
    from fedsap_app.deploy import activity
    activity.SILENT_SECONDS = 15
"""


def answer_to_headers(server, route, length):
    """The gateway's status for a body that is announced and never sent."""
    context = ssl.create_default_context(cafile=server / "ca.crt")
    port = read_machine(server, {}).port
    connection = http.client.HTTPSConnection("127.0.0.1", port, context=context, timeout=20)
    try:
        headers = {"Content-Type": "application/protobuf", "Content-Length": str(length)}
        connection.request("POST", f"/v1/fleet/{route}", headers=headers)
        return connection.getresponse().status
    finally:
        connection.close()


def test_the_gateway_takes_no_large_body_from_a_stranger(tmp_path):
    server = init(tmp_path / "fed", ["a"])
    with ready_server(server):
        assert answer_to_headers(server, "push-object", 7 * 10**6) == 413
        assert answer_to_headers(server, "push-object", 5 * 10**6) == 401
        assert answer_to_headers(server, "activate-node", 10**5) == 413
        key = ec.generate_private_key(ec.SECP384R1())
        client = FleetHttpClient(
            f"https://{read_machine(server, {}).address}",
            interceptors=[NodeAuthHttpInterceptor(key, key.public_key())],
            verify=ssl.create_default_context(cafile=server / "ca.crt"),
        )
        with client, pytest.raises(httpx.HTTPStatusError, match="401") as refused:
            client.PushObject(PushObjectRequest(object_content=bytes(10**6)))
        assert "nginx" in refused.value.response.text


def test_no_site_stalls_the_others_and_its_port_needs_its_secret(tmp_path):
    data = write_sites(tmp_path / "data", {"a": (0, 1), "b": (1, 2), "c": (0, 2)})
    server = init(tmp_path / "fed", ["a", "b", "c"])
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    stalling = {"PYTHONPATH": path, "STALL": str(tmp_path / "stall")}
    operator = os.environ | {"FLWR_HOME": str(server / "operator")}

    def run(out, *words):
        words += "clients=3", "rounds=1", "report=false", "data.classes=zero,one,two"
        done = cli("run", *words, "--superlink", "federation", "--out", out, env=operator)
        assert done.returncode == 0, done.stdout + done.stderr
        return RunFolder(server / out).read_metrics()[0]

    with ExitStack() as stack:
        stack.enter_context(ready_server(server))
        for name in "abc":
            folder, extra = tmp_path / "fed/sites" / name, stalling if name == "c" else {}
            site, log = stack.enter_context(
                machine(folder, "--data", data / name, environment=extra)
            )
        (tmp_path / "stall").touch()
        first = run("stalled", "deadline=20")
        assert "deadline=20" in first["left_out"]["c"] and len(first["left_out"]) == 1
        assert first["seconds"] < 120  # Flower gives half an upload up after 180.
        (tmp_path / "stall").unlink()

        (node,), (worker,) = programs(site, "deploy.node"), programs(site, "deploy.worker")
        (port,) = (c.laddr.port for c in node.net_connections() if c.status == "LISTEN")
        with pytest.raises(httpx.HTTPStatusError, match="401"):
            RuntimeHttpClient(f"http://127.0.0.1:{port}").AcquireTask(AcquireTaskRequest())

        worker.suspend()
        wait_for(lambda: "The worker is frozen" in log(), 90)
        assert run("thawed")["left_out"] == {}


def test_a_worker_that_is_past_its_time_has_no_heartbeat(tmp_path, monkeypatch):
    monkeypatch.setattr(activity, "BEAT_SECONDS", 0.01)
    monkeypatch.setattr(activity, "SILENT_SECONDS", 2)
    watch = activity.Watchdog(tmp_path / "pulse")
    assert not watch.is_stuck(1)
    beating = activity.Heartbeat(tmp_path / "pulse")
    for _ in range(30):
        time.sleep(0.1)
        assert not watch.is_stuck(1)
    beating.allow(0)
    wait_for(lambda: watch.is_stuck(1), 20)
    assert not watch.is_stuck(2)
