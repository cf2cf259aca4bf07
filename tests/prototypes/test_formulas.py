"""Values worked by hand."""

import math

import numpy as np
import pytest
import torch
from sklearn.covariance import oas
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from fedsap_app.prototypes.bank import Bank, class_prototypes, class_sums, pool, shareable_means
from fedsap_app.prototypes.curriculum import ramp
from fedsap_app.prototypes.discriminant import Moments, fit_discriminants, oracle_shrinkage
from fedsap_app.prototypes.losses import alignment_loss, separation_loss
from fedsap_app.prototypes.metrics import accuracy, balanced_accuracy, confusion
from fedsap_app.prototypes.rules import Rules, fit_temperature
from tests.support import digits

T = torch.tensor
BANK = Bank(T([[1.0, 0], [0, 2], [0, 0]]), T([True, True, False]))


def test_alignment_divides_by_batch_and_width_and_counts_unknown_classes():
    features = T([[2.0, 2], [0, 0], [9, 9]])
    assert alignment_loss(features, T([0, 1, 2]), BANK) == pytest.approx((5 + 4 + 0) / (3 * 2))


def test_separation_is_a_cosine_softmax_over_present_prototypes():
    features = T([[3.0, 4], [5, 0], [9, 9]])  # Cosines (0.6, 0.8) and (1, 0); the third is skipped.
    expected = (math.log(1 + math.exp(2 * 0.2)) + math.log(1 + math.exp(2 * 1))) / 2
    assert separation_loss(features, T([0, 1, 2]), BANK, 2) == pytest.approx(expected)


@pytest.mark.parametrize("present", [[False] * 3, [True, False, False]])
def test_separation_is_zero_with_fewer_than_two_prototypes(present):
    features = T([[3.0, 4], [0, 0]], requires_grad=True)
    loss = separation_loss(features, T([0, 1]), Bank(BANK.prototypes, T(present)), 32)
    loss.backward()
    assert loss == 0
    assert not features.grad.any()


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ("linear", [0, 0, 0.25, 0.5, 1, 1]),
        ("cosine", [0, 0, 0.146447, 0.5, 1, 1]),
        ("sigmoid", [0, 0, (0.0758582 - 0.0066929) / 0.9866143, 0.5, 1, 1]),
        ("step", [0, 0, 1, 1, 1, 1]),
        ("constant", [1] * 6),
    ],
)
def test_ramps(shape, expected):
    values = [ramp(shape, t, 20, 100) for t in (1, 20, 40, 60, 100, 150)]
    assert values == pytest.approx(expected, abs=1e-6)


def test_a_ramp_of_no_length_is_a_step():
    assert [ramp("linear", t, 5, 5) for t in (5, 6)] == [0, 1]


def test_rare_classes_are_withheld():
    sums, counts = class_sums(T([[1.0], [3], [8]]), T([0, 0, 1]), 3)
    means, counts = shareable_means(sums, counts, counts >= 2)
    assert means.tolist() == [[2], [0], [0]]
    assert counts.tolist() == [2, 0, 0]


@pytest.mark.parametrize(
    ("how", "expected"), [("mean", 5), ("median", 4), ("trimmed-mean", 13 / 3)]
)
def test_pooling(how, expected):
    bank = pool([(T([1]), T([[value]])) for value in (1.0, 2.0, 4.0, 7.0, 11.0)], 2, how)
    assert bank.prototypes[1, 0] == pytest.approx(expected)
    assert bank.present.tolist() == [False, True]


@pytest.mark.parametrize("how", ["median", "trimmed-mean"])
def test_one_wrong_site_cannot_drag_a_robust_bank(how):
    honest = [(T([0, 1]), T([[1.0], [1.0]])), (T([0]), T([[2.0]]))]
    bank = pool([*honest, (T([0, 1, 2]), torch.full((3, 1), 1e8))], 3, how)
    # Outvoted with three holders; with two or one, held to three times the typical length of 2.
    assert bank.prototypes.flatten().tolist() == pytest.approx([2, 3.5, 6])


def test_the_prototype_rule_chooses_among_own_classes_only():
    rules, features = Rules(own=T([False, True, True]), bank=BANK), T([[0.4, 0.0]])
    assert rules.scores("prototype", features, features).argmax() == 1
    assert rules.scores("all_classes", features, features).argmax() == 0


def test_a_majority_predictor_scores_high_locally_and_at_chance_when_balanced():
    labels, majority = T([0] * 17 + [1, 2, 3]), torch.zeros(20, dtype=torch.int64)
    assert accuracy(majority, labels) == 0.85
    assert balanced_accuracy(majority, labels) == 0.25
    assert confusion(majority, labels, 4) == [(0, 0, 17), (1, 0, 1), (2, 0, 1), (3, 0, 1)]


def test_calibration_recovers_a_known_temperature():
    random = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(4000, 5, generator=random)
    labels = torch.multinomial(logits.softmax(1), 1, generator=random)[:, 0]
    assert fit_temperature(30 * logits, labels, torch.arange(len(labels))) == pytest.approx(
        30, rel=0.1
    )


def test_eight_right_answers_give_nine_tenths():
    scores = T([[5.0, 0]] * 8)
    temperature = fit_temperature(scores, torch.zeros(8, dtype=torch.int64), torch.arange(8))
    assert (scores / temperature).softmax(1)[0, 0] == pytest.approx(0.9, abs=0.01)


def test_the_discriminant_agrees_with_scikit_learn():
    images, labels = digits()
    x = images.reshape(-1, 64) / 255
    parts = [Moments.of(T(x[i::3]), T(labels[i::3]), 10) for i in range(3)]
    (matrix,) = fit_discriminants(parts[0] + parts[1] + parts[2], [0.1])
    weights, biases = matrix[:, :-1], matrix[:, -1]
    reference = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.1).fit(x, labels)
    np.testing.assert_allclose(weights, reference.coef_, rtol=1e-4, atol=1e-4)
    plain, within = (
        reference.intercept_ - np.log(reference.priors_),
        sum(parts[1:], parts[0]).within(),
    )
    noise = np.trace(np.linalg.solve(reference.covariance_, within / len(x))) / np.bincount(labels)
    np.testing.assert_allclose(biases.numpy() - plain, noise / 2, rtol=0.1)


def test_shrinkage_agrees_with_scikit_learn():
    x = digits()[0][:40].reshape(-1, 64) / 255
    assert oracle_shrinkage(T(np.cov(x.T, bias=True)), 40) == pytest.approx(oas(x)[1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_losses_survive_half_precision(dtype):
    values, labels = T([[384.0, 512], [640, 0], [9, 9]]), T([0, 1, 2])
    for loss, extra in (alignment_loss, ()), (separation_loss, (32,)):
        features = values.to(dtype).requires_grad_()
        with torch.autocast("cpu", dtype):
            half = loss(features, labels, BANK, *extra)
        half.backward()
        assert half == loss(values, labels, BANK, *extra)
        assert features.grad.isfinite().all()


def test_an_unknown_pooling_or_ramp_is_refused():
    reports = [(T([0]), T([[1.0]]))] * 3
    with pytest.raises(ValueError, match=r"'avg'.*mean, median"):
        pool(reports, 1, "avg")
    with pytest.raises(ValueError, match=r"trim=0\.5"):
        pool(reports, 1, "trimmed-mean", 0.5)
    with pytest.raises(ValueError, match="Did you mean cosine"):
        ramp("cos", 1, 0, 2)


def test_class_prototypes_cover_the_classes_that_occur():
    classes, means = class_prototypes(T([[1.0], [8], [3]]), T([2, 5, 2]))
    assert (classes.tolist(), means.tolist()) == ([2, 5], [[2], [8]])
