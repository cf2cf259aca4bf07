"""What the server and the clients say to each other, and how a reply is checked before use."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Annotated, TypeVar

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MessageType, RecordDict
from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, ValidationError

from fedsap_app.common.code import code_hash
from fedsap_app.common.errors import listing
from fedsap_app.common.names import printable
from fedsap_app.common.tensors import Tensors
from fedsap_app.config.registry import Traits
from fedsap_app.config.schema import Settings
from fedsap_app.federation.flower.runtime import BAD_INPUT, DIVERGED, FAILED, OWN_ERRORS
from fedsap_app.privacy.cohort import Cohort
from fedsap_app.results.measures import Scores
from fedsap_app.results.progress import Profile, SnapshotName
from fedsap_app.training.tasks import TASKS, LearningTask

PING = "ping"  # A query with no content, and none in its reply.
OPEN = "open"  # A query for the key of a seal.
# Arrays of counts of held-out results: a site's in its reply, and all sites' at the closing.
SCORE_COUNTS, CALL_COUNTS = "score-counts", "call-counts"
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
LARGEST_VALUE = 1e9  # Far above any healthy weight or feature; squares and sums stay finite.
OTHER_CODE = (
    "it runs other FedSAP code than the server. Under `flwr run`, a SuperLink left from another "
    "checkout or from before an edit does this: stop that flower-superlink process and run again."
)


class Request(BaseModel):
    """Asks a node to enrol."""

    settings: Settings
    traits: Traits
    experiment: str = Field(pattern=r"^\w[\w-]{0,99}$")  # It names a folder at the site.
    run_folder: str  # Where simulated clients keep their state. A real site ignores it.


class Task(Request):
    """Evaluate the result of the round before `round`, then train, as the flags say."""

    round: int = 0
    learner: str  # Import path of the method's client side.
    options: str  # The same of its options.
    classes: dict[str, str]
    snapshot: SnapshotName | None = None  # The one to build on.
    durable: SnapshotName | None = None  # The one that the server's checkpoint on disk needs.
    hold: bool = False  # Keep the new one in memory, until the server asks for its file.
    evaluate: bool = False
    train: bool = False
    closing: bool = False  # Evaluate in full, and write the model folder.
    count_scores: bool = False  # Send counts of held-out results.
    loss_weights: dict[str, float] = Field(default_factory=dict)
    cohort: Cohort | None = None
    removals: NonNegativeInt = 0  # The running total of secure sums starts anew with each.
    sites: list[str] = Field(default_factory=list)  # At the closing: those that it learned from,
    removed: list[str] = Field(default_factory=list)  # and those that have left the federation.

    @property
    def outputs(self) -> int:
        return TASKS[self.settings.data.task].outputs(len(self.classes))


class Opening(Request):
    """Asks a site to open its seal, now that every upload of that attempt has arrived."""

    seal: Digest


class SealKey(BaseModel):
    key: Digest


class Enrolment(BaseModel):
    profile: Profile | None
    spare: bool = False  # A simulation has more nodes than clients, and this one idles.
    clients: int | None = None  # How many the partition has, in simulation.
    nodes: int | None = None
    encoded: NonNegativeInt = 0
    notes: list[str] = Field(default_factory=list, max_length=20)


class Outcome(BaseModel):
    scores: Scores | None = None
    snapshot: SnapshotName | None = None
    seal: Digest | None = None
    metrics: dict[Annotated[str, Field(max_length=60)], FiniteFloat] = Field(
        default_factory=dict, max_length=50
    )


@dataclass(frozen=True)
class Problem:
    """Why a client cannot do as asked. It travels as a Flower error, whose code gives its kind."""

    text: str
    bad_input: bool = False
    diverged: bool = False

    @classmethod
    def told_in(cls, reply: Message) -> "Problem | None":
        if not (reply.has_error() and reply.error.code in OWN_ERRORS):
            return None
        code = reply.error.code
        text = reply.error.reason or ""
        return cls(text, bad_input=code == BAD_INPUT, diverged=code == DIVERGED)

    def reply_to(self, message: Message) -> Message:
        code = BAD_INPUT if self.bad_input else DIVERGED if self.diverged else FAILED
        return Message(Error(code, self.text), reply_to=message)


Body = TypeVar("Body", bound=BaseModel)


def pack(body: BaseModel, arrays: ArrayRecord | None = None) -> RecordDict:
    config = {"code": code_hash(), "kind": type(body).__name__, "body": body.model_dump_json()}
    content = RecordDict({"config": ConfigRecord(dict(config))})
    if arrays:
        content["arrays"] = arrays
    return content


def ping(node: int) -> Message:
    return Message(RecordDict(), node, f"{MessageType.QUERY}.{PING}")


def merged(training: list[Message], evaluation: list[Message]) -> list[Message]:
    """Make one message for each node.

    A node that is to do both evaluates first, and then trains.
    """
    by_node = {message.metadata.dst_node_id: message for message in evaluation}
    for message in training:
        if by_node.pop(message.metadata.dst_node_id, None):
            task = json.loads(header(message, "body")) | {"evaluate": True}
            message.content.config_records["config"]["body"] = json.dumps(task)
    return [*training, *by_node.values()]


def header(message: Message, field: str) -> str:
    if message.has_error():
        return ""
    return str(message.content.config_records.get("config", ConfigRecord()).get(field, ""))


def unpack(message: Message, kind: type[Body]) -> Body:
    return kind.model_validate_json(header(message, "body"))


def arrays_of(message: Message) -> ArrayRecord:
    if message.has_error():
        return ArrayRecord()
    return message.content.array_records.get("arrays", ArrayRecord())


def to_record(tensors: Tensors) -> ArrayRecord:
    return ArrayRecord(
        {name: Array(np.asarray(t.detach().cpu().contiguous())) for name, t in tensors.items()}
    )


def to_tensors(record: ArrayRecord) -> Tensors:
    """Flower reads arrays with `allow_pickle=False`."""
    return {name: torch.from_numpy(array.numpy()) for name, array in record.items()}


def payload_bytes(message: Message) -> int:
    """The serialised arrays; the settings and metrics beside them are not counted."""
    return sum(len(array.data) for array in arrays_of(message).values())


class Rejected(Exception):
    """A reply is left out. The text follows the site's name in the log."""

    def __init__(self, text: str, bad_input: bool = False, diverged: bool = False) -> None:
        super().__init__(printable(text[:1000]))
        self.bad_input = bad_input
        self.diverged = diverged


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
    """Reject an upload in which a class has more images than the client declared at enrolment."""
    declared = update.client.counts_of(classes)
    counts = update.tensors["counts"]
    is_beyond = (counts < 0) | (counts > max([update.client.train_images, *declared]))
    if is_beyond.any() or (task.of_classes(counts) > torch.tensor(declared)).any():
        raise Rejected("its class counts differ from those that it enrolled with")
