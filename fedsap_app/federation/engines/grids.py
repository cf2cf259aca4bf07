"""The base of our own Grids, and the inline one, which calls the ClientApp in this process."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

import torch
from flwr.app import Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp

from fedsap_app.common.machine import STACKS_ANYWHERE
from fedsap_app.federation.client import restored
from fedsap_app.federation.client.handling import answer_all
from fedsap_app.federation.client.owner import NodeConfig
from fedsap_app.federation.flower.runtime import RUN_ID, GridWithoutRuntime, as_server, set_id
from fedsap_app.federation.server.quorum import SIMULATION_POLL_SECONDS

FIRST_NODE_ID = 100


class OwnGrid(GridWithoutRuntime):
    together, stacks = 1, STACKS_ANYWHERE
    run_config: Mapping[str, str] = {}

    def bundles(self, messages: Iterable[Message], others_at_once: int = 1) -> list[list[Message]]:
        """Group the messages that are answered at once.

        Since the largest clients come first, dealing them out gives stacks of equal work, whatever
        the engine and its number of workers.
        """
        training: list[Message] = []
        others: list[Message] = []
        for message in messages:
            is_training = message.metadata.message_type == MessageType.TRAIN
            (training if is_training else others).append(message)
        stacks = math.ceil(len(training) / self.together)
        rest = math.ceil(len(others) / others_at_once)
        return [training[n::stacks] for n in range(stacks)] + [others[n::rest] for n in range(rest)]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        waiting = set(self.push_messages(messages))
        replies: list[Message] = []
        ends = time.monotonic() + (math.inf if timeout is None else timeout)
        while waiting and time.monotonic() < ends:
            time.sleep(SIMULATION_POLL_SECONDS)
            replies += self.pull_messages(list(waiting))
            waiting -= {reply.metadata.reply_to_message_id for reply in replies}
        return replies


def with_new_ids(messages: Iterable[Message]) -> dict[str, Message]:
    by_id = {uuid4().hex: message for message in messages}
    for message_id, message in by_id.items():
        set_id(message, message_id)
    return by_id


def simulated_nodes(count: int) -> list[NodeConfig]:
    return [{"partition-id": number, "num-partitions": count} for number in range(count)]


class InlineGrid(OwnGrid):
    """A client's exception propagates with its traceback, which is what a debugger wants."""

    def __init__(self, app: ClientApp, nodes: Sequence[NodeConfig]) -> None:
        self.app = app
        self.nodes = dict(enumerate(nodes, FIRST_NODE_ID))
        self.inbox: dict[str, Message] = {}

    @contextmanager
    def running(self) -> Iterator["InlineGrid"]:
        """Let messages be made here, then restore the caller's threads and random state."""
        threads = torch.get_num_threads()
        try:
            with as_server(), torch.random.fork_rng(devices=[]):
                yield self
        finally:
            torch.set_num_threads(threads)
            restored.held.clear()

    def pin(self, sizes: Mapping[int, int]) -> None:
        pass

    def write_snapshots(self, paths: list[Path]) -> Callable[[], None]:
        return restored.writer_of(paths)

    def get_node_ids(self) -> Iterable[int]:
        return list(self.nodes)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        by_id = with_new_ids(messages)
        self.inbox |= by_id
        return list(by_id)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        for bundle in self.bundles([self.inbox.pop(i) for i in message_ids if i in self.inbox]):
            yield from answer_all(bundle, self.deliver)

    def deliver(self, message: Message) -> Message:
        return self.app(message, self.context(message))

    def context(self, message: Message) -> Context:
        node = message.metadata.dst_node_id
        return Context(RUN_ID, node, dict(self.nodes[node]), RecordDict(), dict(self.run_config))
