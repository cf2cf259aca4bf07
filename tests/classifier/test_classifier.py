import csv
import io
import json
import shutil

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from sklearn.datasets import load_sample_image

import fedsap_app
from fedsap_app import Classifier, InputError
from fedsap_app.results.predictions import calibration_error
from tests.commands import cli
from tests.support import FROZEN, TUNED, digits, small_run, write_class, write_sites

KINDS = {
    "scratch": {
        "method": "fedsap",
        "model.name": "cnn-bn",
        "data.image-size": 16,
    },
    "timm": {"method": "fedsap", "rounds": 2},
    "default": {"model.name": "hf/facebook/dinov2-small", "data.image-size": 28},
    "tuned": TUNED | {"method": "fedsap-tuned"},
}


@pytest.fixture(scope="module", params=KINDS)
def trained(request, tmp_path_factory):
    """Site a's model, moved away from its run folder, which is deleted, and its results."""
    root = tmp_path_factory.mktemp("trained")
    data = write_sites(root / "data", {"a": (3, 5, 8), "b": (8, 9)})
    overrides = FROZEN | {"data.source": data, "model.precision": "float32"} | KINDS[request.param]
    run = fedsap_app.run("own-images", overrides, out=root / "run", quiet=True)
    shutil.copytree(run.folder / "clients" / "a", root / "copy")
    shutil.rmtree(run.folder)
    return root / "copy", run.summary["per_client"]["a"]


def held_out(model):
    with (model / "images.csv").open() as file:
        return {row["path"]: row["label"] for row in csv.DictReader(file) if row["split"] == "test"}


def test_predict_evaluate_and_onnxruntime_reproduce_the_run(trained, tmp_path):
    model, reported = trained
    truth = held_out(model)
    for rule, result in reported["rules"].items():
        classifier = Classifier(model, rule)
        predictions = classifier.predict(*truth)
        assert np.mean([p.label == truth[str(p.path)] for p in predictions]) == result["accuracy"]
        assessment = classifier.evaluate(model / "images.csv", "test")
        assert assessment.balanced_accuracy == pytest.approx(result["balanced_accuracy"])

    classifier, result = Classifier(model), reported["model"]
    predictions = classifier.predict(*truth)
    assessment = classifier.evaluate(model / "images.csv", "test")
    assert (assessment.accuracy, assessment.auroc) == pytest.approx(
        (result["accuracy"], result["auroc"])
    )
    classifier.export_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    size = session.get_inputs()[0].shape[-1]
    images = [Image.open(path).convert("RGB").resize((size, size), Image.BICUBIC) for path in truth]
    batch = np.stack(images).transpose(0, 3, 1, 2).astype(np.float32) / 255
    probabilities, distances = session.run(None, {"images": batch})
    classes = np.array(json.loads(session.get_modelmeta().custom_metadata_map["classes"]))
    assert np.mean(classes[probabilities.argmax(1)] == list(truth.values())) == result["accuracy"]
    np.testing.assert_allclose(probabilities.max(1), [p.confidence for p in predictions], atol=1e-3)
    np.testing.assert_allclose(distances, [p.distance for p in predictions], atol=1e-3)
    assert float(session.get_modelmeta().custom_metadata_map["threshold"]) == classifier.threshold


def test_a_model_trained_on_arrays_reproduces_its_accuracy(tmp_path):
    run = small_run(tmp_path / "run", {"model.name": "cnn", "method": "fedavg"})
    with (run.folder / "clients/2/images.csv").open() as file:
        rows = [int(r["row"].split(":")[1]) for r in csv.DictReader(file) if r["split"] == "test"]
    images, labels = digits()
    guesses = Classifier(run.folder / "clients/2").probabilities(images[rows]).argmax(1)
    assert np.mean(guesses == labels[rows]) == run.summary["per_client"]["2"]["accuracy"]["head"]
    with pytest.raises(InputError, match="no rule 'prototype'"):
        Classifier(run.folder / "clients/2", "prototype")
    with pytest.raises(InputError, match="clients/0"):
        Classifier(run.folder)


def test_names_stay_text_in_paths_and_csv(tmp_path):
    lines = ["path,label,site"]
    for digit, label in enumerate(["=cmd()", "a, b"]):
        write_class(tmp_path / str(digit), digit, 20)
        lines += [f'{path},"{label}",../../up' for path in (tmp_path / str(digit)).iterdir()]
    (tmp_path / "m.csv").write_text("\n".join(lines))
    overrides = {"data.source": tmp_path / "m.csv", "data.partition": "natural", "clients": 1}
    (model,) = (small_run(tmp_path / "run", overrides).folder / "clients").iterdir()
    assert model.name == "%2E.%2F..%2Fup"
    (tmp_path / "0" / "broken.png").touch()
    (tmp_path / "0" / "phone.heic").touch()
    done = cli("predict", model, tmp_path / "0", tmp_path / "1")
    rows = list(csv.DictReader(io.StringIO(done.stdout)))
    assert (done.returncode, len(rows)) == (0, 40)
    assert {row["label"] for row in rows} == {"'=cmd()", "a, b"}
    assert "broken.png" in done.stderr
    assert "phone.heic" in done.stderr
    result = json.loads(cli("evaluate", model, model / "images.csv", "--json").stdout)
    assert set(result["recall"]) == {"=cmd()", "a, b"}


def test_photographs_are_unknown_to_a_model_of_digits(sites, tmp_path):
    run = fedsap_app.run(
        "own-images", FROZEN | {"data.source": sites}, out=tmp_path / "run", quiet=True
    )
    model, photos = run.folder / "clients" / "a", tmp_path / "photos"
    photos.mkdir()
    for name in "flower.jpg", "china.jpg":
        Image.fromarray(load_sample_image(name)).save(photos / name)
    classifier = Classifier(model)
    assert [p.label for p in classifier.predict(photos, reject=True)] == [None, None]
    assert (classifier.distances([load_sample_image("china.jpg")]) > classifier.threshold).all()
    # Site a has no threes.
    lacking = Classifier(model, "all-classes").predict(sites / "b" / "three", reject=True)
    assert np.mean([p.label == "three" for p in lacking]) > 0.5

    plain = cli("predict", model, photos)
    assert all(row["label"] for row in csv.DictReader(io.StringIO(plain.stdout)))
    assert plain.stdout.startswith("path,label,confidence,unknown\n")
    assert "2 of 2 images are far from every known class" in plain.stderr
    done = cli("predict", model, photos, sites / "a" / "one", "--reject", "--top", 2)
    rows = list(csv.DictReader(io.StringIO(done.stdout)))
    assert [(row["label"], row["label_2"]) for row in rows[:2]] == [("", "")] * 2
    named = [row for row in rows[2:] if row["label"]]
    assert len(named) >= 24
    assert all(r["label"] != r["label_2"] and r["confidence"] >= r["confidence_2"] for r in named)

    reported = run.summary["per_client"]["a"]["calibration"]
    error = classifier.evaluate(model / "images.csv", "test").calibration_error
    assert error == pytest.approx(
        calibration_error(reported), abs=0.02
    )  # Few stand at a tenth's middle.
