"""The inline engine's option of training several clients as one network."""

import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch
from flwr.app import Message, MessageType, RecordDict

from fedsap_app.client.app import app, begin, reply
from fedsap_app.client.round import ClientRound, seed_torch
from fedsap_app.client.sites import NodeConfig
from fedsap_app.common.errors import FedSAPError
from fedsap_app.engines.inline import InlineGrid
from fedsap_app.models.stack import STACKABLE
from fedsap_app.protocol.messages import pack, to_record
from fedsap_app.training.together import train_together


class TogetherGrid(InlineGrid):
    """Takes up to `size` training messages at a time. The method must be `stackable`."""

    def __init__(self, nodes: Sequence[NodeConfig], size: int) -> None:
        super().__init__(app, nodes)
        self.size = size

    def pull_messages(self, message_ids: Iterable[str]) -> Iterator[Message]:
        messages = [self.inbox.pop(i) for i in message_ids if i in self.inbox]
        # They come largest first, so clients of one size are neighbours.
        training = [m for m in messages if m.metadata.message_type == MessageType.TRAIN]
        for start in range(0, len(training), self.size):
            yield from self._serve(training[start : start + self.size])
        others = (m for m in messages if m.metadata.message_type != MessageType.TRAIN)
        yield from map(self.deliver, others)

    def _serve(self, messages: list[Message]) -> Iterator[Message]:
        contexts = [self.context(message) for message in messages]
        try:
            works = [begin(m, contexts[copy].node_config, copy) for copy, m in enumerate(messages)]
            metrics = _train(works)
        except (FedSAPError, OSError, torch.OutOfMemoryError):
            # Nothing was saved. One by one they may fit, or else the faulty one reports itself.
            yield from map(self.deliver, messages)
            return
        for message, context, work in zip(messages, contexts, works, strict=True):
            yield reply(message, context, partial(_finish, work, metrics[work]))


def _train(works: Sequence[ClientRound]) -> dict[ClientRound, dict[str, float]]:
    alike: dict[object, list[ClientRound]] = {}
    for work in works:
        data = work.learner.data
        shape = work.blueprint, len(data.train), bool(len(data.unlabelled))
        stackable = work.blueprint.name in STACKABLE and not work.blueprint.frozen
        alike.setdefault(shape if stackable else work, []).append(work)
    metrics = {}
    for group in alike.values():
        first, started = group[0], time.perf_counter()
        if len(group) == 1:
            metrics[first] = first.train()
            continue
        seed_torch(first.training_seed, first.device)
        seeds = [work.training_seed for work in group]
        each = train_together([work.learner for work in group], first.task.loss_weights, seeds)
        metrics |= dict(zip(group, each, strict=True))
        for work in group:
            work.seconds["seconds"] += (time.perf_counter() - started) / len(group)
    return metrics


def _finish(work: ClientRound, metrics: dict[str, float], *_: object) -> RecordDict:
    upload = work.finish(metrics)
    return pack(work.outcome, to_record(upload))
