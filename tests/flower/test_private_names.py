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

from fedsap_app import RunError, flower
from fedsap_app.flower.environments import offline_environment
from fedsap_app.flower.messages import as_server, failed_reply, set_id, why_lost
from fedsap_app.flower.patching import patch
from fedsap_app.flower.routes import NODE_ROUTES

PATCH_EVERYTHING = """
from fedsap_app.flower import node_tasks, private_ray, superlink, supernode
from flwr.superlink import main
node_tasks.poll_sooner()
private_ray.drop_dashboard_and_autoscaler()
supernode.adapt_supernode(None)
superlink.add_admission()
assert main._get_middleware()[0].cls is superlink.with_admission
"""
SHOW_CONNECTION = """
import sys, flwr.cli.app
sys.argv = ["flwr", "local-simulation"]
import fedsap_app.engines.flwr_run
from flwr.cli.flower_config import read_superlink_connection
print(read_superlink_connection("local-simulation").options.backend.client_resources.num_gpus)
"""


def python(script, environment):
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_every_name_is_there_and_every_patch_applies(tmp_path):
    names = [each.name for each in pkgutil.iter_modules(flower.__path__, "fedsap_app.flower.")]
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


def test_the_local_connection_follows_the_gpu_and_is_written_nowhere(tmp_path):
    environment = offline_environment(tmp_path) | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    (smi := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Mock'\n")
    smi.chmod(0o755)
    (config := tmp_path / "flwr/config.toml").parent.mkdir()
    own = '[superlink]\ndefault = "mine"\n[superlink.mine]\naddress = ":local:"\n'
    edited = '[superlink.local-simulation]\naddress = ":local:"\noptions.num-supernodes = 3\n'
    edited += "options.backend.client-resources.num-gpus = 1.0\n"
    for text, share in (own, "0.25"), (own + edited, "1.0"):
        config.write_text(text)
        assert python(SHOW_CONNECTION, environment)[-1] == share
        assert config.read_text() == text
    config.write_text(own)
    smi.write_text("#!/bin/sh\n")
    assert float(python(SHOW_CONNECTION, environment)[-1]) == 0
