"""A real federation through its life, behind a proxy: check, restart, renew, remove and fetch."""

import os
import shutil
import subprocess
import sysconfig
from contextlib import ExitStack
from pathlib import Path

from fedsap_app.common.code import version
from fedsap_app.deploy.gateway import find_nginx
from fedsap_app.deploy.status import read_status
from fedsap_app.federation.flower.environments import flower_environment
from fedsap_app.results.folder import RunFolder
from tests.commands import FEDSAP, cli
from tests.deploy.machines import behind, init, machine, mock_proxy, programs, ready_server, status
from tests.support import checkpoint, same, small_run, wait_for, write_sites

LINK = ("--superlink", "federation")
CLASSES = "data.classes=zero,one,two,three,four"
OLD_NGINX = """#!/bin/sh
case "$*" in
  -h) exit 0 ;;
  *" -e "*) echo 'nginx: invalid option: "e"' >&2; exit 1 ;;
esac
exec {real} -e stderr "$@"
"""


def shifted(by):
    library = Path(sysconfig.get_path("scripts")) / "libfaketime.so.1"
    assert library.exists(), "run: sh tests/install-programs.sh .venv/bin"
    return {"LD_PRELOAD": str(library), "FAKETIME": by, "FAKETIME_DONT_FAKE_MONOTONIC": "1"}


def online(server):
    return [site.name for site in read_status(server).sites if site.online]


def test_a_federation_outlives_restarts_renewals_and_a_removal(tmp_path):
    data = write_sites(tmp_path / "data", {"a": (0, 1, 2), "b": (2, 3), "c": (3, 4)})
    server = init(tmp_path / "fed", ["a", "b", "c"], "fl.test")
    site = {name: tmp_path / "fed/sites" / name for name in "abc"}
    with ExitStack() as stack:
        proxy, asked = stack.enter_context(mock_proxy())
        operator = os.environ | behind(proxy) | {"FLWR_HOME": str(server / "operator")}
        with (site["b"] / "site.yaml").open("a") as file:
            file.write("# Our proxy.\n")
        text = (site["b"] / "site.yaml").read_text().replace("proxy: null", f"proxy: {proxy}")
        (site["b"] / "site.yaml").write_text(text)
        first = stack.enter_context(ExitStack())
        boss, _ = first.enter_context(ready_server(server, behind(proxy)))
        running = {
            name: stack.enter_context(
                machine(
                    folder, "--data", data / name, environment={} if name == "b" else behind(proxy)
                )
            )
            for name, folder in site.items()
        }
        (server / "keys/._a.pub").write_bytes(b"\x00\x05\x16\x07")
        wait_for(lambda: len(online(server)) == 3)
        assert status(server)["sites"][0] == {
            "name": "a",
            "online": True,
            "device": "cpu",
            "version": version(),
            "encoded": None,
        }

        # Everything that can die does, and the operator's one command still ends well.
        run, settings = RunFolder(server / "long"), ["rounds=7", "report=false", "quorum=1.0"]
        command = [*FEDSAP, "run", "clients=3", CLASSES, *settings, *LINK, "--out", "long"]
        follower = subprocess.Popen(command, env=operator, stdout=subprocess.PIPE, text=True)
        stack.callback(follower.kill)

        def after(rounds):
            wait_for(lambda: len(run.read_metrics()) >= rounds or follower.poll() is not None)

        after(1)
        (worker,) = programs(running["b"][0], "deploy.worker")
        worker.suspend()
        wait_for(lambda: "it waits for b." in cli("deploy", "status", env=operator).stdout)
        worker.kill()
        after(3)
        programs(boss, "flower.superlink")[0].kill()
        after(4)
        first.close()
        _, server_log = stack.enter_context(ready_server(server, behind(proxy)))
        output = follower.communicate(timeout=300)[0]
        assert follower.returncode == 0, output
        assert output.count("carries it on") == 2
        assert [row["round"] for row in run.read_metrics()] == list(range(1, 8))
        natural = {"data.source": data, "data.partition": "natural", "clients": 3, "rounds": 7}
        natural["privacy.secure-sum"] = True
        assert same(checkpoint(run.path), checkpoint(small_run(tmp_path / "sim", natural).folder))

        # A new host name, and a new key in the middle of a run, with nothing restarted by hand.
        assert cli("deploy", "renew", server, "--host", "new.test").returncode == 0
        wait_for(lambda: "ready at new.test" in server_log())
        assert "# Our proxy." in (site["b"] / "site.yaml").read_text()

        command = [*FEDSAP, "resume", "long", "rounds=500", *LINK]
        follower = subprocess.Popen(command, env=operator, stderr=subprocess.PIPE, text=True)
        stack.callback(follower.kill)
        after(8)
        old_key = (site["a"] / "site.key").read_bytes()
        (server / "keys/empty.pub").touch()
        assert cli("deploy", "renew", site["a"]).returncode == 0
        wait_for(lambda: (site["a"] / "site.key").read_bytes() != old_key)
        after(len(run.read_metrics()) + 2)
        assert "a fresh run is needed" in cli("deploy", "remove-site", "c", cwd=server).stdout
        assert running["c"][0].wait(120) == 2
        assert "the site was removed" in running["c"][1]()
        wait_for(lambda: list(run.progress().members) == ["a", "b"])
        after(len(run.read_metrics()) + 2)
        assert "fedsap resume" in cli("deploy", "stop", server).stdout
        assert "was stopped" in follower.communicate(timeout=120)[1]
        assert [(r["status"], r["waiting_for"]) for r in status(server)["runs"]] == [
            ("stopped", [])
        ]
        done = cli(
            "resume", "long", f"rounds={run.progress().round}", "report=true", *LINK, env=operator
        )
        assert "a fresh run is needed" in done.stdout, done.stderr
        assert run.read_summary()["removed_sites"] == ["c"]

        assert cli("deploy", "fetch", "long", env=operator, cwd=tmp_path).returncode == 0
        for name in "summary.json", "report.html":
            assert (tmp_path / "long" / name).read_bytes() == (run.path / name).read_bytes()
        assert "2 " in cli("deploy", "models", site["a"]).stdout
    assert {target.partition(":")[0] for target in asked} == {"fl.test", "new.test"}


def test_check_names_each_fault_and_start_stops_on_it(tmp_path):
    data = write_sites(tmp_path / "data", {"a": (0, 1)}) / "a"
    server, site = init(tmp_path / "fed", ["a"]), tmp_path / "fed/sites/a"

    def check(environment=None):
        done = cli("deploy", "check", site, "--data", data, env=os.environ | (environment or {}))
        assert "Traceback" not in done.stderr
        return done.returncode, done.stdout

    code, said = check()
    assert (code, "Cannot reach" in said, "60 images of 2 classes" in said) == (1, True, True)

    # An nginx from before `-e`.
    old = tmp_path / "old/nginx"
    old.parent.mkdir()
    old.write_text(OLD_NGINX.format(real=find_nginx(flower_environment()["PATH"])))
    old.chmod(0o755)
    with ready_server(server, {"FEDSAP_NGINX": str(old)}):
        assert "It is running" in cli("deploy", "check", server).stdout
        assert "running already" in cli("deploy", "start", server).stderr
        code, said = check()
        assert (code, said.count("ok  ")) == (0, 8)
        for shift, words in (
            ("+30", "s ahead of the server's"),
            ("-400", "s behind the server's"),
            ("-3d", "before the certificate"),
            ("+6y", "has expired"),
        ):
            code, said = check(shifted(shift))
            assert (code, words in said) == (2, True), said
        code, said = check(shifted("-200"))
        assert (code, "warning clock" in said) == (0, True)
        with machine(site, "--data", data, environment=shifted("+30")) as (process, log):
            assert process.wait(120) == 2
            assert "timedatectl" in log()
        other = init(tmp_path / "other", ["a"])
        shutil.copy(other / "ca.crt", site)
        assert "was not signed by" in check()[1]

    old.write_text("#!/bin/sh\necho 'unknown directive' >&2; exit 1\n")
    with machine(server, environment={"FEDSAP_NGINX": str(old)}) as (process, log):
        assert process.wait(120) == 2
        assert "unknown directive" in log() and "ready" not in log()
