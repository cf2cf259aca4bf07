"""Part prototypes: values worked by hand, and seeded properties."""

import math

import pytest
import torch
from torch import tensor as T

from fedsap_app.common.tensors import total
from fedsap_app.prototypes.parts import SUMMARIES, Parts, PartSums, TokenSums, feature_count
from fedsap_app.prototypes.rules import distance
from fedsap_app.training.tasks import task_of


def sides(targets, outputs):
    return task_of(targets).sides(targets, outputs)


def learned(sites, rounds=3):
    """Each site has its tokens, and labels of two classes."""
    means = (
        PartSums.of(x[:, SUMMARIES:].mean(1, True).expand(-1, 2, -1), sides(y, 2)) for x, y in sites
    )
    parts = Parts.start(total(TokenSums.of(x) for x, _ in sites), total(means))
    for _ in range(rounds):
        best = (PartSums.of(parts.best_patches(x), sides(y, 2)) for x, y in sites)
        parts = parts.refined(total(best))
    return parts


def scratched(seed, count):
    """Every second image has the same mark on 3 of its 100 patches, in any place."""
    random = torch.Generator().manual_seed(seed)
    tokens = torch.randn(count, SUMMARIES + 100, 16, generator=random)
    labels = torch.arange(count) % 2
    for image in tokens[1::2]:
        image[SUMMARIES + torch.randperm(100, generator=random)[:3], 0] += 5
    return tokens, labels


def test_an_output_is_wrong_only_where_its_question_has_another_answer():
    assert sides(T([2]), 3).tolist() == [[[0, 0, 1], [1, 1, 0]]]
    assert sides(T([[1, -1]]), 4).tolist() == [[[0, 1, 0, 0], [1, 0, 0, 0]]]


def test_features_by_hand():
    # The prototype is (4, 0) − ½ (0, −6) = (4, 3), which has length 5.
    counts, sums = T([[2.0], [1]]), T([[[8.0, 0]], [[0, -6]]])
    parts = Parts(torch.ones(6), torch.full((6,), 2.0), torch.zeros(2), torch.eye(2), counts, sums)
    tokens = T([[[1.0, 2], [1, 1], [1, 1], [5, 0], [0, 5], [4, 3], [0, 0]]])
    assert parts.matches(tokens).flatten().tolist() == pytest.approx([4, 3, 5, 0])
    assert parts.best_patches(tokens).flatten().tolist() == pytest.approx([3, 8 / 3])
    (features,) = parts.features(tokens)
    assert len(features) == feature_count(2, 1)
    assert float(features.norm()) == pytest.approx(1)
    wanted = [1, math.log(12.6) / 2, 0, 2, 0, 0, 0, 0, 0.1 * (4 - 2.5)]
    assert (features / features[0]).tolist() == pytest.approx(wanted)
    token, furthest = parts.class_token_and_furthest(features[None])
    assert [*token[0].tolist(), float(furthest)] == pytest.approx([1, 2, 12.6**0.5])


@pytest.mark.parametrize("seed", range(3))
def test_sites_that_each_have_one_class_learn_what_one_site_with_both_would(seed):
    tokens, labels = scratched(seed, 60)
    apart = learned([(tokens[labels == n], labels[labels == n]) for n in (0, 1)])
    new, truth = scratched(seed + 10, 100)
    together = learned([(tokens, labels)]).features(new)
    torch.testing.assert_close(apart.features(new), together, atol=1e-4, rtol=0)
    matches = together[:, -1] / together[:, 0]
    assert matches[truth == 1].min() > matches[truth == 0].max()


def test_a_class_whose_sites_did_not_answer_keeps_its_prototype():
    tokens, labels = scratched(0, 20)
    parts = learned([(tokens, labels)])
    later = parts.refined(PartSums.of(parts.best_patches(tokens[::2]), sides(labels[::2], 2)))
    assert torch.equal(later.sums[:, 1], parts.sums[:, 1])
    assert later.counts[:, 0].tolist() == [10, 0]


def test_a_mark_that_nobody_trained_on_lies_far_from_the_normal_images():
    tokens, labels = scratched(0, 200)
    tokens[:, 0] = 1 + tokens[:, 0] / 100  # The class token is blind to it.
    tokens[1::2, SUMMARIES:, 0] *= 3
    parts = learned([(tokens[::2], labels[::2])])
    features = parts.features(tokens)
    far = distance(features, features[::2].mean(0, keepdim=True), parts)
    assert far[1::2].median() > 1.5 * far[::2].median()
