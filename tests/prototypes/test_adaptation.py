"""A site's classifier: the pooled one, adapted where the site's held-out images favour that."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fedsap_app.prototypes.adaptation import CrossValidation, Samples, borrowing, pooled_moments
from fedsap_app.prototypes.discriminant import Moments, fit_discriminants
from fedsap_app.prototypes.metrics import (
    assign_folds,
    balanced_accuracy,
    clearly_better,
    group_counts,
)
from fedsap_app.training.tasks import Others, SingleLabel
from tests.support import digits

T = torch.tensor


def drawn(seed, *sizes):
    order = torch.randperm(1797, generator=torch.Generator().manual_seed(seed))
    x, y = F.normalize(T(digits()[0]).flatten(1).float(), dim=1), T(digits()[1])
    return [Samples(x[rows], y[rows], rows) for rows in order[: sum(sizes)].split(sizes)]


def moments(samples, classes=10):
    return Moments.of(samples.features, samples.labels, classes)


def fitted(ours, others, classes=10):
    nothing = ours.rows(slice(0))
    return SingleLabel().fit_site(ours, nothing, classes, others and Others(others), None)


def accuracy(fit, samples, rule="model"):
    named = fit.rules.scores(rule, samples.features, None).argmax(1)
    return balanced_accuracy(named, samples.labels)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("held", [[3], [3, 8]])
def test_a_site_names_the_classes_that_it_lacks_as_well_as_one_with_all_images(seed, held):
    everything, test = drawn(seed, 1000, 700)
    is_ours = torch.isin(everything.labels, T(held)) & (torch.arange(1000) % 4 > 0)
    fit = fitted(everything.rows(is_ours), moments(everything.rows(~is_ours)))
    assert accuracy(fit, test) > accuracy(fitted(everything, None), test) - 0.02 > 0.88


@pytest.mark.parametrize("seed", range(3))
def test_wrong_labels_elsewhere_do_not_drag_a_site_down(seed):
    ours, test, theirs = drawn(seed, 100, 500, 1000)
    fit = fitted(ours, moments(theirs._replace(labels=(theirs.labels + 1) % 10)))
    assert accuracy(fit, test, "all_classes") < 0.3
    assert accuracy(fit, test) > accuracy(fitted(ours, None), test) - 0.05


@pytest.mark.parametrize("seed", range(3))
def test_a_site_whose_classes_look_different_adapts(seed):
    def turned(samples):
        return samples._replace(features=samples.features.view(-1, 8, 8).mT.flatten(1))

    ours, test, theirs = drawn(seed, 100, 500, 1000)
    fit = fitted(turned(ours), moments(theirs))
    assert fit.facts["trust"] < 1
    assert accuracy(fit, turned(test)) > accuracy(fit, turned(test), "all_classes") + 0.1


@pytest.mark.parametrize("seed", range(3))
def test_a_site_with_one_class_in_its_own_style_does_not_see_that_class_everywhere(seed):
    ours, test, theirs = drawn(seed, 800, 500, 400)
    style = F.normalize(torch.randn(64, generator=torch.Generator().manual_seed(seed)), dim=0)
    ours, test = (part._replace(features=part.features + style) for part in (ours, test))
    ours = ours.rows(ours.labels == 3)
    (plain,) = fit_discriminants(moments(ours) + moments(theirs), [None])
    named = (F.pad(test.features, (0, 1), value=1.0) @ plain.T).argmax(1)
    found = accuracy(fitted(ours, moments(theirs)), test)
    assert found > balanced_accuracy(named, test.labels) + 0.02


def test_pooled_means_lie_halfway_between_the_styles():
    own = Moments.of(T([[10.0], [12]]), T([0, 0]), 2)
    pooled = pooled_moments(own, Moments.of(T([[0.0], [2], [5]]), T([0, 0, 1]), 2))
    assert pooled.means.flatten().tolist() == pytest.approx([6, 10])
    assert float(pooled.within()) == pytest.approx(2 + 2 + 5 * 25)


def test_borrowed_means_keep_the_others_differences_in_the_sites_place():
    own = Moments.of(T([[10.0], [12], [20]]), T([0, 0, 1]), 3)
    others = Moments.of(T([[0.0], [2], [7], [9], [30]]), T([0, 0, 1, 1, 2]), 3)
    moved = borrowing(own, others, most=1) + own * -1
    offset = (1 * 10 + 2 / 3 * 12) / (1 + 2 / 3)  # Each class weighs n·m / (n + m).
    assert moved.means.flatten().tolist() == pytest.approx([1 + offset, 8 + offset, 30 + offset])
    assert moved.counts.tolist() == [1, 1, 1]
    assert float(moved.within()) == pytest.approx(4 * 3 / 5)


def test_a_rare_class_is_found_as_often_as_a_common_one():
    random = torch.Generator().manual_seed(0)

    def images(labels):
        features = torch.randn(len(labels), 100, generator=random)
        features[:, 0] += 4 * labels
        return features

    labels, tested = (torch.arange(1008) < 8).long(), torch.arange(2000) % 2
    (matrix,) = fit_discriminants(Moments.of(images(labels), labels, 2), [None])
    right = (F.pad(images(tested), (0, 1), value=1.0) @ matrix.T).argmax(1) == tested
    assert abs(right[1::2].float().mean() - right[::2].float().mean()) < 0.1


def test_only_some_images_are_judged_where_there_are_many():
    train, validation = drawn(0, 900, 100)
    folds = CrossValidation(train, validation, 10, most=300)
    assert 240 < len(folds.rows) <= 300
    assert torch.equal(torch.cat([train.labels, validation.labels])[folds.rows], folds.labels)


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
        fit = fitted(ours, moments(theirs, 2), 2)
        pooled, alone = accuracy(fit, test, "all_classes"), accuracy(fitted(ours, None, 2), test)
        results.append([accuracy(fit, test), pooled, alone])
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
