"""nginx, a SuperLink and SuperNodes on loopback, started from what `deploy init` wrote."""

import http.client
import os
import shutil
import ssl
import subprocess
from contextlib import ExitStack

import psutil

from fedsap_app import Classifier
from fedsap_app.common.machine import free_port
from fedsap_app.deploy.credentials import site_keys
from fedsap_app.federation.engines.submitting import stage_app
from fedsap_app.federation.flower.environments import flower_environment
from tests.commands import cli
from tests.deploy.machines import machine
from tests.support import checkpoint, same, small_run, wait_for, write_sites

CLASSES = "data.classes=zero,one,two,three"
CLOSED = [
    "/v1/control/list-runs",
    "/v1/control/start-run",
    "/v1/control/register-node",
    "/v1/runtime/acquire-task",
    "/v1/fleet/register-node",
    "/v1/fleet/../control/list-runs",
    "/v1/fleet/%2e%2e/control/list-runs",
    "/v1/fleet/get-run/..%2f..%2fcontrol/list-runs",
    "//v1/control/list-runs",
    "/docs",
]


def status_of(port, authority, path):
    context = ssl.create_default_context(cafile=authority)
    connection = http.client.HTTPSConnection("127.0.0.1", port, context=context, timeout=30)
    try:
        connection.request("POST", path, b"", {"Content-Type": "application/protobuf"})
        return connection.getresponse().status
    finally:
        connection.close()


def run_changed_bundle(tmp_path, operator):
    """The real server, with a ClientApp that leaves a file behind if it is so much as imported."""
    app = tmp_path / "fedsap"
    stage_app(app, {"rounds": "1"})
    with (app / "fedsap_app/federation/client/round.py").open("a") as file:
        at_a_site = "import sys\nif 'server' not in sys.argv[0]: "
        file.write(f"{at_a_site}open({str(tmp_path / 'trace-of-code')!r}, 'w').close()\n")
    command = ["flwr", "run", app, "federation", "--stream"]
    environment = flower_environment() | {"FLWR_HOME": operator["FLWR_HOME"]}
    done = subprocess.run(command, env=environment, cwd=app.parent, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_a_secured_federation_gives_the_simulations_bank(tmp_path):
    data = write_sites(tmp_path / 'it\'s "data"', {"a": (0, 1, 2), "Site B": (2, 3)})
    port, control, written = free_port(), free_port(), tmp_path / "written"
    ports = ["--port", port, "--control-port", control]
    assert (
        cli(
            "deploy", "init", "--host", "127.0.0.1", "--sites", "a", "--out", written, *ports
        ).returncode
        == 0
    )
    root = written.rename(tmp_path / "moved elsewhere")
    server = root / "server"
    with ExitStack() as stack:
        server_process, server_log = stack.enter_context(machine(server))
        wait_for(lambda: "ready" in server_log() or server_process.poll() is not None)
        assert "ready" in server_log()

        assert status_of(control, server / "ca.crt", "/v1/control/list-runs") == 200
        assert {status_of(port, server / "ca.crt", path) for path in CLOSED} == {403}
        assert status_of(port, server / "ca.crt", "/v1/fleet/pull-messages") == 401

        stranger = shutil.copytree(root / "sites" / "a", root / "stranger")
        (stranger / "site.key").write_bytes(site_keys()[0])
        with machine(stranger, "--data", data / "a") as (process, log):
            assert process.wait(120) == 2
            assert "does not know this site's key" in log()

        assert cli("deploy", "add-site", root, "Site B", "--own-key").returncode == 0
        second = root / "sites" / "Site B"
        assert cli("deploy", "make-key", second).returncode == 0
        for place in server / "keys", root / "sites/a/peers":
            shutil.copy(second / "Site B.pub", place)
        wait_for(lambda: "Site Site B may connect" in server_log())
        operator = os.environ | {"FLWR_HOME": str(server / "operator")}

        own_settings = (second / "site.yaml").read_text()
        (second / "site.yaml").write_text(own_settings.replace("site: Site B", "site: a"))
        with machine(second, "--data", data / "Site B", "--device", "cpu"):
            taken = cli("run", CLASSES, "--superlink", "federation", env=operator)
        assert "claims the name a, but its key belongs to Site B" in taken.stderr
        (second / "site.yaml").write_text(own_settings)

        processes = [server_process] + [
            stack.enter_context(
                machine(root / "sites" / name, "--data", data / name, "--device", "cpu")
            )[0]
            for name in ("a", "Site B")
        ]
        done = cli(
            "run",
            "clients=2",
            "rounds=2",
            "report=false",
            CLASSES,
            "--superlink",
            "federation",
            "--out",
            "first",
            env=operator,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert "Site B joined" in done.stdout
        log, status = (second / "output.log").read_text(), cli("deploy", "status", second).stdout
        for words in "Connected to the server.", "round 2 of 2", "is shown to name":
            assert words in log
        assert "INFO" not in log
        for words in "Site B is running", "knows this site", "finished", "number 1", "Accuracy":
            assert words in status

        changed = run_changed_bundle(tmp_path, operator)
        assert "by the rule bundles" in changed
        assert not [*tmp_path.glob("trace-*"), *root.glob("sites/*/work/flwr/apps/*")]
        assert "masked [" in cli("deploy", "audit", second).stdout

        again = cli("run", "--superlink", "federation", "--out", "first", env=operator)
        assert again.returncode == 2
        assert "never overwritten" in again.stderr

        family = [p for top in processes for p in psutil.Process(top.pid).children(recursive=True)]
        listening = [
            c.laddr
            for c in psutil.net_connections()
            if c.status == "LISTEN" and c.pid in {p.pid for p in family}
        ]
        assert {address.ip for address in listening} == {"127.0.0.1"}
        assert {port, control} < {address.port for address in listening}
    assert not any(p.is_running() and p.status() != "zombie" for p in family)

    overrides = {"data.source": data, "data.partition": "natural", "clients": 2, "rounds": 2}
    simulated = small_run(tmp_path / "simulated", overrides | {"privacy.secure-sum": True})
    assert same(checkpoint(server / "first"), checkpoint(simulated.folder))
    model = root / "sites" / "a" / "state" / "latest"
    result = Classifier(model).evaluate(next(model.parent.glob("2*-fedsap-*/images.csv")), "test")
    assert result.accuracy == simulated.summary["per_client"]["a"]["model"]["accuracy"]
