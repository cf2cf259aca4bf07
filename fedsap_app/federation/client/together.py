"""Answering several simulated clients' messages at once, so that they can train as one network."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar

from flwr.app import ArrayRecord, Message, MessageType

from fedsap_app.common.errors import RunError
from fedsap_app.federation.client import restored
from fedsap_app.federation.client.owner import NodeConfig
from fedsap_app.federation.client.round import ClientRound
from fedsap_app.federation.messages import Task
from fedsap_app.training.devices import seed_torch
from fedsap_app.training.together import can_train_together, train_together

Deliver = Callable[[Message], Message]  # To the ClientApp.
FRAMES_PER_MESSAGE = 50  # Those of the ClientApp and of many mods.
open_stack: ContextVar["MessageStack | None"] = ContextVar("open_stack", default=None)


def answer_all(messages: Sequence[Message], deliver: Deliver) -> list[Message]:
    """Several training messages, whose method must be `stackable`, are answered as a stack.

    If that fails, nothing of it stays in memory, and they are delivered again. One by one the
    clients may fit, or else the faulty one reports itself.
    """
    if len(messages) > 1 and messages[0].metadata.message_type == MessageType.TRAIN:
        if replies := MessageStack(messages, deliver).answer():
            return replies
        restored.networks.clear()
    return [deliver(message) for message in messages]


class MessageStack:
    """Each message passes through the ClientApp and its mods up to `train`, which delivers the next
    one. The last to arrive trains them all, and then each call returns with its own reply."""

    def __init__(self, messages: Sequence[Message], deliver: Deliver) -> None:
        self.messages, self.deliver = messages, deliver
        self.waiting = iter(enumerate(messages))
        self.clients: list[ClientRound] = []
        self.metrics: dict[ClientRound, Mapping[str, float]] | None = None
        self.replies: dict[int, Message] = {}

    def answer(self) -> list[Message] | None:
        token, limit = open_stack.set(self), sys.getrecursionlimit()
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
        first, learners = group[0], [client.learner for client in group]
        if not can_train_together(learners):
            metrics |= {client: ClientRound.train(client) for client in group}
            continue
        started, seeds = time.perf_counter(), [client.training_seed for client in group]
        seed_torch(first.training_seed, first.device)
        each = train_together(learners, first.task.loss_weights, seeds)
        metrics |= dict(zip(group, each, strict=True))
        for client in group:
            client.seconds["seconds"] += (time.perf_counter() - started) / len(group)
    return metrics
