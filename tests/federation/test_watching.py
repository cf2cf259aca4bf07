"""Following a run, and the small things that go wrong around one."""

import os
import signal
import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fedsap_app
from fedsap_app import InputError
from fedsap_app.common import events
from fedsap_app.common.machine import free_port
from fedsap_app.deploy.gateway import find_nginx
from tests.commands import cli
from tests.support import SMALL, small_run


def rounds_on_board(run):
    board = EventAccumulator(str(run / "tensorboard" / run.name)).Reload()
    return [event.step for event in board.Scalars("validation/head")]


def test_tensorboard_follows_a_run_and_its_resume(tmp_path):
    out, seen = tmp_path / "run", []
    settings = SMALL | {"tensorboard": True}
    fedsap_app.run(
        None, settings, out=out, quiet=True, on_round=lambda *_: seen.append(rounds_on_board(out))
    )
    assert seen == [[1], [1, 2], [1, 2, 3]]
    fedsap_app.resume(out, {"rounds": 4}, quiet=True)
    assert rounds_on_board(out) == [1, 2, 3, 4]


def test_compare_takes_the_callback_of_run(tmp_path):
    calls = []
    fedsap_app.compare(
        None,
        SMALL,
        methods=["local"],
        seeds=1,
        out=tmp_path / "c",
        quiet=True,
        on_round=lambda *call: calls.append(call),
    )
    (run,) = (tmp_path / "c/runs").iterdir()
    assert [number for number, _ in calls] == [1, 2, 3]
    assert all(f"{run.name}/validation/head" in metrics for _, metrics in calls)


def test_the_closing_step_says_how_far_it_is(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(events, "LINE_SECONDS", 0)
    fedsap_app.run(None, SMALL, out=tmp_path / "run")
    assert "Writing the models: 3 of 4 sites, 0:00:" in capsys.readouterr().out


def test_a_resume_deletes_no_report_and_clears_what_a_kill_left(tmp_path):
    run = small_run(tmp_path / "run", {"rounds": 1}).folder
    (run / "report.html").write_text("page")
    (run / "clients/.0.writing/new").mkdir(parents=True)
    fedsap_app.resume(run, {"report": False}, quiet=True)
    assert (run / "report.html").read_text() == "page"
    assert not [*run.glob("clients/.*")]
    fedsap_app.resume(run, {"rounds": 2}, quiet=True)
    assert [path.name for path in run.glob("*.html")] == ["report-after-1-rounds.html"]


def test_ctrl_c_inside_pydantic_ends_without_a_traceback():
    script = f"""
import os, sys, pydantic
from fedsap_app import cli
class Slow(pydantic.BaseModel):
    @pydantic.model_serializer
    def interrupted(self):
        os.kill(os.getpid(), {int(signal.SIGINT)})
        sum(range(10**7))
        while True: pass
cli.app.command("slow")(lambda: Slow().model_dump_json())
sys.argv[1:] = ["slow"]
cli.main()
"""
    done = subprocess.run(
        [sys.executable, "-c", script],
        capture_output=True,
        text=True,
        timeout=60,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert (done.returncode, done.stderr) == (130, "")


@pytest.mark.parametrize("command", ["predict", "deploy init", "deploy status", "cache prune"])
def test_help_is_plain(command):
    text = cli(*command.split(), "--help").stdout
    assert "Usage:" in text
    assert "\\" not in text
    assert command != "predict" or "Image files, or folders to search.  [required]" in text


def test_a_wrong_nginx_is_named(monkeypatch):
    monkeypatch.setenv("FEDSAP_NGINX", "/no/nginx")
    with pytest.raises(InputError, match="FEDSAP_NGINX=/no/nginx"):
        find_nginx("")


def test_a_server_that_is_down_is_one_line(tmp_path):
    (tmp_path / "config.toml").write_text(
        f'[superlink.f]\naddress = "127.0.0.1:{free_port()}"\ninsecure = true\n'
    )
    done = cli("run", "--superlink", "f", env=os.environ | {"FLWR_HOME": str(tmp_path)})
    assert (
        done.stderr
        == "Error: The SuperLink 'f' does not answer. Start the server, or its tunnel.\n"
    )
