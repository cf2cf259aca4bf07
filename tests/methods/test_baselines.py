"""What is each baseline's own, with values worked by hand."""

import math

import numpy as np
import pytest
import torch
from sklearn.metrics import silhouette_score
from torch import nn

import fedsap_app
from fedsap_app.config.keys import TrainSettings
from fedsap_app.federation.client import restored
from fedsap_app.methods.fedmps import prototype_contrast, soft_label_loss
from fedsap_app.methods.fednh import move_head
from fedsap_app.methods.fedpac import feature_statistics, head_shares
from fedsap_app.methods.fedprox import proximal_term
from fedsap_app.methods.fedrep import fit_head_then_encoder
from fedsap_app.methods.fedtgp import adaptive_margin, margin_loss
from fedsap_app.methods.moon import model_contrast
from fedsap_app.models.front import embed
from fedsap_app.models.network import CosineHead, Network
from fedsap_app.prototypes.bank import Bank
from fedsap_app.prototypes.metrics import silhouette
from fedsap_app.results.folder import RunFolder
from fedsap_app.training.examples import ClientData, Examples
from fedsap_app.training.learner import Learner
from fedsap_app.training.loop import fit
from tests.support import checkpoint, digits, models, same, small_run

T = torch.tensor
TINY = {"clients": 2, "rounds": 2}


@pytest.fixture(scope="module")
def fedavg(tmp_path_factory):
    return small_run(tmp_path_factory.mktemp("fedavg"), TINY | {"method": "fedavg"}).folder


@pytest.mark.parametrize("method", ["fedprox", "moon"])
@pytest.mark.parametrize("mu", [0, 1])
def test_at_weight_zero_and_only_then_it_is_fedavg(fedavg, tmp_path, method, mu):
    run = small_run(tmp_path, TINY | {"method": method, f"{method}.mu": mu})
    assert same(checkpoint(run.folder), checkpoint(fedavg)) == (mu == 0)


@pytest.mark.parametrize("method", ["fedavg-ft", "ditto"])
def test_the_global_model_is_fedavgs_but_clients_predict_with_their_own(fedavg, tmp_path, method):
    run = small_run(tmp_path, TINY | {"method": method})
    assert same(checkpoint(run.folder), checkpoint(fedavg))
    saved = models(run.folder)
    assert not torch.equal(saved["0/network/head.weight"], saved["1/network/head.weight"])


@pytest.mark.parametrize("method", ["fedper", "fedrep"])
def test_the_encoder_is_common_and_the_head_never_leaves(tmp_path, method):
    run = small_run(tmp_path, TINY | {"method": method})
    assert all(name.startswith("encoder.") for name in checkpoint(run.folder))
    saved = models(run.folder)
    assert torch.equal(*(saved[f"{n}/network/encoder.1.0.weight"] for n in "01"))
    assert not torch.equal(*(saved[f"{n}/network/head.weight"] for n in "01"))


def test_fedrep_steps_the_head_and_then_the_encoder_under_the_new_head():
    network = Network(nn.Linear(1, 1, bias=False), 1, 2)
    state = {"encoder.weight": T([[1.0]]), "head.weight": T([[0.0], [0]]), "head.bias": T([0.0, 0])}
    network.load_state_dict(state)
    examples = Examples(T([[1.0], [1.0]]), T([0, 0]))
    settings = fedsap_app.load_settings(None, ["train.lr=1", "train.momentum=0"])
    fit_head_then_encoder(Learner(network, ClientData(*[examples] * 3), settings), {})
    # The head moves to ±0.5, which makes the logits ±1; a joint step would leave the encoder at 1.
    assert network.head.weight.flatten().tolist() == [0.5, -0.5]
    assert network.encoder.weight.item() == pytest.approx(1 + 1 / (1 + math.exp(2)))


def test_the_proximal_term():
    layer = nn.Linear(1, 1)
    layer.load_state_dict({"weight": T([[3.0]]), "bias": T([1.0])})
    assert proximal_term(layer, {"weight": T([[1.0]]), "bias": T([0.0])}).item() == (4 + 1) / 2


def test_moons_contrast():
    loss = model_contrast(T([[2.0, 0]]), T([[3.0, 4]]), T([[0.0, 1]]), 0.5)
    assert loss == pytest.approx(-math.log(math.exp(1.2) / (math.exp(1.2) + 1)))


def test_fednh_moves_present_classes_a_tenth_of_the_way():
    head = T([[1.0, 0], [0, 1]])
    means, counts = T([[[1.0, 0], [0, 0]], [[0, 1], [0, 0]]]), T([[3, 0], [4, 0]])
    expected = [0.96 / math.hypot(0.96, 0.08), 0.08 / math.hypot(0.96, 0.08), 0, 1]
    assert move_head(head, means, counts, 0.9).flatten().tolist() == pytest.approx(expected)
    cosine = CosineHead(2, 2)
    cosine.load_state_dict({"weight": head, "scale": T(2.0)})
    assert cosine(T([[3.0, 4]]))[0].tolist() == pytest.approx([1.2, 1.6])


def test_clipping_bounds_the_step():
    network = Network(nn.Identity(), 1, 2)
    network.load_state_dict({"head.weight": torch.zeros(2, 1), "head.bias": torch.zeros(2)})
    fit(network, Examples(T([[1e3], [1e3]]), T([0, 0])), TrainSettings(lr=1), clip=10)
    assert network.head.weight.norm().item() == pytest.approx(10, rel=1e-4)


def test_fedtgps_margin_and_loss():
    prototypes = T([[0.0], [1], [5]])
    assert (adaptive_margin(prototypes, 100), adaptive_margin(prototypes, 3)) == (4, 3)
    expected = 2 + math.log(math.exp(-2) + math.exp(-1) + math.exp(-5))
    assert margin_loss(T([[0.0]]), T([0]), prototypes, 2) == pytest.approx(expected)


def test_fedpacs_statistics_and_shares():
    statistics = feature_statistics(T([[1.0], [3], [4], [4]]), T([0, 0, 1, 1]), 2)
    assert statistics["profile"].tolist() == [[1], [2]]
    assert statistics["variance"] == ((0.5 * 5 - 1) + (0.5 * 16 - 4)) / 4
    # The cost is α₀² + (1 + 2²)α₁², least where the shares are 5 : 1.
    shares = head_shares(0, T([[[0.0]], [[2.0]]]), T([1.0, 1]))
    assert shares == pytest.approx([5 / 6, 1 / 6], abs=1e-3)


def test_fedmps_losses():
    bank = Bank(T([[1.0, 0], [0, 1], [0, 0]]), T([True, True, False]))
    # Four rows: each has its twin at dot 1 and two others at dot 0. The third sample is skipped.
    loss = prototype_contrast(T([[1.0, 0], [0, 1], [1, 0]]), T([0, 1, 2]), bank)
    assert loss == pytest.approx(math.log(1 + 2 * math.exp(-2)) * 0.5 / 0.07)
    soft = T([[5 * math.log(3), 0], [0, 0]])  # Softened, (¾, ¼) against the student's (½, ½).
    loss = soft_label_loss(torch.zeros(2, 2), T([0, 1]), soft, T([True, False]))
    assert loss == pytest.approx(0.75 * math.log(1.5) + 0.25 * math.log(0.5), rel=1e-5)


def test_the_silhouette_is_scikit_learns():
    x, y = digits()[0][:35].reshape(35, 64) / 255, np.append(digits()[1][:34], 11)
    assert silhouette(T(x), T(y)) == pytest.approx(silhouette_score(x, y))


def test_fedpac_trains_the_head_at_its_own_rate(tmp_path):
    def head(name, overrides):
        run = small_run(tmp_path / name, TINY | {"method": "fedpac", "train.lr": 1e-12} | overrides)
        return checkpoint(run.folder)

    moved, still = head("authors", {}), head("slow", {"fedpac.head-lr": 1e-12})
    assert (moved["blend-weight/0"] - moved["head/weight"]).abs().max() > 0.05
    torch.testing.assert_close(still["blend-weight/0"], still["head/weight"])


def test_fedpacs_prototypes_are_weighted_by_count_and_taken_after_training(tmp_path):
    overrides = {"method": "fedpac", "data.partition": "dirichlet", "data.alpha": 1, "rounds": 1}
    run = small_run(tmp_path / "two", TINY | overrides)
    state, members = checkpoint(run.folder), RunFolder(run.folder).progress().members
    counts = [members[name].counts["0"] for name in "01"]
    assert counts[0] != counts[1]
    expected = np.average([state[f"means/{name}"][0] for name in "01"], 0, counts)
    np.testing.assert_allclose(state["prototypes"][0], expected, atol=1e-6)

    run = small_run(tmp_path / "one", overrides | {"clients": 1, "data.partition": "n-way"})
    train = next(
        data.train for key, (data, *_) in restored.data.items() if run.folder in key[1].parents
    )
    network = fedsap_app.Classifier(run.folder / "clients/0")._model.pipeline.network
    classes, means = fedsap_app.class_prototypes(embed(network, train.inputs)[0], train.labels)
    torch.testing.assert_close(checkpoint(run.folder)["prototypes"][classes], means)


@pytest.mark.parametrize(
    ("overrides", "scale"), [({}, 1), ({"model.name": "resnet18"}, 20), ({"fednh.scale": 5}, 5)]
)
def test_fednhs_scale_starts_where_its_authors_start_it(tmp_path, overrides, scale):
    still = {
        "clients": 1,
        "rounds": 1,
        "data.shots": 3,
        "data.common-per-class": 1,
        "train.lr": 1e-9,
    }
    run = small_run(tmp_path, still | {"method": "fednh"} | overrides)
    assert float(checkpoint(run.folder)["head.scale"]) == pytest.approx(scale)
