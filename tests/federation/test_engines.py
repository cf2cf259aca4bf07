"""Real Ray, by itself and under Flower's SuperLink."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import threading
import venv
from pathlib import Path

import psutil
import pytest

from fedsap_app.common.machine import free_port
from fedsap_app.federation.flower.environments import offline_environment
from fedsap_app.results.folder import RunFolder
from tests.commands import FEDSAP, cli
from tests.deploy.machines import behind, mock_proxy
from tests.support import ROOT, blocks, checkpoint, models, same, small_run, wait_for

STOCK_STRATEGIES = """

@app.main()
def stock(grid, context):
    from flwr.serverapp.strategy import FedAdam, FedAvg, FedMedian

    arrays = fedsap_app.initial_arrays(context)
    for strategy in FedAvg(), FedAdam(eta=0.02), FedMedian():
        result = strategy.start(grid, arrays, 3)
        print("Learned:", result.evaluate_metrics_clientapp[3]["accuracy"])
"""


def marked(mark):
    """The living processes that inherited our mark."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("FEDSAP_TEST_MARK") == str(mark):
                found.append(process)
    return found


def call(*command, **options):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=600, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def clone(tmp_path):
    """A fresh repository with the working tree's files."""
    folder = tmp_path / "clone"
    for name in call("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    call("git", "init", "-q", cwd=folder)
    call("git", "add", ".", cwd=folder)
    call(
        "git",
        "-c",
        "user.name=t",
        "-c",
        "user.email=t@example.org",
        "commit",
        "-qm",
        "t",
        cwd=folder,
    )
    return folder


def test_ray_killed_and_resumed_equals_inline_uninterrupted(tmp_path):
    out, environment = tmp_path / "ray", os.environ | {"FEDSAP_TEST_MARK": str(tmp_path)}
    settings = {
        "clients": 4,
        "rounds": 40,
        "model.name": "cnn",
        "checkpoint-seconds": 0.2,
        "device": "cpu",
        "threads": 1,
        "report": False,
    }
    command = [*FEDSAP, "run", *(f"{k}={v}" for k, v in settings.items()), "--out", out]
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as launcher:
        wait_for(lambda: len(RunFolder(out).read_metrics()) >= 8 or launcher.poll() is not None)
        family = psutil.Process(launcher.pid).children(recursive=True)
        launcher.kill()
    assert len(family) > 5
    wait_for(lambda: not any(p.is_running() and p.status() != "zombie" for p in family), 30)
    assert 1 <= RunFolder(out).progress().round < 40

    done = cli("resume", out, "workers=1", env=environment)
    assert done.returncode == 0, done.stderr
    assert "Round 40/40" in done.stdout
    assert done.stdout.rstrip().endswith(str(out))
    assert not marked(tmp_path)
    inline = small_run(tmp_path / "inline", settings)
    assert same(checkpoint(out), checkpoint(inline.folder))
    assert same(models(out), models(inline.folder))
    assert RunFolder(out).read_summary()["per_client"] == inline.summary["per_client"]
    assert [row["round"] for row in RunFolder(out).read_metrics()] == list(range(1, 41))


def test_flwr_run_leaves_git_clean_follows_an_edit_and_runs_the_example(clone):
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        environment = offline_environment(Path(home)) | {
            "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(free_port()),
            "FEDSAP_TEST_MARK": home,
            "RAY_TMPDIR": home,
        }
        *command, option, shown = shlex.split(blocks("tutorials/flower.md", "sh")[0])
        changed = [option, f'{shown} method="fedproto" set="report=false"']
        config = Path(environment["FLWR_HOME"], "config.toml")
        config.parent.mkdir()
        own = '[superlink]\ndefault = "mine"\n[superlink.mine]\naddress = ":local:"\n'
        config.write_text(own)
        written = (clone / "pyproject.toml").stat().st_mtime_ns
        modes, watching = set(), threading.Event()

        def watch_ray():
            while not watching.wait(2):
                with contextlib.suppress(psutil.Error):
                    servers = (each for each in marked(home) if each.name() == "gcs_server")
                    modes.update(each.environ().get("RAY_AUTH_MODE") for each in servers)

        threading.Thread(target=watch_ray, daemon=True).start()
        try:
            logs = [call(*command, *extra, cwd=clone, env=environment) for extra in ([], changed)]
            assert call("git", "status", "--porcelain", cwd=clone) == ""
            with (clone / "server_app.py").open("a") as file:
                file.write(STOCK_STRATEGIES)
            stock = f'clients=2 data.partition="iid" train.lr=0.03 out="{clone.parent}/stock"'
            edited = call(*command, "--run-config", stock, cwd=clone, env=environment)
            watching.set()  # The example starts Ray as any Flower app does.
            example = call(
                "flwr", "run", "examples/quickstart", "mine", "--stream", cwd=clone, env=environment
            )
            options = {"cwd": clone, "env": environment, "capture_output": True, "text": True}
            refused = subprocess.run([*command, "--run-config", "train.lr=-1"], **options)
        finally:
            watching.set()
            for process in marked(home):  # The SuperLink that `flwr run` leaves running.
                with contextlib.suppress(psutil.NoSuchProcess):
                    for member in [*process.children(recursive=True), process]:
                        member.kill()
        assert config.read_text() == own
        assert modes == {"token"}
    assert (clone / "pyproject.toml").stat().st_mtime_ns == written
    first, second = (RunFolder(path).read_summary() for path in sorted(clone.glob("runs/*")))
    assert (first["method"], first["clients"], first["rounds"]) == ("fedsap", 20, 20)
    assert min(first["accuracy"]["head"], first["accuracy"]["prototype"]) > 0.9
    assert (second["method"], second["clients"], second["rounds"]) == ("fedproto", 4, 3)
    assert "Round 20/20" in logs[0]
    assert len(list(clone.glob("runs/*/report.html"))) == 1
    assert "deprecated" not in logs[0]
    learned = re.findall(r"Learned: (\S+)", edited)
    assert len(learned) == 3 and min(map(float, learned)) > 0.7
    assert float(re.search(r"nearest prototype: (\S+)", example)[1]) > 0.8
    assert refused.returncode == 1 and "train.lr" in refused.stdout + refused.stderr
    assert "Traceback" not in refused.stdout + refused.stderr


def test_flowers_own_ray_stays_on_loopback():
    """Nothing is started here, so that a failure opens no port."""
    script = (
        "import sys; sys.argv[0] = 'flwr-simulation'; import flwr.simulation.app, client_app; "
        "from ray._private import ray_constants; print(ray_constants.ENABLE_RAY_CLUSTER)"
    )
    plain = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    assert call(sys.executable, "-c", script, cwd=ROOT, env=plain).strip() == "False"


def test_a_failed_run_exits_1_without_a_traceback_and_uses_no_proxy(tmp_path):
    with mock_proxy() as (proxy, asked):
        environment = os.environ | behind(proxy)
        done = cli("run", "clients=1", "train.lr=1e30", "--out", tmp_path / "run", env=environment)
    assert not asked
    assert done.returncode == 1
    assert "diverged" in done.stderr
    assert "Traceback" not in done.stdout + done.stderr


def test_an_installed_wheel_runs_a_preset_under_ray_from_anywhere(clone, tmp_path):
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", clone)
    shutil.rmtree(clone)
    # A new environment that borrows our dependencies, but not our own editable install.
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (wheel,) = tmp_path.glob("dist/*.whl")
    call(python, "-m", "pip", "install", "--no-deps", "--no-index", "--ignore-installed", wheel)
    (work := tmp_path / "some where").mkdir()
    assert str(packages) in call(
        python, "-c", "import fedsap_app; print(fedsap_app.__file__)", cwd=work
    )
    call(
        python.parent / "fedsap", "run", "digits", "clients=1", "rounds=1", "report=false", cwd=work
    )
    assert len(list(work.glob("runs/*/summary.json"))) == 1
    call(
        python.parent / "fedsap",
        "deploy",
        "init",
        "--host",
        "h",
        "--sites",
        "a",
        "--out",
        "f",
        cwd=work,
    )
    assert (work / "f/sites/a/compose.yaml").exists()
