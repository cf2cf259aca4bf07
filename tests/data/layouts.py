"""Small sources in any layout, and what reading them gives."""

import csv
import shlex

import pytest
from PIL import Image

from fedsap_app import InputError, load_settings
from fedsap_app.data.sources.opening import open_source
from fedsap_app.data.table import SPLITS
from tests.support import NAMES, digits

IMAGES, LABELS = digits()
ROWS = [
    {"n": n, "label": NAMES[LABELS[n]], "digit": int(LABELS[n])}
    | {"site": ("north", "south")[place // 3 % 2], "split": "test" if place >= 24 else "train"}
    for place, n in enumerate([n for n in range(130) if LABELS[n] < 3][:36])
]


def write(root, template, rows=ROWS):
    """The images at `template`, and what is true of each file."""
    truth = {}
    for row in rows:
        path = root / template.format(**row, part=row["n"] % 2 + 1)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(IMAGES[row["n"]]).save(path)
        truth[str(path)] = row
    return truth


def table(path, header, cells, rows=ROWS, **dialect):
    with path.open("w", newline="") as file:
        lines = [[cell.format(**row) for cell in cells] for row in rows]
        csv.writer(file, **dialect).writerows([header, *lines] if header else lines)


def opened(source, *words):
    return open_source(load_settings(None, [f"data.source={source}", *words]).data)


def check(dataset, truth, sites=False, splits=False, label="label"):
    names = list(dataset.classes.values())
    found = {
        path: (names[dataset.labels[n]], dataset.sites[n], SPLITS[dataset.splits[n]])
        for n, path in enumerate(dataset.origins.tolist())
    }
    assert found == {
        path: (str(row[label]), row["site"] * sites, row["split"] if splits else "train")
        for path, row in truth.items()
    }


def suggested(text):
    """What each command in a refusal reads."""
    commands = [shlex.split(line) for line in text.splitlines() if line.startswith("  fedsap ")]
    return [open_source(load_settings(words[2], words[3:]).data) for words in commands]


def refusal(source, *words):
    """Its text. Every command that it suggests is run."""
    with pytest.raises(InputError) as caught:
        opened(source, *words)
    assert all(len(each.classes) > 1 for each in suggested(str(caught.value)))
    return str(caught.value)
