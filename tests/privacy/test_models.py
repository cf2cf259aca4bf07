"""What a model folder holds, and who else on the machine can read a site's files."""

import os
import shutil

import onnx
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import fedsap_app
from fedsap_app import Classifier
from fedsap_app.prototypes.stand_ins import StandIns
from fedsap_app.results.migrations.images import read_images
from tests.privacy.sites import LDA, serve
from tests.support import FROZEN, NAMES, models, small_run, write_class


def features_of(model, path):
    classifier, seen = Classifier(model), []
    head = next(
        m for name, m in classifier._model.pipeline.named_modules() if name.endswith("head")
    )
    head.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0]))
    classifier.predict(path)
    return seen[0][0]


def nearest(arrays, features):
    """The largest cosine between `features` and any row, with or without a bias at its end."""
    dim = len(features)
    fitting = [
        a for a in arrays if a.ndim and a.is_floating_point() and a.shape[-1] - dim in (0, 1)
    ]
    rows = torch.cat([array[..., :dim].reshape(-1, dim) for array in fitting])
    return F.cosine_similarity(rows.float(), features[None]).max()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"fedlda.trust": "pooled", "fedlda.shrinkage": 1},
        {"method": "fedsap", "model.adapter": 0},
        {"method": "local"},
    ],
    ids=str,
)
def test_a_model_names_a_class_of_one_image_without_its_features(nodes, sites, tmp_path, changes):
    write_class(sites / "a/seven", 7, 1)
    serve(nodes, tmp_path / "run", LDA | {"data.classes": [*NAMES[:4], "seven"]} | changes)
    model, (image,) = tmp_path / "state/a/latest", sites.glob("a/seven/*")
    features, arrays = features_of(model, image), [*load_file(model / "model.safetensors").values()]
    if not changes:
        Classifier(model).export_onnx(tmp_path / "model.onnx")
        stored = onnx.load(tmp_path / "model.onnx").graph.initializer
        constants = [torch.tensor(onnx.numpy_helper.to_array(each)) for each in stored]
        arrays += [*constants, *(each.T for each in constants if each.ndim == 2)]
    assert nearest(arrays, features) < 0.99
    assert Classifier(model).predict(image)[0].label == "seven"


def test_a_stand_in_lies_as_far_from_its_image_as_a_shared_mean():
    random = torch.Generator().manual_seed(0)
    features = F.normalize(torch.randn(403, 200, generator=random) * 0.4 + 1, dim=1)
    labels, groups = torch.tensor([0] * 400 + [1, 2, 2]), torch.arange(403)
    moved = StandIns(3, seed=1).of(features, labels, groups)
    assert torch.equal(moved[:400], features[:400])
    shared = (features[:399].view(-1, 3, 200).mean(1) - features[:399:3]).norm(dim=1).mean().item()
    assert (moved[400] - features[400]).norm() == pytest.approx(shared, rel=0.15)
    assert (moved[401:].mean(0) - features[401]).norm() == pytest.approx(shared, rel=0.15)
    assert not torch.equal(moved, StandIns(3, seed=2).of(features, labels, groups))
    one_patient = StandIns(3).of(features[:400], labels[:400], torch.zeros(400).long())
    assert (one_patient - features[:400]).norm(dim=1).min() > 0.2


def test_a_sites_model_lists_no_file_and_evaluate_still_knows_them(nodes, sites, tmp_path):
    run = serve(nodes, tmp_path / "run", LDA)
    model, state = tmp_path / "state/a/latest", tmp_path / "state/a" / run.progress().experiment
    images = read_images(state / "share.json")
    held = b"".join(path.read_bytes() for path in model.resolve().glob("*.*"))
    assert len(held) > 1000
    assert not [text for text in (str(sites), ".png", *images.refs) if text.encode() in held]
    assert Classifier(model).evaluate(sites / "a").training_images_left_out == len(
        images.rows_in(0)
    )
    copy = Classifier(shutil.copytree(model, tmp_path / "passed/on/model"))
    assert "is not here" in copy.evaluate(sites / "a").notes[-1]


def test_no_other_user_can_read_state_models_or_caches(nodes, sites, tmp_path, cold_cache):
    (tmp_path / "state/a").mkdir(0o755, parents=True)  # As an earlier version left it.
    before = os.umask(0o022)
    try:
        serve(nodes, tmp_path / "run", LDA)
        simulated = small_run(tmp_path / "simulated").folder
    finally:
        os.umask(before)
    folders = [
        tmp_path / "state/a",
        tmp_path / "fed/sites/a",
        tmp_path / "run",
        simulated,
        cold_cache,
    ]
    files = [*simulated.glob("clients/0/*"), *cold_cache.glob("*.sqlite"), cold_cache / "arrays"]
    assert not [path for path in folders + files if path.stat().st_mode & 0o077]


def test_the_stand_ins_follow_from_a_secret_that_stays_out_of_the_run(tmp_path, monkeypatch):
    write_class(tmp_path / "data/common", 0, 30)
    write_class(tmp_path / "data/rare", 1, 1)

    def centres(name, cache):
        monkeypatch.setenv("FEDSAP_CACHE", str(tmp_path / cache))
        settings = FROZEN | {"data.source": tmp_path / "data", "alone": False}
        folder = fedsap_app.run("own-images", settings, out=tmp_path / name, quiet=True).folder
        assert not list(folder.rglob("*.secret"))
        return models(folder)["0/centres"]

    first, again, other = centres("a", "here"), centres("b", "here"), centres("c", "elsewhere")
    assert torch.equal(first, again)
    assert torch.equal(first[0], other[0])
    assert (first[1] - other[1]).norm() > 0.05
