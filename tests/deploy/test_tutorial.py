"""The site owner's tutorial, at a real site."""

import os
import shlex
from contextlib import ExitStack

from tests.commands import cli
from tests.deploy.machines import init, machine, ready_server
from tests.support import blocks, write_class, write_sites


def test_the_owners_commands(tmp_path):
    data = write_sites(tmp_path / "data", {"north": (0, 1), "south": (1, 2)}, count=40)
    server, sites = init(tmp_path / "all", ["north", "south"]), tmp_path / "all/sites"
    for name in "north", "south":
        settings = sites / name / "site.yaml"
        settings.write_text(settings.read_text().replace("data: data", f"data: {data / name}"))
    write_class(sites / "new-images", 1, 20, start=100)
    min((sites / "new-images").iterdir()).rename(sites / "new-images/17.jpg")
    check, start, *later = "".join(blocks("tutorials/site-owner.md", "sh")).splitlines()

    def call(line):
        return cli(*shlex.split(line)[1:], cwd=sites)

    with ExitStack() as running:
        running.enter_context(ready_server(server))
        assert call(check).returncode == 0
        running.enter_context(machine((sites / start).parent))
        running.enter_context(machine(sites / "south"))
        words = ["clients=2", "rounds=2", "train.epochs=5", "data.classes=zero,one,two"]
        words.append("report=false")
        operator = os.environ | {"FLWR_HOME": str(server / "operator")}
        assert cli("run", *words, "--superlink", "federation", env=operator).returncode == 0
        done = {line.split()[1]: call(line) for line in later if "deploy" not in line}
        assert [call(line).returncode for line in later if "deploy" in line] == [0, 0, 0]
    assert done["predict"].stdout.count(",one,") >= 16
    assert (sites / "review.html").exists() and len(list(sites.glob("why/*"))) == 1
    assert done["drift"].returncode == 3  # The new images are of one class only.
