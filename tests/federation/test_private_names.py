"""Each of these fails if Flower or Ray moves a private name that we rely on, or stops using it."""

import inspect
import os
import pkgutil
import subprocess
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
from flwr.app import Error, Message, RecordDict

from fedsap_app import RunError
from fedsap_app.federation import flower
from fedsap_app.federation.flower.environments import NODE_ROUTES, offline_environment, patch
from fedsap_app.federation.flower.runtime import as_server, failed_reply, set_id, why_lost
from tests.support import ROOT

PATCH_EVERYTHING = """
from fedsap_app.federation.flower import environments, superlink, supernode
from flwr.superlink import main
supernode.poll_sooner()
environments.drop_dashboard_and_autoscaler()
supernode.adapt_supernode(None)
superlink.add_admission()
assert main._get_middleware()[0].cls is superlink.with_admission
"""
SHOW_SUBMISSION = """
import importlib, sys, flwr.cli.app
from flwr.common.config import parse_config_args
def show(app, project, federation, connection, run_config, federation_config, *rest):
    print(connection.address, parse_config_args(federation_config))
importlib.import_module("flwr.cli.run.run")._run_with_control_api = show
sys.argv = ["flwr", "run", *sys.argv[1:]]
flwr.cli.app.app()
"""


def python(script, environment, *words):
    command = [sys.executable, "-c", script, *words]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_every_name_is_there_and_every_patch_applies(tmp_path):
    names = [each.name for each in pkgutil.iter_modules(flower.__path__, f"{flower.__name__}.")]
    python(f"import {', '.join(names)}\n{PATCH_EVERYTHING}", offline_environment(tmp_path))


def test_a_patch_of_a_name_that_has_gone_is_an_error():
    with pytest.raises(RunError, match="has no renamed"):
        patch(SimpleNamespace(), "renamed", lambda old: old)


@pytest.mark.parametrize(
    ("module", "use"),
    [
        ("flwr.supernode.start_client_internal", "time.sleep(3)"),
        ("flwr.supernode.start_client_internal", "= _pull_and_store_message("),
        ("flwr.supernode.fleet_http_connection", "FleetHttpClient.from_server_address("),
        ("flwr.supernode.runtime.run_clientapp", "= pull_and_inflate_object_from_tree("),
        ("flwr.supercore.retry.http_retry", "Connection attempt failed"),
        ("flwr.supercore.retry.http_retry", "Connection successful"),
        ("flwr.superlink.grid.http_grid", "self._runtime_client"),
        ("ray._private.node", "self.start_api_server("),
        ("ray._private.node", "self.start_monitor("),
        *(("flwr.supernode.fleet_http_client", f"/{route}") for route in NODE_ROUTES),
    ],
)
def test_what_we_replace_or_look_for_is_still_used(module, use):
    assert use in inspect.getsource(import_module(module))


def test_a_lost_message_is_told_from_a_failed_app():
    with as_server():
        set_id(message := Message(RecordDict(), 7, "train"), "ours")
        raised, gone = failed_reply(message, "why"), Message(Error(5, "?"), reply_to=message)
    assert raised.metadata.reply_to_message_id == "ours"
    assert (why_lost(raised), why_lost(gone)) == (None, "it went offline")


def test_the_local_connection_fits_the_run_and_the_gpu_and_is_written_nowhere(tmp_path):
    environment = offline_environment(tmp_path) | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    (smi := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Mock'\n")
    smi.chmod(0o755)
    (config := tmp_path / "flwr/config.toml").parent.mkdir()

    def submitted(text, *words):
        config.write_text(text)
        lines = python(SHOW_SUBMISSION, environment, ROOT, "local-simulation", *words)
        assert config.read_text() == text
        return lines[-1]

    own = '[superlink]\ndefault = "mine"\n[superlink.mine]\naddress = ":local:"\n'
    line = submitted(own, "--federation-config", "client-resources-num-cpus=2")
    assert "'num-supernodes': 20, 'client-resources-num-cpus': 2" in line
    assert "'client-resources-num-gpus': 0.25" in line
    named = own + '[superlink.local-simulation]\naddress = "127.0.0.1:1"\n'
    assert submitted(named) == "127.0.0.1:1 {}"
    smi.write_text("#!/bin/sh\n")
    line = submitted(own, "--run-config", "clients=4")
    assert "'num-supernodes': 4" in line and "'client-resources-num-gpus': 0.0" in line
