"""The measures against scikit-learn, and their intervals against known truths."""

import numpy as np
import pytest
import torch
from scipy.stats import binomtest, norm
from sklearn import metrics

from fedsap_app.prototypes.metrics import confusion
from fedsap_app.results.held_out import with_naming
from fedsap_app.results.measures import Estimate, Measures, Scores
from fedsap_app.results.pooling import mean_model, per_class
from fedsap_app.results.predictions import (
    Predictions,
    calibration_error,
    histograms,
    measure,
    measure_gain,
    reliability,
)
from fedsap_app.results.warnings import classes_that_are_sites, without_skill

T = torch.tensor
NAMES = list("abcde")


def drawn(seed, classes, images=90):
    """With equal scores, and classes of unequal size."""
    random = np.random.default_rng(seed)
    targets = random.choice(classes, images, p=np.arange(1, classes + 1) / sum(range(classes + 1)))
    scores = (random.normal(size=(images, classes)) + np.eye(classes)[targets]).round()
    return Predictions(T(scores).softmax(1), T(targets), torch.arange(images))


def binary(shares, targets, groups=None):
    shares = torch.as_tensor(shares, dtype=torch.float32)
    groups = torch.arange(len(shares)) if groups is None else torch.as_tensor(groups)
    return Predictions(torch.stack([1 - shares, shares], 1), torch.as_tensor(targets), groups)


@pytest.mark.parametrize(("seed", "classes"), [(0, 2), (1, 2), (2, 3), (3, 5)])
def test_the_measures_are_scikit_learns(seed, classes):
    predictions = drawn(seed, classes)
    truth, named, shares = predictions.targets, predictions.named, predictions.probabilities.numpy()
    ours, marked = measure(predictions, NAMES), np.eye(classes)[truth]
    precisions = metrics.average_precision_score(marked, shares, average=None)
    assert ours.accuracy == metrics.accuracy_score(truth, named)
    assert ours.balanced_accuracy == pytest.approx(metrics.balanced_accuracy_score(truth, named))
    assert ours.auroc == pytest.approx(metrics.roc_auc_score(marked, shares))
    rarer = precisions[marked.sum(0).argmin()]
    assert ours.average_precision == pytest.approx(rarer if classes == 2 else precisions.mean())
    assert ours.baseline == marked.mean(0).max()
    for label, each in enumerate(ours.per_class.values()):
        is_it, said = truth == label, named == label
        assert each.sensitivity == metrics.recall_score(is_it, said)
        assert each.specificity == metrics.recall_score(~is_it, ~said)
        assert each.auroc == pytest.approx(metrics.roc_auc_score(is_it, shares[:, label]))
        assert each.average_precision == pytest.approx(precisions[label])
    wilson = binomtest(int(predictions.right.sum()), 90).proportion_ci(method="wilson")
    assert ours.intervals["accuracy"] == pytest.approx(tuple(wilson), abs=1e-4)


def test_with_one_class_tested_only_accuracy_and_sensitivity_are_defined():
    ours = measure(binary([0.9, 0.8, 0.7], [1, 1, 1]), NAMES)
    assert (ours.accuracy, ours.baseline, ours.per_class["b"].sensitivity) == (1, 1, 1)
    assert ours.balanced_accuracy is ours.auroc is ours.average_precision is None
    assert ours.per_class["b"].specificity is None
    assert (ours.text("auroc"), ours.text("accuracy")) == ("undefined", "100.0% (43 to 100)")


def columns_of(table):
    return table.probabilities, table.targets, table.groups


def test_repeating_each_image_within_its_group_narrows_no_interval():
    once = drawn(0, 3)
    repeated = Predictions(*(column.repeat_interleave(20, 0) for column in columns_of(once)))
    ours, theirs = measure(repeated, NAMES), measure(once, NAMES)
    assert (ours.test_images, ours.test_groups) == (1800, 90)
    for first, second in (ours, theirs), (ours.per_class["a"], theirs.per_class["a"]):
        assert len(first.intervals) == 4
        for name, ends in second.intervals.items():
            assert first.intervals[name] == pytest.approx(ends)


@pytest.mark.parametrize(("positives", "negatives"), [(6, 6), (5, 40), (30, 30)])
def test_the_intervals_cover_the_truth_for_patients(positives, negatives):
    random, gap = np.random.default_rng(0), 1.5
    targets = np.repeat([1] * positives + [0] * negatives, 5)
    groups, covered = np.arange(len(targets)) // 5, []
    truths = dict.fromkeys(("accuracy", "balanced_accuracy"), norm.cdf(gap / 2))
    truths["auroc"] = norm.cdf(gap / 2**0.5)
    for _ in range(200):
        noise = 0.9 * random.normal(size=groups[-1] + 1)[groups]
        noise += 0.19**0.5 * random.normal(size=len(groups))
        ends = measure(binary(norm.cdf(gap * (targets - 0.5) + noise), targets, groups), NAMES)
        covered.append(
            [ends.intervals[n][0] <= v <= ends.intervals[n][1] for n, v in truths.items()]
        )
    assert (np.mean(covered, 0) >= 0.93).all()


def test_the_paired_interval():
    ours, alone = T([True] * 10 + [False] * 2 + [True] * 36), T([False] * 10 + [True] * 38)
    gain, margin = measure_gain(ours, alone, torch.arange(48)), 1.96 * (13 - 8**2 / 50) ** 0.5 / 50
    assert (gain.only_federated, gain.only_alone, gain.verdict) == (10, 2, "gains")
    expected = pytest.approx((8 / 48, 0.16 - margin, 0.16 + margin))
    assert (gain.difference, gain.low, gain.high) == expected
    assert measure_gain(ours, alone, torch.arange(48) // 12).verdict == "may gain"
    assert measure_gain(ours[:8], ours[:8], torch.arange(8)).high == pytest.approx(0.196)


def test_the_interval_covers_a_known_difference():
    draws = torch.rand(1000, 60, generator=torch.Generator().manual_seed(0))
    gains = [measure_gain(row > 0.05, row < 0.85, torch.arange(60)) for row in draws]
    assert 0.93 < sum(gain.low <= 0.1 <= gain.high for gain in gains) / 1000 < 0.99


@pytest.mark.parametrize("patients", [3, 12])
@pytest.mark.parametrize("likeness", [0.5, 1.0])
def test_equally_good_models_seldom_get_a_verdict(patients, likeness):
    """`likeness` is the share of a model's luck that all of a patient's 20 images have."""
    random, groups = np.random.default_rng(0), torch.arange(20 * patients) // 20
    luck = likeness**0.5 * random.normal(size=(200, 2, patients)).repeat(20, 2)
    luck += (1 - likeness) ** 0.5 * random.normal(size=luck.shape)
    verdicts = [measure_gain(*T(pair > -0.7), groups).verdict for pair in luck]
    assert sum(verdict in ("gains", "loses") for verdict in verdicts) <= 16


def test_the_mean_of_sites_counts_their_groups_once():
    model = measure(binary([0.9] * 8 + [0.1] * 2, [1] * 10), NAMES)
    apart = mean_model([Scores(model=model)] * 2)
    shared = mean_model([Scores(model=model, sites_per_group=2)] * 2)
    assert apart["intervals"]["accuracy"] == pytest.approx(Estimate(0.8, 20).interval)
    assert shared["intervals"]["accuracy"] == pytest.approx(model.intervals["accuracy"])
    assert (apart["test_groups"], shared["test_groups"], apart["auroc"]) == (20, 10, None)


def test_the_sites_counts_add_up_to_those_of_all_images():
    whole, sites = drawn(0, 3), []
    for rows in whole.targets == 2, whole.targets != 2:  # Each site lacks a class.
        part = Predictions(*(column[rows] for column in columns_of(whole)))
        cells = confusion(part.named, part.targets, 3)
        sites.append(Scores(model=measure(part, NAMES), confusion=cells, test_images=len(part)))
    pooled = per_class(NAMES, sites)["model"]
    for name, expected in measure(whole, NAMES).per_class.items():
        for what in "sensitivity", "specificity":
            assert pooled[name][what] == pytest.approx(getattr(expected, what))
            assert pooled[name]["intervals"][what] == pytest.approx(expected.intervals[what])


def test_what_is_sent_does_not_show_one_images_score():
    first, second = (binary([share, 0.02, 0.98], [1, 0, 1]) for share in (0.61, 0.68))
    assert histograms(first) == histograms(second)
    assert reliability(first, is_coarse=True) == reliability(second, is_coarse=True)
    assert [np.flatnonzero(counts).tolist() for counts in histograms(first)[1]] == [[19], [0]]


def test_a_roc_curve_keeps_its_area_however_close_the_scores_are():
    random, marks = np.random.default_rng(0), np.arange(400) % 2
    tested = binary(
        (0.01 + (random.normal(size=400) + 1.4 * marks) / 10_000).tolist(), marks.tolist()
    )
    hits, alarms = (np.cumsum([0, *counts[::-1]]) / 200 for counts in histograms(tested)[1])
    assert np.trapezoid(hits, alarms) == pytest.approx(measure(tested, NAMES[:2]).auroc, abs=0.01)


def test_a_class_is_named_if_its_interval_lies_above_chance():
    def calls(*rows):
        return torch.tensor(rows, dtype=torch.float64)

    # 9 of 10 here; 2 of 2 here, but 3 of 12 at all sites; always answered, whatever the image.
    here = calls([[0, 20], [9, 10]], [[0, 20], [2, 2]], [[20, 20], [10, 10]])
    everywhere = calls([[0, 50], [0, 40]], [[0, 50], [3, 12]], [[0, 0], [0, 0]])
    found = with_naming(Measures(), NAMES[:3], torch.ones(3).bool(), here, everywhere, True)
    assert found.named == NAMES[:1]
    assert [each.where for each in found.found.values()] == ["here", "elsewhere", "here"]
    assert found.overall == pytest.approx((0.9 + 0.25 + 1) / 3)


def test_calibration_error():
    tenths = reliability(binary([0.95, 1.0, 0.55, 0.55], [1, 0, 1, 0]))
    assert [(row[0], row[2]) for row in tenths if row[0]] == [(2, 1), (2, 1)]
    assert calibration_error(tenths) == pytest.approx((0.1 + 0.95) / 4)


def test_never_saying_defect_is_no_skill_and_finding_defects_at_a_cost_is():
    targets = [1] * 10 + [0] * 990
    assert "99.0% against 99.0%" in without_skill(measure(binary([0.1] * 1000, targets), NAMES))
    assert not without_skill(measure(binary([0.9] * 40 + [0.1] * 960, targets), NAMES))
    assert not without_skill(measure(binary([0.9, 0.1], [1, 0]), NAMES))  # Few, but all right.


@pytest.mark.parametrize(
    ("holdings", "expected"),
    [
        ([{"a": 50}, {"b": 50}], 2),
        ([{"a": 50, "b": 1}, {"a": 60}, {"b": 40, "c": 40, "a": 2}], 1),
        ([{"a": 60, "b": 3}] * 3, 0),
        ([{"a": 99, "b": 1}, {"a": 60, "b": 40}], 0),
        ([dict.fromkeys("abcd", 20), dict.fromkeys("defg", 20)], 0),
    ],
)
def test_classes_that_coincide_with_sites(holdings, expected):
    sites = {str(number): held for number, held in enumerate(holdings)}
    assert len(list(classes_that_are_sites(sites))) == expected
