"""The inline engine: a Grid that calls the ClientApp in this process.

This is the only module that touches Flower's private API: a process's task identity, and a
message's id.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from uuid import uuid4

import torch
from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedsap_app.federation.site import NodeConfig

RUN_ID = 1
FIRST_NODE_ID = 100


def simulated_nodes(count: int) -> list[NodeConfig]:
    return [{"partition-id": number, "num-partitions": count} for number in range(count)]


class InlineGrid(Grid):
    """A client's exception propagates with its traceback, which is what a debugger wants."""

    def __init__(self, app: ClientApp, nodes: Sequence[NodeConfig]) -> None:
        self.app = app
        self.nodes = dict(enumerate(nodes, FIRST_NODE_ID))
        self.inbox: dict[str, Message] = {}
        self._run = Run.create_empty(RUN_ID)

    @contextmanager
    def running(self) -> Iterator["InlineGrid"]:
        """Let messages be made here, then restore the caller's threads and random state."""
        identity = {key: getattr(TaskIdentity, key) for key in ("_task_id", "_run_id", "_node_id")}
        threads = torch.get_num_threads()
        TaskIdentity.task_id, TaskIdentity.run_id = 1, RUN_ID
        TaskIdentity.node_id = SUPERLINK_NODE_ID
        try:
            with torch.random.fork_rng(devices=[]):
                yield self
        finally:
            torch.set_num_threads(threads)
            for key, value in identity.items():
                setattr(TaskIdentity, key, value)

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        return list(self.nodes)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        by_id = {uuid4().hex: message for message in messages}
        for message_id, message in by_id.items():
            message.metadata.__dict__["_message_id"] = message_id
        self.inbox |= by_id
        return list(by_id)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return (self.deliver(self.inbox.pop(i)) for i in message_ids if i in self.inbox)

    def deliver(self, message: Message) -> Message:
        node = message.metadata.dst_node_id
        return self.app(message, Context(RUN_ID, node, dict(self.nodes[node]), RecordDict(), {}))

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return list(self.pull_messages(self.push_messages(messages)))
