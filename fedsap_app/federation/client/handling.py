"""What the handlers of `client_app.py` call, for one message or for several at once."""

import json
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar

from flwr.app import ArrayRecord, Context, Message, MessageType, RecordDict

from fedsap_app.common.code import code_hash
from fedsap_app.common.errors import PublicError, RunError
from fedsap_app.federation.client import enrolment, restored
from fedsap_app.federation.client.owner import NodeConfig, log_reply
from fedsap_app.federation.client.round import ClientRound
from fedsap_app.federation.client.sites import kind_of
from fedsap_app.federation.client.stock import StockRound
from fedsap_app.federation.flower.environments import confine_flowers_ray
from fedsap_app.federation.messages import (
    OTHER_CODE,
    PING,
    Opening,
    Problem,
    Request,
    SealKey,
    Task,
    arrays_of,
    header,
    pack,
    unpack,
)
from fedsap_app.training.devices import seed_torch
from fedsap_app.training.together import can_train_together, train_together

Deliver = Callable[[Message], Message]  # To the ClientApp.
FRAMES_PER_MESSAGE = 50  # Those of the ClientApp and of many mods.
open_stack: ContextVar["MessageStack | None"] = ContextVar("open_stack", default=None)


def answer_all(messages: Sequence[Message], deliver: Deliver) -> list[Message]:
    """Answer the messages. Several that train, under a `stackable` method, make one stack.

    If that fails, nothing of it stays in memory, and they are delivered again. One by one the
    clients may fit, or else the faulty one reports itself.
    """
    if len(messages) > 1 and messages[0].metadata.message_type == MessageType.TRAIN:
        if replies := MessageStack(messages, deliver).answer():
            return replies
        restored.networks.clear()
    return [deliver(message) for message in messages]


class MessageStack:
    """Training messages that are answered together.

    Each message passes through the ClientApp and its mods up to `train`, which delivers the next
    one. The last to arrive trains them all, and then each call returns with its own reply.
    """

    def __init__(self, messages: Sequence[Message], deliver: Deliver) -> None:
        self.messages = messages
        self.deliver = deliver
        self.waiting = iter(enumerate(messages))
        self.clients: list[ClientRound] = []
        self.metrics: dict[ClientRound, Mapping[str, float]] | None = None
        self.replies: dict[int, Message] = {}

    def answer(self) -> list[Message] | None:
        token = open_stack.set(self)
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(limit + FRAMES_PER_MESSAGE * len(self.messages))
        try:
            self._deliver_the_rest()
        finally:
            sys.setrecursionlimit(limit)
            open_stack.reset(token)
        replies = [self.replies[place] for place in sorted(self.replies)]
        all_trained = len(self.metrics or {}) == len(replies)
        self.clients, self.metrics = [], None  # They refer back to the stack.
        return replies if all_trained or not any(reply.has_error() for reply in replies) else None

    def train(self, client: ClientRound) -> Mapping[str, float]:
        self.clients.append(client)
        self._deliver_the_rest()
        if self.metrics is None:
            self.metrics = {}
            self.metrics = _train(self.clients)
        if client not in self.metrics:
            raise RunError("the clients could not train together.")
        return self.metrics[client]

    def _deliver_the_rest(self) -> None:
        for place, message in self.waiting:
            self.replies[place] = self.deliver(message)


class StackedRound(ClientRound):
    def __init__(
        self, task: Task, arrays: ArrayRecord, node: NodeConfig, stack: MessageStack
    ) -> None:
        super().__init__(task, arrays, node, copy=len(stack.clients))
        self.stack = stack

    def train(self) -> Mapping[str, float]:
        return self.stack.train(self)


def _train(clients: Sequence[ClientRound]) -> dict[ClientRound, Mapping[str, float]]:
    alike: dict[object, list[ClientRound]] = {}
    for client in sorted(clients, key=lambda client: -len(client.learner.data.train)):
        data = client.learner.data
        form = client.blueprint, bool(len(data.unlabelled))
        alike.setdefault(form if len(data.train) else client, []).append(client)
    metrics: dict[ClientRound, Mapping[str, float]] = {}
    for group in alike.values():
        first = group[0]
        learners = [client.learner for client in group]
        if not can_train_together(learners):
            metrics |= {client: ClientRound.train(client) for client in group}
            continue
        started = time.perf_counter()
        seeds = [client.training_seed for client in group]
        seed_torch(first.training_seed, first.device)
        each = train_together(learners, first.task.loss_weights, seeds)
        metrics |= dict(zip(group, each, strict=True))
        for client in group:
            client.seconds["seconds"] += (time.perf_counter() - started) / len(group)
    return metrics


confine_flowers_ray()


def guard_mod(
    message: Message, context: Context, call_next: Callable[[Message, Context], Message]
) -> Message:
    """Turns a failure into a Flower error. A real site logs every reply before it is sent."""
    message_type = message.metadata.message_type
    node = context.node_config
    if message_type == f"{MessageType.QUERY}.{PING}":
        return call_next(message, context)
    kind = kind_of(node)
    enrolling = message_type == MessageType.QUERY
    try:
        if header(message, "code") in ("", code_hash()):  # Flower's own strategies name none.
            reply = call_next(message, context)
        else:
            reply = Problem(OTHER_CODE).reply_to(message)
    except Exception as error:
        reply = kind.explain(error, node, enrolling, _is_noisy(message)).reply_to(message)
    try:
        if node.keys() & {"records", "state", "data-path"}:
            log_reply(context, message, reply)
    except OSError as error:  # What cannot be logged is not sent.
        return kind.explain(error, node, enrolling, False).reply_to(message)
    return reply


def round_for(message: Message, context: Context) -> ClientRound:
    """The client that answers a message from one of our strategies, or from one of Flower's."""
    if not header(message, "code"):
        return StockRound.of(message, context)
    task = unpack(message, Task)
    if task.train != (message.metadata.message_type == MessageType.TRAIN):
        raise PublicError("its task does not fit the type of the message.")
    if stack := open_stack.get():
        return StackedRound(task, arrays_of(message), context.node_config, stack)
    return ClientRound(task, arrays_of(message), context.node_config)


def enrol(message: Message, context: Context) -> RecordDict:
    return pack(enrolment.prepare(context.node_config, unpack(message, Request)))


def open_seal(message: Message, context: Context) -> RecordDict:
    opening = unpack(message, Opening)
    node = context.node_config
    sender = kind_of(node).of(node, opening).sender(opening.experiment)
    return pack(SealKey(key=sender.open_seal(opening.seal).hex()))


def _is_noisy(message: Message) -> bool:
    with suppress(ValueError, LookupError, TypeError):
        return json.loads(header(message, "body"))["settings"]["privacy"]["epsilon"] is not None
    return False
