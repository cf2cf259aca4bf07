"""Checking a reply before anything in it is used."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import chain

import torch
from flwr.app import Message
from pydantic import ValidationError

from fedsap_app.common.code import code_hash
from fedsap_app.common.errors import listing
from fedsap_app.common.names import printable
from fedsap_app.common.tensors import Tensors
from fedsap_app.federation.messages import (
    Body,
    Outcome,
    Problem,
    arrays_of,
    header,
    to_tensors,
    unpack,
)
from fedsap_app.results.progress import Profile
from fedsap_app.results.scores import Scores
from fedsap_app.training.tasks.kinds import TASKS
from fedsap_app.training.tasks.task import LearningTask

LARGEST_VALUE = 1e9  # Far above any healthy weight or feature; squares and sums stay finite.
OTHER_CODE = (
    "it runs other FedSAP code than the server. Under `flwr run`, a SuperLink left from another "
    "checkout or from before an edit does this: stop that flower-superlink process and run again."
)


class Rejected(Exception):
    """A reply is left out. The text follows the site's name in the log."""

    def __init__(self, text: str, bad_input: bool = False, diverged: bool = False) -> None:
        super().__init__(printable(text[:1000]))
        self.bad_input, self.diverged = bad_input, diverged


@dataclass(frozen=True)
class Update:
    """One client's checked upload."""

    client: Profile
    tensors: Tensors
    pooled_from: tuple[str, ...] = ()  # Under `privacy.*`, one update stands for these clients.

    @property
    def senders(self) -> tuple[str, ...]:
        return self.pooled_from or (self.client.name,)


def read_body(reply: Message, kind: type[Body]) -> Body:
    if problem := Problem.told_in(reply):
        raise Rejected(problem.text, problem.bad_input, problem.diverged)
    if reply.has_error():
        lines = (reply.error.reason or "no reason given").strip().splitlines()
        raise Rejected(f"its ClientApp failed: {lines[-1]}")
    if header(reply, "code") != code_hash():
        raise Rejected(OTHER_CODE)
    try:
        return unpack(reply, kind)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise Rejected(f"its reply is malformed ({place}: {first['msg']})") from None


def read_upload(reply: Message, template: Mapping[str, torch.Tensor]) -> Tensors:
    """The reply's arrays, if they have the template's names, shapes and dtypes and sane values."""
    record = arrays_of(reply)
    if odd := sorted(set(record) ^ set(template)):
        raise Rejected(f"its arrays do not have the expected names ({listing(odd, most=3)})")
    try:
        tensors = to_tensors(record)
    except (ValueError, TypeError, EOFError, MemoryError):
        raise Rejected("its arrays cannot be read") from None
    for name, expected in template.items():
        tensor = tensors[name]
        if tensor.shape != expected.shape:
            raise Rejected(f"it sent {name} of shape {[*tensor.shape]}, not {[*expected.shape]}")
        if tensor.dtype != expected.dtype:
            raise Rejected(f"it sent {name} of dtype {tensor.dtype}, not {expected.dtype}")
    check_values(tensors)
    return tensors


def check_values(tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and not (tensor.abs() <= LARGEST_VALUE).all():
            raise Rejected(f"it sent NaN, infinite or enormous values in {name}", diverged=True)
        if name.endswith("running_var") and (tensor < 0).any():
            raise Rejected(f"its {name} holds a negative variance")


def check_outcome(
    outcome: Outcome, trained: bool, evaluated: bool, classes: Collection[str]
) -> None:
    if (outcome.snapshot is not None) != trained or (outcome.scores is not None) != evaluated:
        raise Rejected("its reply does not answer what was asked")
    if outcome.scores is not None:
        _check_confusions(outcome.scores, classes)
        _check_scores_agree(outcome.scores, classes)


def _check_confusions(scores: Scores, classes: Collection[str]) -> None:
    for cells in (scores.confusion, *(result.confusion for result in scores.rules.values())):
        in_range = all(max(true, guess) < len(classes) and n for true, guess, n in cells)
        if not in_range or sum(count for _, _, count in cells) > scores.test_images:
            raise Rejected("its confusion matrix is implausible")


def _check_scores_agree(scores: Scores, classes: Collection[str]) -> None:
    model = scores.model
    numbers = [*scores.untested, *chain(*scores.exchanged)]
    numbers += [*scores.operating_points, *scores.histograms]
    tested = set(model.per_class if model else ())
    is_paired = model and scores.alone and scores.alone.model
    if (
        any(number >= len(classes) for number in numbers)
        or not {list(classes)[number] for number in scores.histograms} <= tested
        or not all(map(any, chain(*scores.histograms.values())))
        or not tested <= set(classes)
        or (model and not {*model.found, *(model.named or ())} <= set(classes))
        or (model and model.test_images != scores.test_images)
        or (scores.gain and not is_paired)
    ):
        raise Rejected("its scores do not fit together")


def check_counts(
    update: Update, classes: Mapping[str, str], task: LearningTask = TASKS["single-label"]
) -> None:
    """No class may have more images than the client declared at enrolment."""
    declared, counts = update.client.counts_of(classes), update.tensors["counts"]
    is_beyond = (counts < 0) | (counts > max([update.client.train_images, *declared]))
    if is_beyond.any() or (task.of_classes(counts) > torch.tensor(declared)).any():
        raise Rejected("its class counts differ from those that it enrolled with")
