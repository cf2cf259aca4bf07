"""Trust, gains, thresholds and calibration: values worked by hand, and seeded properties."""

import pytest
import torch
import torch.nn.functional as F

from fedsap_app.evaluation.scores import Gain
from fedsap_app.geometry.calibration import calibration_error, reliability
from fedsap_app.geometry.discriminant import Moments
from fedsap_app.geometry.metrics import clearly_better
from fedsap_app.geometry.novelty import distance, left_out_distance, threshold
from fedsap_app.geometry.rules import Rules
from fedsap_app.geometry.trust import choose_trust
from tests.support import digits

T = torch.tensor


def drawn(seed, *sizes):
    order = torch.randperm(1797, generator=torch.Generator().manual_seed(seed))
    x, y = F.normalize(T(digits()[0]).flatten(1).float(), dim=1), T(digits()[1])
    return [(x[rows], y[rows]) for rows in order[: sum(sizes)].split(sizes)]


@pytest.mark.parametrize("seed", range(3))
def test_a_small_site_trusts_others_like_it_and_not_those_with_wrong_labels(seed):
    (x, y), (theirs, labels) = drawn(seed, 60, 1000)
    assert choose_trust(x, y, 10, Moments.of(theirs, labels, 10)).trust > 0
    wrong = Moments.of(theirs, (labels + 1) % 10, 10)
    assert choose_trust(x, y, 10, wrong * 100).trust == 0
    assert choose_trust(x, y, 10, wrong * 100) == choose_trust(x, y, 10, None)


def test_without_evidence_a_site_trusts_nobody():
    (x, _), (theirs, labels) = drawn(0, 3, 100)
    assert choose_trust(x, T([0, 1, 2]), 10, Moments.of(theirs, labels, 10)).trust == 0


def test_the_pooled_classifier_names_lacking_classes_and_the_head_the_own():
    pooled = T([[1.0, 0], [0, 0], [-1, 0]])  # Class 0 for a positive feature, else class 2.
    rules = Rules(T([True, True, False]), pooled=pooled)
    scores = rules.scores("all_classes", T([[2.0], [-2]]), T([[5.0, 6, 9], [5, 6, 9]]))
    assert scores.tolist() == [[1, 2, -2], [-1, 0, 2]]


def test_the_paired_interval():
    gain = Gain.of([True] * 10 + [False] * 2 + [True] * 36, [False] * 10 + [True] * 38)
    margin = 1.96 * (13 - 8**2 / 50) ** 0.5 / 50
    assert (gain.only_federated, gain.only_alone, gain.verdict) == (10, 2, "gains")
    assert (gain.difference, gain.low, gain.high) == pytest.approx(
        (8 / 48, 0.16 - margin, 0.16 + margin)
    )
    assert Gain.of([True] * 8, [True] * 8).high == pytest.approx(0.196)


def test_the_interval_covers_a_known_difference():
    draws = torch.rand(1000, 60, generator=torch.Generator().manual_seed(0))
    gains = [Gain.of((row > 0.05).tolist(), (row < 0.85).tolist()) for row in draws]
    assert 0.93 < sum(gain.low <= 0.1 <= gain.high for gain in gains) / 1000 < 0.99


def test_a_clear_lead_is_two_standard_errors():
    assert [clearly_better(T([True] * n), T([False] * n)) for n in (4, 5)] == [False, True]


def test_distances_and_the_threshold():
    assert distance(T([[3.0, 4]]), T([[2.0, 0], [0, 5]])).tolist() == pytest.approx([0.2])
    left_out = left_out_distance(T([[3.0, 4], [1, 0], [9, 9]]), T([0, 0, 1]))
    assert left_out.tolist() == pytest.approx([0.4, 0.4])
    assert [threshold(torch.arange(1.0, n + 1)) for n in (0, 5, 19, 39, 100)] == [
        None,
        5,
        19,
        38,
        96,
    ]


def test_calibration_error():
    bins = reliability(T([0.95, 1.0, 0.55, 0.55]), T([True, False, True, False]))
    assert [(row[0], row[2]) for row in bins if row[0]] == [(2, 1), (2, 1)]
    assert calibration_error(bins) == pytest.approx((0.1 + 0.95) / 4)


def test_the_pooled_scores_join_in_only_for_an_image_in_the_others_style():
    pooled, styles = T([[0.0, 3], [0, 0]]), T([[[1.0], [2]], [[-1], [-2]]])
    rules = Rules(T([True, True]), pooled=pooled, styles=styles)
    scores = rules.scores("all_classes", T([[1.0], [-1]]), T([[0.0, 1], [0, 1]]))
    assert scores.tolist() == [[2, 3], [3, 1]]
