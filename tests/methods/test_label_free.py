import csv
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fedsap_app
from fedsap_app import InputError
from fedsap_app.federation.engines.grids import simulated_nodes
from fedsap_app.federation.messages import arrays_of
from fedsap_app.methods.ssd import owned_directions
from fedsap_app.report.results import tabulate_encoders
from fedsap_app.report.subject import Subject
from fedsap_app.results.folder import RunFolder
from tests.support import (
    FaultyGrid,
    checkpoint,
    digits,
    models,
    same,
    site_node,
    small_run,
    write_class,
)

GENTLE = {"method": "ssd", "label-free.crop": 0.7, "label-free.flip": False, "train.batch-size": 24}


def encoder(folder):
    return load_file(folder / "encoder.safetensors")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    overrides = {"data.partition": "iid", "rounds": 6, "train.lr": 0.05, "eval-every": 3}
    overrides |= {"label-free.probe-epochs": 100, "label-free.fine-tune-epochs": 20, "report": True}
    return small_run(tmp_path_factory.mktemp("ssd") / "run", GENTLE | overrides)


def test_training_lowers_the_losses_and_the_encoder_is_measured(trained):
    first, *_, last = (row["train"] for row in RunFolder(trained.folder).read_metrics())
    total = [row["loss/view_alignment"] + row["loss/uniformity"] for row in (first, last)]
    assert total[1] < total[0] - 0.2
    measures = trained.summary["representation"]
    # Chance is 0.1. So short a run scores 0.68 to 0.89, by the seed and the processor's rounding.
    assert min(measures[key] for key in ("linear_probe", "knn", "fine_tuned_10")) > 0.6
    assert measures["linear_probe_untrained"] != measures["linear_probe"]
    # Features follow a ReLU, and so fill less of the sphere than the projector's outputs do.
    assert 0 < measures["uniformity"] < measures["uniformity_projected"] < 4
    assert 1 < measures["effective_rank"] < 50
    with (trained.folder / "encoders.csv").open() as file:
        assert float(next(csv.DictReader(file))["knn"]) == pytest.approx(100 * measures["knn"])
    assert "Effective rank" in (trained.folder / "report.html").read_text()


def test_a_summary_without_the_projected_uniformity_is_still_reported(trained, tmp_path):
    older = shutil.copytree(trained.folder, tmp_path / "run")
    summary = RunFolder(older).read_summary()
    del summary["representation"]["uniformity_projected"]
    (older / "summary.json").write_text(json.dumps(summary))
    (row,) = tabulate_encoders(Subject.open(older)).numbers
    assert row["uniformity_projected"] is None
    assert row["uniformity"] == summary["representation"]["uniformity"]


@pytest.mark.parametrize("where", ["", "clients/1"])
def test_the_encoder_starts_a_supervised_run(trained, tmp_path, where):
    start = {"model.weights": trained.folder / where, "train.lr": 1e-12, "rounds": 1}
    run = small_run(tmp_path / "run", start)
    ours = load_file(run.folder / "clients/0/model.safetensors")["network/encoder.1.0.weight"]
    torch.testing.assert_close(ours, encoder(trained.folder)["1.0.weight"])
    assert fedsap_app.Classifier(run.folder / "clients/0").probabilities(digits()[0][:2]).any()


def test_the_encoder_can_be_frozen_under_fedlda(trained, tmp_path):
    frozen = {"model.weights": trained.folder, "model.frozen": True, "method": "fedlda"}
    run = small_run(tmp_path / "run", frozen | {"rounds": 1, "data.partition": "iid"})
    assert run.summary["accuracy"]["all_classes"] > 0.7
    images, labels = (column[:100] for column in digits())
    guesses = fedsap_app.Classifier(run.folder / "clients/0").probabilities(images).argmax(1)
    assert (guesses == labels).mean() > 0.7


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"model.name": "lenet"}, "Set model.name=cnn-bn"),
        ({"model.features": 20}, "has 50. Set model.features=null"),
        ({"model.weights": "."}, "finished run of a method without labels"),
        ({"method": "ssd", "model.frozen": True}, "model.frozen=false"),
    ],
)
def test_a_start_that_does_not_fit_is_explained(trained, tmp_path, overrides, expected):
    with pytest.raises(InputError, match=expected):
        small_run(tmp_path / "run", {"model.weights": trained.folder} | overrides)
    assert not (tmp_path / "run").exists()


def test_each_part_changes_the_encoder_and_without_both_it_is_fedalignuniform(tmp_path):
    def after(**overrides):
        overrides = {key.replace("_", "."): value for key, value in overrides.items()}
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        return encoder(small_run(folder, GENTLE | {"rounds": 1, "clients": 2} | overrides).folder)

    base = after(method="fedalignuniform")
    assert same(after(ssd_scaling=0, ssd_distillation=0), base)
    assert same(after(method="feddecorr", feddecorr_beta=0), base)
    others = [after(ssd_scaling=0), after(ssd_distillation=0), after(), after(ssd_form="paper")]
    others += [base, after(method="feddecorr"), after(method="fedsimclr")]
    assert len({float(other["1.0.weight"].double().sum()) for other in others}) == 7


def test_labels_play_no_part_in_training(tmp_path):
    x, y = digits()
    for name, labels in ("true", y[:300]), ("wrong", np.random.default_rng(0).permutation(y[:300])):
        held_out = {"x_val": x[-40:-20], "y_val": y[-40:-20], "x_test": x[-20:], "y_test": y[-20:]}
        sites = {
            f"site_{s}": np.arange(n) % 2 for s, n in (("train", 300), ("val", 20), ("test", 20))
        }
        np.savez(tmp_path / name, x_train=x[:300], y_train=labels, **held_out, **sites)
        data = {"data.source": tmp_path / f"{name}.npz", "data.partition": "natural", "clients": 2}
        small_run(tmp_path / name, GENTLE | data | {"rounds": 2})
    assert same(checkpoint(tmp_path / "true"), checkpoint(tmp_path / "wrong"))
    assert not same(models(tmp_path / "true"), models(tmp_path / "wrong"))


def test_directions_belong_to_a_client_whoever_is_sampled(tmp_path):
    seen = {}

    def watch(grid, site, server_round, message):
        if server_round:
            directions = arrays_of(message)["directions"].numpy()
            assert np.array_equal(seen.setdefault(site, directions), directions)

    FaultyGrid(simulated_nodes(4), watch).serve(tmp_path / "run", GENTLE | {"participation": 0.5})
    every = np.concatenate(list(seen.values()), 1)
    np.testing.assert_allclose(every.T @ every, np.eye(4 * (50 // 4)), atol=1e-5)
    assert [owned_directions(k, 5, 3).start for k in range(5)] == [0, 1, 2, 0, 1]


def test_real_sites_without_any_label_end_with_an_encoder(tmp_path):
    write_class(tmp_path / "data" / "a", 0, 20)
    write_class(tmp_path / "data" / "b" / "unlabelled", 1, 30)
    nodes = [site_node(tmp_path, name) for name in "ab"]
    out = FaultyGrid(nodes).serve(tmp_path / "run", GENTLE | {"clients": 2, "report": True})
    summary = RunFolder(out).read_summary()
    assert (summary["classes"], summary["representation"]) == ([], None)
    assert "Loss terms" in (out / "report.html").read_text()
    assert same(encoder(tmp_path / "state" / "b" / "latest"), encoder(out))
    with pytest.raises(InputError, match="no classifier"):
        fedsap_app.Classifier(tmp_path / "state" / "b" / "latest")

    sites = {"data.source": tmp_path / "data" / "b", "data.partition": "iid", "clients": 3}
    simulated = small_run(tmp_path / "simulated", GENTLE | sites).summary
    assert [client["unlabelled_images"] for client in simulated["per_client"].values()] == [10] * 3
