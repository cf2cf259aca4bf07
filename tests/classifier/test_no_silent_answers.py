"""Questions that a model cannot answer rightly get an error or a warning, and no answer alone."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from fedsap_app import Classifier, InputError, drift, inspect
from tests.commands import cli
from tests.pictures import picture, put
from tests.support import small_run, write_class


@pytest.fixture
def model(sites, tmp_path):
    settings = {"data.source": sites, "data.partition": "natural", "clients": 3, "rounds": 1}
    return small_run(tmp_path / "run", settings).folder / "clients/a"


def test_one_array_is_not_taken_for_its_lines(model):
    classifier = Classifier(model)
    for shape in (20, 30), (20, 30, 3):
        with pytest.raises(InputError, match="is one image"):
            classifier.probabilities(np.zeros(shape, np.uint8))
    assert classifier.probabilities(np.zeros((5, 20, 30), np.uint8)).shape == (5, 4)


def test_drift_answers_the_same_once_the_images_have_moved(model, sites, tmp_path, cold_cache):
    write_class(tmp_path / "new", 1, 40, start=120)
    reference = tmp_path / "run/state/0/held-out.safetensors"
    reference.rename(tmp_path / "kept")
    from_the_images = drift(model, tmp_path / "new")
    assert from_the_images.changes
    sites.rename(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="have moved or changed"):
        drift(model, tmp_path / "new")
    (tmp_path / "kept").rename(reference)
    assert drift(model, tmp_path / "new") == from_the_images


def test_the_review_page_says_when_its_pictures_are_gone(model, sites, tmp_path):
    sites.rename(tmp_path / "elsewhere")
    assert "pictures are missing" in cli("review", model, "--html", tmp_path / "a.html").stderr
    assert "pictures are missing" in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize("name", ["part{part}_side{n}.png", "{part}/{n}.png"])
def test_a_flat_folder_of_several_groups_gets_an_answer_for_each_or_none(tmp_path, name):
    for part, n in np.ndindex(24, 3):
        image = picture(3 * part + n, part % 2, side=16)
        put(tmp_path / "data" / "ab"[part % 2] / name.format(part=part, n=n), image)
        if part < 6:
            put(tmp_path / "flat" / f"part{part + 50}_side{n}.png", image)
            put(tmp_path / "nameless" / f"{3 * part + n}.png", image)
            put(tmp_path / "apart" / str(part) / f"{n}.png", image)
    settings = {"data.source": tmp_path / "data", "data.partition": "auto", "clients": 1}
    settings |= {"data.layout": "class" if "/" in name else "{label}/{group}_*"}
    run = small_run(tmp_path / "run", settings | {"data.unit": "group", "rounds": 1})
    classifier = Classifier(run.folder / "clients/0")
    for folder in "apart", "flat", "nameless":
        if folder == "apart" or (folder == "flat" and "_" in name):
            assert [each.images for each in classifier.predict(tmp_path / folder)] == [3] * 6
        else:
            with pytest.raises(InputError, match="seem to be several"):
                classifier.predict(tmp_path / folder)


def test_a_cache_that_cannot_be_written_stops_only_a_run(model, sites, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FEDSAP_CACHE", str(tmp_path / "file/cache"))
    problem = f"{tmp_path}/file/cache cannot be written: Not a directory. Point FEDSAP_CACHE"
    for source in sites, "digits":
        assert problem in " ".join(inspect(None, {"data.source": source, "clients": 2}).warnings)
    assert problem in " ".join(Classifier(model).evaluate(sites / "b").notes)
    with pytest.raises(InputError, match=problem):
        small_run(tmp_path / "second")


@pytest.mark.parametrize(
    ("variable", "value", "said"),
    [
        ("HF_HOME", "{}/file/hub", "Not a directory"),
        ("ALL_PROXY", "socks4://127.0.0.1:1", "socks4"),
    ],
)
def test_a_failed_download_names_its_real_cause(tmp_path, variable, value, said):
    (tmp_path / "file").touch()
    environment = os.environ | {"HF_HOME": str(tmp_path / "hub"), variable: value.format(tmp_path)}
    code = "from fedsap_app.models.weights import *; locate_weights('hf/facebook/dinov2-small')"
    failure = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    message = failure.stderr.splitlines()[-1]
    assert said in message
    assert variable in message
    assert "Check the name" not in message


def test_a_copied_model_says_that_it_does_not_know_the_other_sites_images(model, sites, tmp_path):
    def is_warned(folder):
        return any("other sites" in note for note in Classifier(folder).evaluate(sites / "b").notes)

    assert not is_warned(model)
    assert is_warned(shutil.copytree(model, tmp_path / "copy"))
