"""Flower's own SuperLink and two SuperNodes, started by the commands of their page."""

import re
import shutil
import subprocess
import sys
from contextlib import ExitStack

from fedsap_app.common.machine import free_port, is_listening
from fedsap_app.federation.engines import guard
from fedsap_app.federation.flower.environments import offline_environment
from tests.support import ROOT, wait_for, write_class, write_sites


def test_the_pages_commands_give_each_site_a_model(tmp_path):
    page, port = (ROOT / "docs/how-to/supernodes.md").read_text(), free_port()
    for shown, used in {
        "fl.example.org": "localhost",
        "0.0.0.0": "127.0.0.1",
        "9092": str(port),
        "/path/to": str(tmp_path / "server"),
        'preset="own-images"': "rounds=1 train.epochs=5",
        "good,scratch,dent": "zero,one,two",
    }.items():
        page = page.replace(shown, used)
    lines = "".join(re.findall("```sh\n(.*?)```", page, re.DOTALL)).splitlines()
    certify, superlink, make_key, register, supernode, train, predict = lines
    write_sites(tmp_path / "data", {"north": (0, 1), "south": (1, 2)})

    def environment(machine):
        (home := tmp_path / machine).mkdir(exist_ok=True)
        return {k: v for k, v in offline_environment(home).items() if k != "XDG_STATE_HOME"}

    def call(line, machine, folder=None):
        options = {"cwd": folder or tmp_path / machine, "env": environment(machine), "timeout": 600}
        done = subprocess.run(line, shell=True, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(line, machine):
        """The guard ends the program and its children once its input is closed."""
        (scratch := tmp_path / f"{machine}-guard").mkdir()
        command = [sys.executable, "-P", guard.__file__, scratch, "sh", "-c", f"exec {line}"]
        options = {"cwd": tmp_path / machine, "env": environment(machine)}
        return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **options)

    with ExitStack() as running:
        call(certify, "server")
        running.enter_context(start(superlink, "server"))
        wait_for(lambda: is_listening(port))
        (tmp_path / "server/flwr").mkdir(exist_ok=True)
        (tmp_path / "server/flwr/config.toml").write_text(re.search("```toml\n([^`]*)", page)[1])
        for site in "north", "south":
            call(make_key.replace("north", site), site)
            shutil.copy(tmp_path / site / f"{site}.pub", tmp_path / "server")
            call(register.replace("north", site), "server")
        for site, other in ("north", "south"), ("south", "north"):
            (tmp_path / site / "peers").mkdir()
            shutil.copy(tmp_path / other / f"{other}.pub", tmp_path / site / "peers")
            shutil.copy(tmp_path / "server/server.crt", tmp_path / site)
            (tmp_path / "data" / site).rename(tmp_path / site / "images")
            own_port = f" --port {free_port()}"  # The two share this machine.
            running.enter_context(start(supernode.replace("north", site) + own_port, site))
        log = call(train, "server", ROOT)
    assert "Secure sums" in log, log
    for site in "north", "south":
        write_class(tmp_path / site / "new-images", 1, 10, start=100)
        assert call(predict, site).count(",one,") >= 8
