import math

import numpy as np
import pytest
import torch
from sklearn.linear_model import LinearRegression
from sklearn.metrics import roc_auc_score

from fedsap_app.config.keys import TargetSettings
from fedsap_app.privacy.low_rank import low_rank
from fedsap_app.prototypes.bank import Bank
from fedsap_app.prototypes.labels import LabelMoments, membership
from fedsap_app.results.held_out import operating_point, score_counts
from fedsap_app.results.predictions import Predictions, measure
from fedsap_app.training.site_classifier import MEAN, GroupPooling, Readout
from fedsap_app.training.tasks import TASKS

SINGLE, MULTI = TASKS.values()


def marked(seed, images=200, dim=6):
    random = torch.Generator().manual_seed(seed)
    marks = (torch.rand(images, 3, generator=random) < 0.3).long()
    return torch.randn(images, dim, generator=random) + marks.float() @ torch.eye(3, dim), marks


def test_the_loss_leaves_unknown_marks_out():
    logits = torch.tensor([[0.0, math.log(3), 0.0, 50.0]])
    assert MULTI.loss(logits, torch.tensor([[1, -1]])).item() == pytest.approx(math.log(4 / 3))
    assert MULTI.loss(logits, torch.tensor([[-1, -1]])).item() == 0


def test_alignment_pulls_along_a_labels_own_axis_only():
    bank = Bank(torch.tensor([[0.0, 0.0], [2.0, 0.0]]), torch.tensor([True, True]))
    features, marks = (
        torch.tensor([[1.0, 9.0], [3.0, -9.0], [7.0, 7.0]]),
        torch.tensor([[1], [0], [-1]]),
    )
    assert MULTI.alignment(features, marks, bank, False).item() == pytest.approx((1 + 9) / (3 * 2))


def test_separation_is_between_a_labels_two_prototypes():
    bank = Bank(torch.eye(4)[:, :2], torch.tensor([True, True, True, False]))
    loss = MULTI.separation(torch.tensor([[0.0, 5.0]]), torch.tensor([[1, 1]]), bank, 2.0)
    assert loss.item() == pytest.approx(math.log(1 + math.exp(-2)))


def test_summed_moments_give_the_direction_of_least_squares():
    features, marks = marked(0)
    parts = [
        LabelMoments.of(features[rows], marks[rows], 6) for rows in (slice(70), slice(70, None))
    ]
    ours = (parts[0] + parts[1]).classifier(1e-9)[:, :-1]
    theirs = torch.from_numpy(LinearRegression().fit(features, marks).coef_).float()
    assert torch.cosine_similarity(ours, theirs).min() > 0.9999


def test_a_low_rank_matrix_keeps_the_sums_and_the_variance_but_not_the_span():
    features, marks = marked(1, images=30, dim=50)
    exact = LabelMoments.of(features, marks, 6)
    sent = low_rank(exact, 30, LabelMoments.explained(features, marks))
    assert torch.equal(sent.sums, exact.sums)
    assert sent.full_scatter().trace().item() == pytest.approx(exact.full_scatter().trace().item())
    assert [torch.linalg.matrix_rank(each.full_scatter()) for each in (exact, sent)] == [30, 50]


@pytest.mark.parametrize("seed", range(20))
def test_no_combination_of_shared_sums_singles_out_an_image(seed):
    random = np.random.default_rng(seed)
    marks = torch.from_numpy(random.choice([-1, 0, 1], (60, 4), p=[0.02, 0.88, 0.1]))
    shared = marks[MULTI.shared_rows(marks, torch.arange(60), 3)]
    design = np.column_stack([membership(shared), np.ones(len(shared))])
    assert np.diag(design @ np.linalg.pinv(design)).max() < 0.4
    assert len(shared) > 30


def test_the_one_image_without_a_mark_is_withheld_and_so_is_one_patient():
    marks = torch.tensor([[0]] * 5 + [[1]] * 5 + [[-1]])
    assert MULTI.shared_rows(marks, torch.arange(11), 3).tolist() == [True] * 10 + [False]
    groups = torch.tensor([0, 1, 2, 3, 4, 9, 9, 9, 9, 9, 10])
    assert MULTI.shared_rows(marks, groups, 3).tolist() == [True] * 5 + [False] * 6


def test_measures_of_several_labels():
    shares = torch.tensor([[0.9, 0.2], [0.4, 0.6], [0.3, 0.7], [0.6, 0.9]])
    marks = torch.tensor([[1, 0], [1, -1], [0, 1], [0, 0]])
    found = measure(Predictions(shares, marks, torch.arange(4)), ["a", "b"])
    assert (found.accuracy, found.baseline) == (4 / 7, 4 / 7)
    assert (found.sensitivity, found.specificity) == (0.75, 0.5)
    assert found.per_class["a"].auroc == roc_auc_score(marks[:, 0], shares[:, 0])
    assert (found.per_class["b"].auroc, found.per_class["b"].negatives) == (0.5, 2)


def test_a_threshold_decides_for_its_class_both_ways():
    shares = torch.tensor([[0.7, 0.2, 0.1], [0.3, 0.65, 0.05], [0.9, 0.05, 0.05]])
    assert SINGLE.calls(shares, {1: 0.15}).int().argmax(1).tolist() == [1, 1, 0]
    assert SINGLE.calls(shares, {1: 0.9}).int().argmax(1).tolist() == [0, 0, 0]


def counts_of(absent, present):
    odds = torch.tensor([*absent, *present])
    marks = torch.tensor([0] * len(absent) + [1] * len(present))
    return score_counts(odds, marks, torch.arange(len(odds)))


@pytest.mark.parametrize("measure", ["sensitivity", "specificity"])
def test_thresholds_reach_their_target_on_average(measure):
    from scipy.stats import norm

    random, reached = np.random.default_rng(0), []
    for _ in range(300):
        counts = counts_of(random.normal(-1, 1, 60), random.normal(1, 1, 60))
        least = operating_point(counts, None, 0, TargetSettings(**{measure: 0.9})).threshold
        odds = math.log(least / (1 - least))
        reached.append(norm.sf(odds, 1) if measure == "sensitivity" else norm.cdf(odds, -1))
    assert np.mean(reached) == pytest.approx(0.9, abs=0.012)


def test_a_site_keeps_its_own_threshold_with_enough_cases_or_contrary_ones():
    target, usual = TargetSettings(sensitivity=0.9), np.linspace(0, 4, 100)
    pooled = counts_of(-usual, usual)

    def source(present):
        return operating_point(counts_of([-2.0], present), pooled, 0, target).source

    assert [source(np.linspace(0, 4, n)) for n in (29, 30)] == ["pooled", "own"]
    assert source([-3.0, -2.5, -2.0, -1.0]) == "own"
    assert operating_point(counts_of([1.0], []), None, 0, target).threshold is None


def test_a_patients_images_count_as_one_case():
    counts = score_counts(torch.zeros(20), torch.ones(20), torch.arange(20) // 10)
    assert counts.sum(1).tolist() == [0, 2]


@pytest.mark.parametrize(("showing", "lead", "background"), [(10, 0.6, MEAN), (1, 4.0, 0)])
def test_pooling_finds_whether_every_image_shows_the_label(showing, lead, background):
    random, places = torch.Generator().manual_seed(0), torch.arange(2000) // 10
    answers = torch.arange(200) % 2
    shows = (torch.arange(2000) % 10 < showing) & (answers[places] == 1)
    odds = torch.randn(2000, generator=random) + lead * shows
    scores = torch.stack([torch.zeros(2000), odds], 1)
    pooling = GroupPooling.fit(scores[:, None], answers[:, None], places)
    shares, deciding, _ = Readout(pooling=pooling).answers(scores, places)
    assert pooling.backgrounds == [background]
    assert shares[:, 1].mean().item() == pytest.approx(0.5, abs=0.02)
    assert (shares.argmax(1) == answers).float().mean() > 0.78
    assert shows[deciding[answers == 1]].float().mean() > 0.9
