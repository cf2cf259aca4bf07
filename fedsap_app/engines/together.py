"""The inline engine's option of training several clients as one network."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

from flwr.app import Message, MessageType

from fedsap_app.client import resident
from fedsap_app.client.app import answer, app
from fedsap_app.client.failures import describe
from fedsap_app.client.owner import NodeConfig
from fedsap_app.client.round import ClientRound
from fedsap_app.engines.inline import InlineGrid
from fedsap_app.models.stack import STACKABLE
from fedsap_app.training.devices import seed_torch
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
            group = training[start : start + self.size]
            # One by one they may fit, or else the faulty one reports itself.
            yield from self._together(group) or map(self.deliver, group)
        others = (m for m in messages if m.metadata.message_type != MessageType.TRAIN)
        yield from map(self.deliver, others)

    def _together(self, messages: list[Message]) -> list[Message] | None:
        """None after a failure, which saves nothing and leaves nothing of the stack in memory."""
        try:
            clients = [
                ClientRound(message, self.context(message).node_config, copy)
                for copy, message in enumerate(messages)
            ]
            metrics = _train(clients)
        except Exception as error:
            if describe(error) is None:
                raise
            resident.networks.clear()
            return None

        def reply(message: Message, client: ClientRound) -> Message:
            return answer(message, self.context(message), lambda _: client.reply(metrics[client]))

        return list(map(reply, messages, clients))


def _train(clients: Sequence[ClientRound]) -> dict[ClientRound, Mapping[str, float]]:
    alike: dict[object, list[ClientRound]] = {}
    for client in clients:
        blueprint, data = client.blueprint, client.learner.data
        shape = blueprint, len(data.train), bool(len(data.unlabelled))
        stackable = blueprint.name in STACKABLE and not blueprint.frozen
        alike.setdefault(shape if stackable else client, []).append(client)
    metrics: dict[ClientRound, Mapping[str, float]] = {}
    for group in alike.values():
        first, started = group[0], time.perf_counter()
        if len(group) == 1:
            metrics[first] = first.train()
            continue
        seed_torch(first.training_seed, first.device)
        seeds = [client.training_seed for client in group]
        each = train_together([client.learner for client in group], first.task.loss_weights, seeds)
        metrics |= dict(zip(group, each, strict=True))
        for client in group:
            client.seconds["seconds"] += (time.perf_counter() - started) / len(group)
    return metrics
