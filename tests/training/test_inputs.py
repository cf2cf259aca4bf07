"""Encoding a client's images."""

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import fedsap_app
from fedsap_app.common import events
from fedsap_app.data import client_images
from fedsap_app.migrations.images import read_images
from fedsap_app.models import front
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.weights import locate_weights
from fedsap_app.training.inputs import load_inputs
from tests.support import FROZEN, FaultyGrid, site_node

DINO = FROZEN | {
    "model.name": "hf/facebook/dinov2-small",
    "data.image-size": 28,
    "method": "fedlda",
    "rounds": 1,
}


def enrolled(tmp_path, name, overrides):
    FaultyGrid([site_node(tmp_path, "a")]).serve(tmp_path / name, DINO | overrides)
    state = max(tmp_path.glob("state/a/2*"), key=lambda path: path.stat().st_mtime)
    blueprint = Blueprint.model_validate_json((state / "blueprint.json").read_bytes())
    return (
        read_images(state / "share.json"),
        blueprint,
        locate_weights(blueprint.name),
        torch.device("cpu"),
    )


def test_the_number_of_cores_changes_nothing_and_progress_is_told(
    sites, tmp_path, cold_cache, monkeypatch, caplog
):
    monkeypatch.setattr(events, "LINE_SECONDS", 0)
    what = enrolled(tmp_path, "run", {})
    assert "Encoding at a: 32 of 90 images, 0:00:" in caplog.text
    features, told = {}, []
    for cores in 1, 3:
        monkeypatch.setenv("FEDSAP_CACHE", str(cold_cache / str(cores)))
        features[cores], count = load_inputs(*what, cores, lambda done, _: told.append(done))
        assert count == 90
    assert torch.equal(features[1], features[3])
    assert (client_images.CHUNK, told) == (32, [0, 32, 64, 90] * 2)


def test_each_precision_has_its_own_cache_and_the_two_agree(
    sites, tmp_path, cold_cache, monkeypatch
):
    what, features = enrolled(tmp_path, "run", {"model.precision": "auto"}), {}
    for has_it in False, True:
        monkeypatch.setattr(front, "has_bf16", lambda device, has_it=has_it: has_it)
        monkeypatch.setattr("fedsap_app.training.inputs._front", lambda *given: front.Front(*given))
        features[has_it] = load_inputs(*what)[0]
    assert len(list(cold_cache.glob("features-*"))) == 2
    assert not torch.equal(features[False], features[True])
    assert (features[False] * features[True]).sum(1).min() > 0.995


def test_a_bf16_model_gives_its_reported_accuracy_and_is_exported_in_float32(sites, tmp_path):
    overrides = DINO | {
        "model.precision": "bf16",
        "data.source": sites,
        "data.partition": "natural",
    }
    run = fedsap_app.run(None, overrides, out=tmp_path / "run", quiet=True)
    model = run.folder / "clients/a"
    found = fedsap_app.Classifier(model, "head").evaluate(model / "images.csv", "test")
    assert found.accuracy == pytest.approx(run.summary["per_client"]["a"]["accuracy"]["head"])

    classifier, files = fedsap_app.Classifier(model), sorted(sites.rglob("*.png"))[::20]
    classifier.export_onnx(tmp_path / "model.onnx")
    images = [Image.open(path).convert("RGB").resize((28, 28), Image.BICUBIC) for path in files]
    batch = np.stack(images).transpose(0, 3, 1, 2).astype(np.float32) / 255
    exported = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": batch})
    ours = classifier.probabilities(map(np.asarray, images))
    assert np.abs(exported[0] - ours).mean() < 0.01
