import json

import numpy as np
import pytest
import torch

import fedsap_app
from fedsap_app.federation.engines.grids import simulated_nodes
from fedsap_app.federation.messages import arrays_of
from fedsap_app.methods.fedavg import weighted_average
from fedsap_app.results.folder import RunFolder
from tests.support import FROM_SCRATCH, FaultyGrid, checkpoint, digits, models, same, small_run


def networks(folder):
    return {name: tensor for name, tensor in models(folder).items() if "/network/" in name}


@pytest.mark.parametrize("method", FROM_SCRATCH)
def test_an_extended_run_equals_an_uninterrupted_one(tmp_path, method):
    overrides = {"method": method, "participation": 0.5, "fedsap.start": 1, "fedsap.end": 4}
    overrides |= {"fedcmd.selection-rounds": 1, "data.shots": 6, "data.common-per-class": 2}
    overrides |= {"train.augment": "shift", "model.name": "lenet", "alone": True}
    overrides |= {"eval-every": 2, "clients": 3, "fedtgp.server-epochs": 3}
    whole = small_run(tmp_path / "whole", overrides | {"rounds": 4})
    small_run(tmp_path / "parts", overrides | {"rounds": 2})
    parts = fedsap_app.resume(tmp_path / "parts", ["rounds=4"], quiet=True)
    assert same(models(whole.folder), models(parts.folder))
    assert parts.summary["per_client"] == whole.summary["per_client"]
    assert [row["round"] for row in RunFolder(parts.folder).read_metrics()] == [1, 2, 3, 4]


def test_fedsap_without_its_mechanisms_is_fedproto(tmp_path):
    off = {"fedsap.ramp": "constant", "fedsap.separation": 0, "model.name": "cnn"}
    fedsap = small_run(tmp_path / "sap", off)
    fedproto = small_run(tmp_path / "proto", off | {"method": "fedproto"})
    assert same(models(fedsap.folder), models(fedproto.folder))


def test_each_term_changes_the_weights_and_at_zero_none_does(tmp_path):
    local = networks(small_run(tmp_path / "local", {"method": "local"}).folder)
    for alignment, separation in (0, 0), (1, 0), (0, 0.1):
        weights = {"fedsap.alignment": alignment, "fedsap.separation": separation}
        run = small_run(tmp_path / f"{alignment}-{separation}", weights)
        assert same(networks(run.folder), local) == (alignment == separation == 0)
    last = RunFolder(run.folder).read_metrics()[-1]["train"]
    assert min(last["gradient/alignment"], last["gradient/separation"]) > 0


def test_the_bank_is_the_unweighted_mean_and_both_methods_send_the_same_arrays(tmp_path):
    def traffic(method):
        seen, uploads = [], []

        def watch(grid, site, server_round, message):
            reply = grid.deliver(message)
            for each in message, reply:
                seen.append({k: (a.shape, a.dtype) for k, a in arrays_of(each).items()})
            if server_round == 3:
                uploads.append({k: a.numpy() for k, a in arrays_of(reply).items()})
            return [reply]

        overrides = {"method": method, "data.partition": "dirichlet", "data.alpha": 1}
        out = FaultyGrid(simulated_nodes(3), watch).serve(tmp_path / method, overrides)
        holders = sum(upload["counts"] > 0 for upload in uploads)
        mean = sum(upload["prototypes"] for upload in uploads) / holders[:, None]
        np.testing.assert_allclose(checkpoint(out)["prototypes"], mean, rtol=1e-5)
        return seen

    fedsap = traffic("fedsap")
    assert fedsap == traffic("fedproto")
    assert {name for arrays in fedsap for name in arrays} == {"prototypes", "present", "counts"}


def test_extending_a_run_does_not_move_its_schedule(tmp_path):
    small_run(tmp_path / "run", {"rounds": 5, "clients": 2})
    fedsap_app.resume(tmp_path / "run", {"rounds": 7}, quiet=True)
    rows = RunFolder(tmp_path / "run").read_metrics()
    assert [row["loss_weights"]["alignment"] for row in rows] == [0, 0.25, 0.5, 0.75, 1, 1, 1]


def test_fedavg_weighs_by_size_and_averages_batch_norm_buffers(tmp_path):
    first = {"running_mean": torch.tensor([1.0]), "counter": torch.tensor(2)}
    second = {"running_mean": torch.tensor([5.0]), "counter": torch.tensor(7)}
    expected = {"running_mean": torch.tensor([4.0]), "counter": torch.tensor(6)}
    assert same(weighted_average([first, second], [10, 30]), expected)
    state = checkpoint(small_run(tmp_path / "run", {"method": "fedavg"}).folder)
    assert state["encoder.1.1.running_mean"].abs().sum() > 0
    assert state["encoder.1.1.num_batches_tracked"] == 3 * 6


def test_at_a_tenth_participation_everyone_is_evaluated_and_classes_stay_in_the_bank(tmp_path):
    run = small_run(tmp_path / "run", {"clients": 20, "participation": 0.1, "rounds": 4})
    assert [row["evaluated"] for row in RunFolder(run.folder).read_metrics()] == [20] * 4
    trained = RunFolder(run.folder).progress().snapshots
    held = {int(c) for name in trained for c in run.summary["per_client"][name]["class_counts"]}
    assert 2 < len(trained) <= 8
    assert set(checkpoint(run.folder)["present"].nonzero().flatten().tolist()) == held


def test_shuffling_test_labels_changes_no_choice(tmp_path):
    x, y = digits()
    cards = []
    for name, test_labels in (
        ("true", y[900:]),
        ("shuffled", np.random.default_rng(0).permutation(y[900:])),
    ):
        np.savez(
            tmp_path / name, x_train=x[:900], y_train=y[:900], x_test=x[900:], y_test=test_labels
        )
        small_run(tmp_path / name, {"data.source": tmp_path / f"{name}.npz"})
        cards.append(json.loads((tmp_path / name / "clients/0/model.json").read_text()))
    assert same(models(tmp_path / "true"), models(tmp_path / "shuffled"))
    assert cards[0]["temperatures"] == cards[1]["temperatures"]
    assert cards[0]["scores"]["accuracy"] != cards[1]["scores"]["accuracy"]


def test_alone_is_what_the_local_method_scores(tmp_path):
    local = small_run(tmp_path / "local", {"method": "local"}).summary
    assert (
        small_run(tmp_path / "sap", {"alone": True}).summary["alone"]["accuracy"]
        == local["accuracy"]
    )


def test_a_cnn_and_a_resnet_federate(tmp_path):
    overrides = {"model.name": "cnn,resnet18", "clients": 2, "rounds": 2, "data.shots": 4}
    run = small_run(tmp_path / "run", overrides | {"data.common-per-class": 2})
    members = RunFolder(run.folder).progress().members.values()
    assert [member.blueprint.name for member in members] == ["cnn", "resnet18"]
    assert checkpoint(run.folder)["prototypes"].shape == (10, 128)
