"""Borrowing from the other sites, and reaching their classes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fedsap_app.geometry.discriminant import Moments, fit_discriminants
from fedsap_app.geometry.groups import assign_folds, clearly_better, group_counts, standard_error
from fedsap_app.geometry.reach import CLOSED, MARGIN, choose_advantage, mixed
from fedsap_app.geometry.rules import RULED_OUT, linear_scores
from fedsap_app.geometry.trust import CrossValidation, Samples, _helps, choose_trust, moved_to
from tests.support import digits

T = torch.tensor


def drawn(seed, *sizes):
    order = torch.randperm(1797, generator=torch.Generator().manual_seed(seed))
    x, y = F.normalize(T(digits()[0]).flatten(1).float(), dim=1), T(digits()[1])
    return [Samples(x[rows], y[rows], rows) for rows in order[: sum(sizes)].split(sizes)]


def folds_of(samples, classes=10):
    return CrossValidation(samples, samples.rows(slice(0)), classes)


def moments(samples, classes=10):
    return Moments.of(samples.features, samples.labels, classes)


def accuracy(matrix, samples):
    return float(
        (linear_scores(matrix, samples.features).argmax(1) == samples.labels).float().mean()
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_small_site_trusts_others_like_it_and_not_those_with_wrong_labels(seed):
    ours, theirs = drawn(seed, 60, 1000)
    assert choose_trust(folds_of(ours), moments(theirs)).facts["trust"] > 0
    wrong = moments(theirs._replace(labels=(theirs.labels + 1) % 10)) * 100
    refused, alone = choose_trust(folds_of(ours), wrong), choose_trust(folds_of(ours), None)
    assert refused.facts["trust"] == 0
    assert torch.equal(refused.fitted.matrix, alone.fitted.matrix)


def test_a_lead_within_one_standard_error_is_no_evidence():
    folds = folds_of(Samples(torch.eye(400), torch.arange(400) % 2, torch.arange(400)), 2)
    noise = T([0.4, 0.4, -0.4, -0.4], dtype=torch.float64).repeat(100)
    assert standard_error(noise, folds.weights, folds.groups) == pytest.approx(0.02)
    assert [_helps(0.5 + noise - lead, 0.5 + 0 * noise, folds) for lead in (0.01, 0.03)] == [
        False,
        True,
    ]


def test_the_prior_believes_groups_and_not_images():
    def lean(first, second, images):
        labels = T([0] * first + [1] * second).repeat_interleave(images)
        samples = Samples(torch.ones(len(labels), 1), labels, torch.arange(len(labels)) // images)
        return float(folds_of(samples, 2).log_prior.diff())

    assert lean(3, 5, images=20) == 0
    assert lean(20, 80, images=1) == pytest.approx((1 - 2 / 36) * np.log(4))  # χ² is 36.


def test_moved_means_keep_the_others_differences_in_the_sites_place():
    own = Moments.of(T([[10.0], [12], [20]]), T([0, 0, 1]), 3)
    others = Moments.of(T([[0.0], [2], [7], [9], [30]]), T([0, 0, 1, 1, 2]), 3)
    moved = moved_to(own, others, most=1)
    offset = (1 * 10 + 2 / 3 * 12) / (1 + 2 / 3)  # Each class weighs n·m / (n + m).
    assert moved.means.flatten().tolist() == pytest.approx([1 + offset, 8 + offset, 30 + offset])
    assert moved.counts.tolist() == [1, 1, 1]
    assert float(moved.within()) == pytest.approx(4 * 3 / 5)


@pytest.mark.parametrize("seed", range(3))
def test_a_site_in_another_style_gains_by_moved_means(seed):
    ours, test, theirs = drawn(seed, 50, 500, 1000)
    style = 10 * (moments(theirs).means[:5].mean(0) - moments(theirs).means[5:].mean(0)).float()
    ours, test = (part._replace(features=part.features + style) for part in (ours, test))
    choice = choose_trust(folds_of(ours), moments(theirs))
    assert choice.facts["moved_means"] > 0
    assert accuracy(choice.fitted.matrix, test) > accuracy(choice.alone.matrix, test) + 0.05


def patients(random, centres, count, images=20):
    labels = np.arange(count) % 2
    people = centres[labels] + random.normal(size=(count, centres.shape[1]))
    features = people.repeat(images, 0) + random.normal(0, 0.5, (count * images, centres.shape[1]))
    rows = (
        F.normalize(T(features).float(), dim=1),
        labels.repeat(images),
        np.arange(count).repeat(images),
    )
    return Samples(*map(torch.as_tensor, rows))


def test_like_sites_of_few_patients_do_as_well_as_pooling():
    random, results = np.random.default_rng(0), []
    for _ in range(20):
        centres = random.normal(0, 2, 32) + random.normal(0, 0.45, (2, 32))
        ours, theirs, test = (patients(random, centres, count) for count in (8, 24, 100))
        choice = choose_trust(folds_of(ours, 2), moments(theirs, 2))
        (pooled,) = fit_discriminants(moments(ours, 2) + moments(theirs, 2), [None])
        matrices = choice.fitted.matrix, pooled, choice.alone.matrix
        results.append([accuracy(matrix, test) for matrix in matrices])
    chosen, pooled, alone = np.mean(results, 0)
    assert chosen > pooled - 0.02 > alone


def test_folds_keep_groups_whole_and_spread_each_class():
    groups = torch.randperm(200, generator=torch.Generator().manual_seed(0)) // 10
    labels = (groups < 5).long()
    folds = assign_folds(labels, groups, 5)
    assert (group_counts(groups, folds, 20) == 1).all()
    assert all(
        group_counts(labels[folds == n], groups[folds == n], 2).tolist() == [3, 1] for n in range(5)
    )


def test_a_clear_lead_is_two_standard_errors_of_groups():
    def is_clear(wins, size):
        ours, rows = T([True] * wins * size), torch.arange(wins * size)
        return clearly_better(ours, ~ours, rows * 0, rows // size)

    assert [is_clear(4, 1), is_clear(5, 1), is_clear(4, 20), is_clear(5, 20)] == [False, True] * 2


def test_finding_a_rare_class_is_a_clear_lead_despite_as_many_false_alarms():
    labels, rows = T([1] * 8 + [0] * 400), torch.arange(408)
    assert clearly_better((rows < 8) | (rows >= 16), labels == 0, labels, rows)


def test_the_mixture_and_the_least_advantage_that_keeps_the_own_images():
    home, general = T([[0.0, RULED_OUT]]), T([[0.2, 0.8]]).log()
    assert mixed(home, general, T([0.0]))[0].tolist() == pytest.approx([0.6, 0.4])
    # The own class leads once the home share passes 3/8, at log odds of −0.51.
    found = [
        choose_advantage((home, general, T([odds])), T([0]), True) for odds in (1.0, -3.2, -1e4)
    ]
    assert found == [0, 3 + MARGIN, CLOSED]
