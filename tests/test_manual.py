"""The manual's paths and examples, followed as they are written."""

import re
import shlex

import pytest

from tests.commands import cli
from tests.support import FROZEN, ROOT, write_class, write_sites

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.fixture
def with_photos(tmp_path, monkeypatch):
    write_sites(tmp_path / "photos", {"north": (0, 1), "south": (1, 2)})
    write_class(tmp_path / "new-photos", 1, 12, start=100)
    monkeypatch.chdir(tmp_path)


def test_the_engineers_path(with_photos):
    small = [f"{key}={value}" for key, value in FROZEN.items()]
    for line in blocks("own-images.md", "sh"):
        _, command, *words = shlex.split(line)
        done = cli(command, *words, *small * (command == "run"))
        assert done.returncode == 0, done.stderr
    assert done.stdout.count(",one,") >= 11


def test_the_python_examples(with_photos, capsys):
    names = {}
    exec("\n".join(blocks("python.md", "python")), names)
    assert names["each"].label == "one"
    assert names["loss"] > 0


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert broken == []
