"""Rules and thresholds: values worked by hand."""

import pytest
import torch

from fedsap_app.prototypes.rules import Rules, distance, left_out_distance, threshold

T = torch.tensor


def test_the_pooled_classifier_names_lacking_classes_and_the_adapted_one_the_own():
    pooled = T([[1.0, 0], [0, 0], [-1, 0]])  # Class 0 for a positive feature, else class 2.
    rules = Rules(T([True, True, False]), pooled=pooled, adapted=T([[0.0, 5], [0, 6], [0, 9]]))
    assert rules.scores("model", T([[2.0], [-2]]), None).tolist() == [[1, 2, -2], [-1, 0, 2]]
    assert rules.scores("all_classes", T([[2.0]]), None).tolist() == [[2, 0, -2]]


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
