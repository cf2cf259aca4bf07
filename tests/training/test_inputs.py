"""Encoding a client's images."""

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import fedsap_app
from fedsap_app.common import events
from fedsap_app.common.tensors import Stream
from fedsap_app.data import pixels
from fedsap_app.federation.client import restored
from fedsap_app.models import front
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.weights import locate_weights
from fedsap_app.results.folder import RunFolder
from fedsap_app.results.migrations.images import read_images
from fedsap_app.training.examples import load_inputs
from tests.support import FROZEN, FaultyGrid, models, needs, same, site_node, small_run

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
    assert (pixels.CHUNK, told) == (32, [0, 32, 64, 90] * 2)


def test_auto_takes_int8_without_bf16_and_each_precision_has_its_own_cache(
    sites, tmp_path, cold_cache, monkeypatch
):
    monkeypatch.setattr(front, "has_bf16", lambda device: False)
    images, blueprint, *rest = enrolled(tmp_path, "run", {"model.precision": "auto"})
    assert blueprint.precision == "int8"
    exact, *rounded = (
        load_inputs(images, blueprint.model_copy(update={"precision": name}), *rest)[0]
        for name in ("float32", "bf16", "int8")
    )
    assert len(list(cold_cache.glob("features-*"))) == 3
    for features, least in zip(rounded, (0.995, 0.9), strict=True):
        assert not torch.equal(features, exact)
        assert (features * exact).sum(1).min() > least
    monkeypatch.setenv("FEDSAP_CACHE", str(tmp_path / "other"))
    assert torch.equal(
        load_inputs(images.subset([70, 3]), blueprint, *rest)[0], rounded[1][[70, 3]]
    )


def test_sites_with_and_without_bf16_federate(sites, tmp_path, monkeypatch):
    answers = iter([False, True])
    monkeypatch.setattr(front, "has_bf16", lambda device: next(answers, True))
    nodes = [site_node(tmp_path, name) for name in "ab"]
    run = FaultyGrid(nodes).serve(
        tmp_path / "run", DINO | {"model.precision": "auto", "clients": 2}
    )
    members = RunFolder(run).progress().members.values()
    assert [member.blueprint.precision for member in members] == ["int8", "auto"]
    assert RunFolder(run).read_summary()["model"]["accuracy"] > 0.8


@pytest.mark.parametrize("method", ["fedsap", "fedpac", "fedsimclr", "fedsap-tuned"])
def test_a_client_that_streams_its_images_trains_as_one_that_holds_them(sites, tmp_path, method):
    settings = {"method": method, "data.source": sites, "data.partition": "natural", "clients": 3}
    settings |= {"rounds": 2, "data.labelled": 0.5, "semi.start": 0, "together": 1}
    settings |= {"label-free.fine-tune-epochs": 1, "label-free.probe-epochs": 1} | needs(method)
    held = small_run(tmp_path / "held", settings)
    streamed = small_run(tmp_path / "streamed", settings | {"data.resident-gb": 1e-9})
    assert same(models(streamed.folder), models(held.folder))
    assert isinstance(next(reversed(restored.data.values()))[0].train.inputs, Stream)


@pytest.mark.parametrize(("precision", "within"), [("bf16", 0.01), ("int8", 0.03)])
def test_a_rounded_model_gives_its_reported_accuracy_and_exports(
    sites, tmp_path, precision, within
):
    overrides = DINO | {
        "model.precision": precision,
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
    assert np.abs(exported[0] - ours).mean() < within
