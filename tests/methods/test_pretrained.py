"""Frozen and fine-tuned encoders, FedLDA, and the feature cache."""

import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import fedsap_app
from fedsap_app.federation.client import restored
from fedsap_app.federation.messages import arrays_of
from fedsap_app.models.weights import locate_weights
from tests.support import FROZEN, RESNET, FaultyGrid, checkpoint, same, site_node, write_class


def own_images(source, out, overrides=None, quiet=True):
    settings = FROZEN | {"data.source": source} | (overrides or {})
    return fedsap_app.run("own-images", settings, out=out, quiet=quiet)


def test_fedlda_is_the_same_for_any_partition_and_is_scikit_learns(sites, tmp_path):
    fixed = {"data.share-minimum": 1, "fedlda.shrinkage": 0.2, "fedlda.trust": "pooled"}
    fixed["privacy.whole-matrix"] = True
    heads = []
    for kind, clients in ("natural", 3), ("dirichlet", 7), ("iid", 1):
        run = own_images(
            sites, tmp_path / kind, fixed | {"data.partition": kind, "clients": clients}
        )
        heads.append({k: v for k, v in checkpoint(run.folder).items() if k.startswith("head/")})
    torch.testing.assert_close(heads[0], heads[1])
    torch.testing.assert_close(heads[0], heads[2])
    pooled = next(
        data.train
        for key, (data, *_) in restored.data.items()
        if key[1] == run.folder / "state/0/share.json"
    )
    reference = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.2)
    reference.fit(pooled.inputs.double().numpy(), pooled.labels.numpy())
    np.testing.assert_allclose(heads[0]["head/weight"], reference.coef_, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("method", ["fedlda", "fedsap", "fedproto"])
def test_a_site_names_classes_that_it_never_saw(sites, tmp_path, method):
    run = own_images(sites, tmp_path / "run", {"method": method, "rounds": 3})
    model, threes = run.folder / "clients/a", sites / "b/three"
    for rule, least in (None, 0.1), ("all-classes", 0.5):  # The default guards its twos.
        named = [each.label for each in fedsap_app.Classifier(model, rule).predict(threes)]
        assert named.count("three") / len(named) > least
    assert (
        run.summary["alone"]["accuracy"]["all_classes"]
        <= 0.75
        < run.summary["accuracy"]["all_classes"]
    )


def test_only_new_images_are_encoded(sites, tmp_path, cold_cache, capsys):
    def encoded(name, overrides=None):
        own_images(sites, tmp_path / name, overrides, quiet=False)
        return sum(map(int, re.findall(r"encoded (\d+) new", capsys.readouterr().out)))

    assert encoded("first") == 270
    write_class(sites / "a" / "zero", 0, 2, start=100)
    write_class(sites / "b" / "nine", 9, 4)
    write_class(sites / "d" / "one", 1, 5, start=100)
    shutil.move(sites / "c", sites / "renamed")
    assert encoded("grown") == 11
    assert encoded("adapter", {"method": "fedsap", "rounds": 1, "seed": 1}) == 0
    assert encoded("resized", {"data.image-size": 16}) == 281


@pytest.mark.parametrize("method", ["fedlda", "fedproto"])
def test_a_rare_class_enters_nothing_that_is_sent(sites, tmp_path, caplog, method):
    def upload_of_a(name, rare_digit):
        shutil.rmtree(sites / "a" / "rare", ignore_errors=True)
        write_class(sites / "a" / "rare", rare_digit, 2)
        sent = {}

        def watch(grid, site, server_round, message):
            reply = grid.deliver(message)
            if (site, server_round) == ("a", 1):
                sent.update({k: torch.tensor(a.numpy()) for k, a in arrays_of(reply).items()})
            return [reply]

        nodes = [site_node(tmp_path, site) for site in "ab"]
        FaultyGrid(nodes, watch).serve(tmp_path / name, FROZEN | {"method": method, "rounds": 1})
        return sent

    sent, rare = upload_of_a("first", 7), 1  # The order is one, rare, three, two, zero.
    assert sent["counts"][rare] == 0
    assert not sent["sums" if method == "fedlda" else "prototypes"][rare].any()
    assert "a shares nothing of rare" in caplog.text
    if method == "fedlda":
        assert same(sent, upload_of_a("second", 8))


@pytest.mark.parametrize("method", ["fedlda", "fedproto"])
def test_a_site_still_predicts_the_rare_class_that_it_withholds(sites, tmp_path, method):
    (rare := sites / "a" / "flower").mkdir()
    photo = Image.fromarray(load_sample_image("flower.jpg"))
    for angle in 0, 5:
        photo.rotate(angle).save(rare / f"{angle}.png")
    photo.rotate(-5).save(tmp_path / "new.png")
    run = own_images(sites, tmp_path / "run", {"method": method, "rounds": 1})
    here, elsewhere = (fedsap_app.Classifier(run.folder / "clients" / site) for site in "ab")
    assert here.predict(tmp_path / "new.png")[0].label == "flower"
    assert elsewhere.predict(tmp_path / "new.png")[0].label != "flower"
    assert "flower" not in {p.label for p in here.predict(sites / "b")}


def test_alone_does_not_depend_on_having_taken_part(sites, tmp_path):
    everyone = own_images(sites, tmp_path / "everyone").summary
    assert (
        own_images(sites, tmp_path / "few", {"participation": 0.4}).summary["alone"]
        == everyone["alone"]
    )


def test_a_model_outlives_the_local_weights_that_it_was_trained_with(sites, tmp_path):
    local = shutil.copyfile(locate_weights(RESNET).tensors, tmp_path / "w.safetensors")
    run = own_images(sites, tmp_path / "run", {"model.weights": local})
    local.write_bytes(b"overwritten")
    assert fedsap_app.Classifier(run.folder / "clients/a").evaluate(sites / "a").accuracy > 0.8


def test_fine_tuning_changes_the_encoder_and_the_saved_model_reproduces(sites, tmp_path):
    overrides = {"method": "fedavg", "rounds": 1, "model.frozen": False, "alone": False}
    run = own_images(sites, tmp_path / "run", overrides | {"train.batch-size": 32})
    assert "encoder.0.1.conv1.weight" in checkpoint(run.folder)
    model = run.folder / "clients" / "a"
    result = fedsap_app.Classifier(model).evaluate(model / "images.csv", "test")
    assert result.accuracy == run.summary["per_client"]["a"]["accuracy"]["head"]
