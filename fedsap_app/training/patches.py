"""A site's passes over its images' patches, a batch at a time: its sums, and then its features."""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.common.tensors import total
from fedsap_app.config.schema import PART_ROUNDS
from fedsap_app.data.table import TRAIN, UNLABELLED
from fedsap_app.models.tuning import TunedThroughParts
from fedsap_app.prototypes.adaptation import FOLDS
from fedsap_app.prototypes.parts import SUMMARIES, Parts, PartSums, TokenSums, part_count
from fedsap_app.training.examples import ClientData, TunedPatches


def through(encoder: TunedThroughParts, data: ClientData) -> ClientData:
    """The same data, with the patches that this encoder makes of its training images."""
    return replace(data, patches=TunedPatches(encoder, data.train.inputs))


class FirstSums(NamedTuple):
    """What the parts start from."""

    tokens: TokenSums
    of_means: TokenSums  # These stay at the site, which needs them for `low_rank_patches`.
    patches: PartSums


def first_sums(data: ClientData, shared: Tensor, outputs: int) -> FirstSums:
    """Take the sums over the `shared` [images] training images."""
    assert data.patches is not None
    sides = _sides(data, outputs)[shared]

    def sums(places: slice, tokens: Tensor) -> FirstSums:
        means = tokens[:, SUMMARIES:].mean(1, keepdim=True).expand(-1, sides.shape[2], -1)
        patches = PartSums.of(means, sides[places])
        return FirstSums(TokenSums.of(tokens), TokenSums.of_means(tokens), patches)

    batches = data.patches.batches(data.patches.rows(TRAIN)[shared.cpu()])
    so_far = sums(*next(batches))
    for batch in batches:
        more = sums(*batch)
        so_far = FirstSums(
            total([so_far.tokens, more.tokens]),
            total([so_far.of_means, more.of_means]),
            total([so_far.patches, more.patches]),
        )
    return so_far


def sums_by_fold(data: ClientData, shared: Tensor, outputs: int, parts: Parts) -> PartSums:
    """Sum the best patches of the `shared` training images. The first axis is the folds'."""
    assert data.patches is not None
    if not part_count(outputs):
        shared = torch.zeros_like(shared)
    in_fold = F.one_hot(_folds(data), FOLDS)[:, :, None, None]
    sides = (in_fold * _sides(data, outputs)[:, None])[shared]
    rows = data.patches.rows(TRAIN)[shared.cpu()]
    return total(
        PartSums.of(parts.best_patches(tokens), sides[places])
        for places, tokens in data.patches.batches(rows)
    )


def over_folds(sums: PartSums) -> PartSums:
    return PartSums(sums.counts.sum(0), sums.sums.sum(0))


def with_features(data: ClientData, parts: Parts, own: PartSums | None = None) -> ClientData:
    """The same data, with the features that `parts` give as its inputs.

    A training image matches a prototype that it helped to make better than a new image would. So
    it is matched to prototypes without its fold, whose sums are among the site's `own`.
    """
    patches = data.patches
    assert patches is not None

    def features(split: int) -> Tensor:
        folds = _folds(data) if own and split == TRAIN else None
        found = []
        for places, tokens in patches.batches(patches.rows(split)):
            theirs = parts
            if own and folds is not None:
                theirs = parts.without(PartSums(own.counts[folds[places]], own.sums[folds[places]]))
            found.append(theirs.features(tokens))
        return torch.cat(found)

    train, validation, test = (
        replace(examples, inputs=features(split))
        for split, examples in enumerate((data.train, data.validation, data.test))
    )
    unlabelled = data.unlabelled if len(train) else features(UNLABELLED)
    return replace(data, train=train, validation=validation, test=test, unlabelled=unlabelled)


def learn_alone(data: ClientData, shared: Tensor, outputs: int) -> tuple[Parts, PartSums]:
    """A federation's rounds, on one site's images. Also returns its last sums by fold."""
    first = first_sums(data, shared, outputs)
    parts = Parts.start(first.tokens, first.patches)
    for _ in range(1, PART_ROUNDS):
        own = sums_by_fold(data, shared, outputs, parts)
        parts = parts.refined(over_folds(own))
    return parts, own


def _sides(data: ClientData, outputs: int) -> Tensor:
    labels = data.train.labels
    if not part_count(outputs):
        return labels.new_zeros(len(labels), 2, 0).double()
    return data.train.task.sides(labels, outputs)


def _folds(data: ClientData) -> Tensor:
    train = data.train
    return train.task.folds(train.labels.cpu(), train.groups).to(train.labels.device)
