"""The manual's examples, and every method, under real Ray."""

import json
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest

import fedsap_app
from fedsap_app import Classifier, InputError
from fedsap_app.config.registry import METHODS
from fedsap_app.results.folder import RunFolder
from tests.federation.superlink import CONNECTION, private_superlink
from tests.support import QUICK, ROOT, models, needs, same, small_run

FEW = {"data.shots": 6, "data.common-per-class": 4, "alone": False}
SETTINGS = {
    method: {"method": method, "clients": 2, "rounds": 2, "device": "cpu", **QUICK}
    | FEW
    | needs(method)
    for method in METHODS
}
# Added to the example app, so that one start of Ray serves every method.
EVERY_METHOD = """
import json, pathlib
from fedsap_app.config.registry import load_method

@server.main()
def every_method(grid, context):
    main(grid, context)
    for method, overrides in json.loads({settings!r}).items():
        settings = fedsap_app.load_settings(None, overrides)
        out = pathlib.Path(context.run_config["out"]).with_name(method)
        load_method(method)(settings, out).start(grid)
"""


def test_a_users_method_and_model_run_under_ray(tmp_path, monkeypatch):
    shutil.copy(ROOT / "examples" / "my_method.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    plugins = ["method=my_method:SmallFeatures", "model.name=my_method:mlp", "custom.size=0.2"]
    seen, settings = {}, [*plugins, "clients=1", "rounds=2", "report=false"]
    fedsap_app.run(None, settings, out="run", on_round=seen.__setitem__)
    assert [(number, row["loss_weights/size"]) for number, row in seen.items()] == [
        (1, 0.2),
        (2, 0.2),
    ]
    last = RunFolder(tmp_path / "run").read_metrics()[-1]
    assert last["loss_weights"] == {"alignment": 1, "size": 0.2}
    assert last["train"]["gradient/size"] > 0
    with pytest.raises(InputError, match="--trust my_method:mlp"):
        Classifier(tmp_path / "run/clients/0")
    classifier = Classifier("run/clients/0", trust="my_method:mlp")
    assert classifier.probabilities([np.zeros((8, 8), np.uint8)]).shape == (1, 10)


def test_another_flower_app_runs_our_strategies_and_ray_equals_inline(tmp_path):
    app = shutil.copytree(ROOT / "examples" / "flower-app", tmp_path / "flower-app")
    with (app / "apps.py").open("a") as file:
        file.write(EVERY_METHOD.format(settings=json.dumps(SETTINGS)))
    with private_superlink() as environment:
        command = [
            "flwr",
            "run",
            app,
            CONNECTION,
            "--stream",
            "--run-config",
            f'out="{tmp_path}/ray/example"',
        ]
        command += ["--federation-config", "num-supernodes=2 client-resources-num-cpus=1"]
        done = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=600
        )
    assert "The bank has shape (10, 50)" in done.stdout + done.stderr
    for method, overrides in SETTINGS.items():
        inline = small_run(tmp_path / method, overrides)
        assert same(models(tmp_path / "ray" / method), models(inline.folder)), method


def test_the_scripts_among_the_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(ROOT / "examples" / "own_parts.py", run_name="__main__")
    (folder,) = tmp_path.glob("runs/*-shrink-*")
    assert RunFolder(folder).read_metrics()[-1]["train"]["gradient/length"] > 0
    assert f"3 {RunFolder(folder).read_summary()['validation']['head']}" in capsys.readouterr().out
    ended = runpy.run_path(ROOT / "examples" / "plain_pytorch.py")
    assert ended["bank"].present.all()
    assert ended["loss"] < 0.5
