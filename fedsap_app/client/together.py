"""Answering several simulated clients' messages at once, so that they can train as one network."""

import time
from collections.abc import Mapping, Sequence

from flwr.app import Context, Message, MessageType

from fedsap_app.client import memory_cache
from fedsap_app.client.app import answer
from fedsap_app.client.failures import describe
from fedsap_app.client.round import ClientRound
from fedsap_app.training.devices import seed_torch
from fedsap_app.training.together import can_train_together, train_together


def answer_together(
    messages: Sequence[Message], contexts: Sequence[Context]
) -> list[Message] | None:
    """None unless they are several training messages, whose method must be `stackable`.

    None too after a failure, which saves nothing and leaves nothing of the stack in memory. One by
    one the clients may fit, or else the faulty one reports itself.
    """
    if len(messages) < 2 or messages[0].metadata.message_type != MessageType.TRAIN:
        return None
    try:
        clients = [
            ClientRound(message, context.node_config, copy)
            for copy, (message, context) in enumerate(zip(messages, contexts, strict=True))
        ]
        for client in clients:
            client.prepare()
        metrics = _train(clients)
    except Exception as error:
        if describe(error) is None:
            raise
        memory_cache.networks.clear()
        return None

    def reply(message: Message, context: Context, client: ClientRound) -> Message:
        return answer(message, context, lambda _: client.reply(metrics[client]))

    return list(map(reply, messages, contexts, clients))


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
            metrics |= {client: client.train() for client in group}
            continue
        started, seeds = time.perf_counter(), [client.training_seed for client in group]
        seed_torch(first.training_seed, first.device)
        each = train_together(learners, first.task.loss_weights, seeds)
        metrics |= dict(zip(group, each, strict=True))
        for client in group:
            client.seconds["seconds"] += (time.perf_counter() - started) / len(group)
    return metrics
