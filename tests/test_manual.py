"""The manual's tutorials and examples, followed as they are written."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from fedsap_app import Classifier
from tests.commands import cli
from tests.support import FROZEN, ROOT, blocks, small_run, write_class, write_sites


@pytest.fixture
def with_photos(tmp_path, monkeypatch):
    write_sites(tmp_path / "photos", {"north": (0, 1), "south": (1, 2)})
    write_class(tmp_path / "new-photos", 1, 12, start=100)
    monkeypatch.chdir(tmp_path)


def follow(page, added_to_runs=()):
    """Run a page's commands, and return what each printed."""
    outputs = []
    for line in "".join(blocks(page, "sh")).splitlines():
        _, command, *words = shlex.split(line)
        done = cli(command, *words, *(added_to_runs if command == "run" else ()))
        assert done.returncode == 0, done.stderr
        outputs.append(done.stdout)
    return outputs


def test_the_engineers_tutorial(with_photos):
    small = [f"{key}={value}" for key, value in FROZEN.items()]
    *_, predicted = follow("tutorials/engineer.md", small)
    assert predicted.count(",one,") >= 11


def test_the_researchers_tutorial_explains_every_column(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    *_, compared = follow("tutorials/researcher.md", ["engine=inline"])
    header = next(line for line in compared.splitlines() if line.startswith("| Method"))
    page = (ROOT / "docs/tutorials/researcher.md").read_text().lower()
    titles = [title.strip().lower() for title in header.strip("|").split("|")]
    assert len(titles) > 8 and [title for title in titles if title not in page] == []


def test_the_python_examples(with_photos):
    running, losses, method = blocks("how-to/python.md", "python")
    names = {}
    exec(running + losses, names)
    assert names["each"].label == "one"
    assert names["loss"] > 0
    assert method in (ROOT / "examples/own_parts.py").read_text()


def test_the_onnx_script_agrees_with_predict(with_photos, capsys):
    data = {"data.source": "photos", "data.partition": "auto", "clients": 2, "rounds": 5}
    classifier = Classifier(small_run(Path("run"), data).folder / "clients/north")
    classifier.export_onnx("north.onnx")
    shutil.copy(min(Path("new-photos").iterdir()), "photo.jpg")
    capsys.readouterr()
    exec(*blocks("how-to/models.md", "python"), {})
    label, confidence = capsys.readouterr().out.split()
    [expected] = classifier.predict("photo.jpg")
    assert (label, float(confidence)) == (expected.label, pytest.approx(expected.confidence, 1e-3))


def test_the_generated_pages_are_current():
    for path, text in runpy.run_path(ROOT / "docs/generate.py")["pages"]().items():
        assert path.read_text() == text, "Run: python docs/generate.py"


def test_the_links_outside_the_site_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for page in ROOT / "README.md", ROOT / "CHANGELOG.md":
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert broken == []
