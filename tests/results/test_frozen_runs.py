"""Runs of `own-images` that 72fd4a2 and 512d714 stored, without their copies of the encoder."""

import csv
import json
import shutil

import numpy as np
import pytest
from torch import tensor as T

import fedsap_app
from fedsap_app import Classifier
from fedsap_app.classifier.folder import nameable_classes, read_card
from fedsap_app.models.weights import locate_weights
from fedsap_app.results.folder import RunFolder
from fedsap_app.results.migrations.classifiers import read_rules
from tests.support import ROOT, digits


def restored(name, tmp_path):
    run = shutil.copytree(ROOT / "tests/stored" / name, tmp_path / "run")
    for model in run.glob("clients/*"):
        locate_weights(read_card(model).blueprint.name).copy_to(model / "encoder")
    return run


@pytest.fixture
def stored(tmp_path):
    return restored("frozen-72fd4a2", tmp_path)


def accuracy(model):
    with (model / "images.csv").open() as file:
        rows = [int(r["row"].split(":")[1]) for r in csv.DictReader(file) if r["split"] == "test"]
    images, labels = digits()
    return np.mean(Classifier(model).probabilities(images[rows]).argmax(1) == labels[rows])


def test_its_models_keep_their_default_and_the_report_speaks_of_that(stored):
    written = json.loads((stored / "summary.json").read_text())
    summary, page = RunFolder(stored).read_summary(), fedsap_app.write_report(stored).read_text()
    for name, site in written["per_client"].items():
        model, expected = stored / "clients" / name, site["rules"]["all_classes"]["accuracy"]
        assert Classifier(model).rule == "all-classes"
        assert accuracy(model) == summary["per_client"][name]["model"]["accuracy"] == expected
        assert read_card(model).scores.model.accuracy == expected
        assert len(nameable_classes(model)) == len(written["per_class"]["head"])
    assert summary["accuracy"] == written["accuracy"]
    assert f"{100 * summary['model']['accuracy']:.1f}%" in page


@pytest.mark.parametrize("method", ["fedlda", "fedsap"])
def test_models_that_mix_two_classifiers_give_the_probabilities_that_they_gave(method, tmp_path):
    run = restored(f"frozen-512d714/{method}", tmp_path)
    expected = json.loads((ROOT / "tests/stored/frozen-512d714/expected.json").read_text())
    for site in "01":
        for rule in None, "head", "all-classes":
            found = Classifier(run / "clients" / site, rule).probabilities(digits()[0][:10])
            wanted = expected[f"{method}/clients/{site} {rule or ''}".strip()]
            np.testing.assert_allclose(found, wanted, atol=1e-3)
    accuracy = json.loads((run / "summary.json").read_text())["model"]["accuracy"]
    assert f"{100 * accuracy:.1f}%" in fedsap_app.write_report(run).read_text()


@pytest.mark.parametrize(
    "name", ["frozen-72fd4a2", "frozen-512d714/fedlda", "frozen-512d714/fedsap"]
)
def test_a_resume_delivers_the_classifier_of_today(name, tmp_path):
    stored = restored(name, tmp_path)
    summary = fedsap_app.resume(stored, quiet=True).summary
    for name, site in summary["per_client"].items():
        assert accuracy(stored / "clients" / name) == site["model"]["accuracy"]
        assert site["model"]["auroc"] > 0.9


def test_stored_pooled_scores_join_in_only_for_an_image_in_the_others_style():
    pooled, styles = T([[0.0, 3], [0, 0]]), T([[[1.0], [2]], [[-1], [-2]]])
    rules = read_rules({"own": T([True, True]), "pooled": pooled, "styles": styles}, False)
    scores = rules.scores("all_classes", T([[1.0], [-1]]), T([[0.0, 1], [0, 1]]))
    assert scores.tolist() == [[2, 3], [3, 1]]
