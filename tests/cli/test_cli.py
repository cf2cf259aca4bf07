import os
import subprocess
import sys

import pytest

from fedsap_app.common import machine
from fedsap_app.common.events import RoundDone
from fedsap_app.common.machine import Workers
from fedsap_app.federation.engines.display import Display
from fedsap_app.federation.engines.grids import simulated_nodes
from tests.commands import cli
from tests.support import FaultyGrid

# Runs the command line, then lists the slow imports that it made.
WATCHED = """
import atexit, sys
atexit.register(lambda: print([m for m in ("torch", "flwr", "ray") if m in sys.modules]))
from fedsap_app.cli import main
main()
"""


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("run train.lrr=0.1", "Did you mean train.lr?"),
        ("run method=fedsapp", "Did you mean fedsap?"),
        ("run mnsit", "Did you mean mnist?"),
        ("run data.source=absent.npz", "absent.npz"),
        ("run method=fedlda", "frozen pretrained encoder"),
        ("run data.ways=11", "data.ways=10"),
        ("run data.shots=500", "data.shots=23"),
        ("run data.shots=2", "data.share-minimum=1"),
        ("run data.partition=natural", "data.partition=iid"),
        ("resume nowhere", "not a run folder"),
    ],
)
def test_bad_input_exits_2_before_torch_or_ray_load(tmp_path, arguments, expected):
    command = [sys.executable, "-c", WATCHED, *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stdout.strip()) == (2, "[]")
    assert expected in done.stderr
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_inspect_shows_the_site_by_class_table(sites):
    done = cli("inspect", "own-images", f"data.source={sites}")
    assert "270 images, 4 classes, 3 clients" in done.stdout
    row = next(line.split() for line in done.stdout.splitlines() if line.startswith("three"))
    assert row[1] == "-"
    assert sum(map(int, row[2].split("/"))) == 30


@pytest.mark.parametrize("terminal", [True, False])
def test_a_terminal_gets_a_bar_and_anything_else_a_line(capsys, monkeypatch, terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    with Display() as display:
        detail = "0:00:30 left, loss 0.5"
        display.take(RoundDone(text=f"Round 5/20, {detail}", round=5, rounds=20, detail=detail))
        display.show("[bold]a site[/bold]")
    shown = capsys.readouterr().out
    assert ("━" in shown) == terminal
    assert "0:00:30 left" in shown
    assert "[bold]a site[/bold]" in shown


@pytest.mark.parametrize(
    ("cores", "gpus", "clients", "expected"),
    [(2, 0, 20, (2, 0.0)), (16, 1, 20, (4, 0.25)), (16, 2, 5, (5, 0.333)), (16, 4, 2, (2, 1.0))],
)
def test_gpus_are_shared_among_workers(monkeypatch, cores, gpus, clients, expected):
    monkeypatch.setattr(machine, "count_cores", lambda: cores)
    workers = Workers.plan(clients, 1, gpus)
    assert (workers.count, workers.gpu_share) == expected


def test_an_idle_gpu_gets_the_exact_flag(tmp_path, monkeypatch, caplog):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Mock (UUID: GPU-1)'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    FaultyGrid(simulated_nodes(1)).serve(tmp_path / "run", {"device": "auto", "rounds": 1})
    flag = "--federation-config 'num-supernodes=1 client-resources-num-cpus=1 "
    assert flag + "client-resources-num-gpus=1.0" in caplog.text


def test_help_lists_an_argument_once_with_its_text():
    assert cli("resume", "--help").stdout.count("The run folder.") == 1
