"""Questions that a model cannot answer rightly get an error or a warning, and no answer alone."""

import shutil

import numpy as np
import pytest

from fedsap_app import Classifier, InputError, drift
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


def test_drift_gives_no_all_clear_once_the_images_have_moved(model, sites, tmp_path):
    write_class(tmp_path / "new", 1, 15, start=120)
    assert drift(model, tmp_path / "new").earlier_groups >= 10
    sites.rename(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="have moved or changed"):
        drift(model, tmp_path / "new")


def test_a_copied_model_says_that_it_does_not_know_the_other_sites_images(model, sites, tmp_path):
    def is_warned(folder):
        return any("other sites" in note for note in Classifier(folder).evaluate(sites / "b").notes)

    assert not is_warned(model)
    assert is_warned(shutil.copytree(model, tmp_path / "copy"))
