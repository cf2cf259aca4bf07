"""Adapters inside DINOv2, at 28 pixels."""

import numpy as np
import pytest
import torch

import fedsap_app
from fedsap_app import InputError, RunError, load_settings
from fedsap_app.config.registry import traits_of
from fedsap_app.federation.engines.grids import simulated_nodes
from fedsap_app.models.network import FrozenEncoder, build_front, build_network, plan_model
from fedsap_app.models.tuning import blocks_for
from fedsap_app.models.weights import locate_weights
from fedsap_app.results.folder import RunFolder
from tests.support import (
    RESNET,
    TUNED,
    FaultyGrid,
    checkpoint,
    digits,
    models,
    same,
    site_node,
    small_run,
)

RUN = TUNED | {"method": "fedsap-tuned", "alone": False, "data.common-per-class": 4}
RUN |= {"data.shots": 8, "data.ways": 2}


@pytest.mark.parametrize("blocks", ["2", "all"])
def test_untrained_adapters_give_the_frozen_features(blocks):
    settings = load_settings(None, RUN)
    weights = locate_weights(settings.model.name[0])
    planned = plan_model(
        settings.model,
        settings.data,
        traits_of(settings.method),
        settings.model.name[0],
        weights,
        None,
    )
    blueprint, images = planned.tuned_in(blocks), torch.rand(2, 3, 28, 28)
    network = build_network(blueprint, 2, weights)
    features, _ = network(build_front(blueprint, weights)(images))
    torch.testing.assert_close(features, FrozenEncoder(planned, weights)(images), atol=1e-4, rtol=0)
    # Rank 2 on each block's four layers: 384 → 1152, 384 → 384, 384 → 1536 and back.
    each = 2 * (1536 + 768 + 1920 + 1920)
    assert (
        sum(map(torch.numel, network.encoder.state_dict().values()))
        == each * blueprint.tuning.blocks
    )


def test_one_site_without_a_gpu_decides_the_blocks():
    assert (blocks_for(["cuda", "cuda"]), blocks_for(["cuda", "cpu"])) == ("all", "4")


def test_tuning_beats_the_frozen_encoder_which_is_kept_when_it_does_not(tmp_path):
    """Odd against even, which the frozen features do not set apart."""
    images, labels = digits()
    parts = {"train": slice(300), "val": slice(300, 500), "test": slice(500, 700)}
    arrays = {f"x_{word}": images[rows] for word, rows in parts.items()}
    np.savez(tmp_path / "x", **arrays, **{f"y_{w}": labels[rows] % 2 for w, rows in parts.items()})
    task = RUN | {"data.source": tmp_path / "x.npz", "data.partition": "iid", "clients": 2}
    task |= {"data.common-per-class": 100, "model.tuned-blocks": 4, "train.batch-size": 16}
    tuned = small_run(tmp_path / "tuned", task | {"rounds": 7, "fedsap-tuned.alignment": 0})
    still = small_run(tmp_path / "still", task | {"rounds": 4, "train.lr": 1e-12})
    assert tuned.summary["findings"]["classifier"].startswith("tuned")
    assert tuned.summary["accuracy"]["all_classes"] > still.summary["accuracy"]["all_classes"]
    assert still.summary["findings"]["classifier"] == "frozen"
    assert not any(t.any() for name, t in models(still.folder).items() if "adapters" in name)
    weights = [row["loss_weights"] for row in RunFolder(tuned.folder).read_metrics()]
    assert [bool(each) for each in weights] == [False, True, True, True, True, False, False]


@pytest.mark.parametrize("term", ["alignment", "separation"])
def test_each_term_falls_only_where_it_has_weight(tmp_path, term):
    more = {"data.shots": 16, "data.ways": 3}

    def after(weight):
        off = {
            "fedsap-tuned.alignment": 0,
            "fedsap-tuned.separation": 0,
            "fedsap-tuned.ramp": "constant",
        }
        run = small_run(tmp_path / str(weight), RUN | off | more | {f"fedsap-tuned.{term}": weight})
        return RunFolder(run.folder).read_metrics()[2]["train"][f"loss/{term}"]

    assert after(30) < 0.98 * after(0)


@pytest.mark.parametrize("stop", [4, 5])
def test_a_stopped_run_resumes_exactly(tmp_path, stop):
    def outage(grid, site, server_round, message):
        if server_round == stop:
            raise RunError("the server died")

    overrides = RUN | {"participation": 0.5}
    with pytest.raises(RunError, match="died"):
        FaultyGrid(simulated_nodes(4), outage).serve(tmp_path / "parts", overrides)
    with pytest.raises(InputError, match="Set rounds=5 or more"):  # It would skip the moments.
        fedsap_app.resume(tmp_path / "parts", ["rounds=4"], quiet=True)
    parts = fedsap_app.resume(tmp_path / "parts", quiet=True)
    assert same(models(parts.folder), models(small_run(tmp_path / "whole", overrides).folder))
    assert fedsap_app.resume(parts.folder, ["rounds=8"], quiet=True).summary["findings"][
        "classifier"
    ]


def test_real_sites_give_the_simulations_adapters(sites, tmp_path):
    nodes = [site_node(tmp_path, name) for name in "abc"]
    overrides = RUN | {"model.tuned-blocks": None, "rounds": 4}
    real = FaultyGrid(nodes).serve(tmp_path / "real", overrides)
    natural = {"data.source": sites, "data.partition": "natural", "clients": 3}
    assert same(
        checkpoint(real), checkpoint(small_run(tmp_path / "run", overrides | natural).folder)
    )
    assert RunFolder(real).settings().model.tuned_blocks == "4"
    assert (
        fedsap_app.Classifier(tmp_path / "state/a/latest").evaluate(sites / "b").recall["three"]
        > 0.5
    )


def test_all_blocks_are_tuned_from_augmented_pixels(tmp_path):
    def adapters(augment):
        overrides = {
            "model.tuned-blocks": "all",
            "rounds": 4,
            "clients": 1,
            "train.augment": augment,
        }
        run = small_run(tmp_path / augment, RUN | overrides | {"data.shots": 4})
        assert fedsap_app.Classifier(run.folder / "clients/0").threshold
        return checkpoint(run.folder)["encoder/adapters.0.up.weight"]

    assert not torch.equal(adapters("none"), adapters("shift"))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rounds": 3}, "rounds=4 or more"),
        ({"model.rank": 0}, "own-images-tuned preset"),
        ({"method": "fedsap"}, "Set model.rank=0"),
        ({"model.name": RESNET}, "vision transformers"),
        ({"model.frozen": False}, "frozen, pretrained"),
        ({"model.tuned-blocks": "most"}, "a number, or all"),
    ],
)
def test_what_cannot_be_tuned_is_explained(tmp_path, overrides, expected):
    with pytest.raises(InputError, match=expected):
        small_run(tmp_path / "run", RUN | overrides)
