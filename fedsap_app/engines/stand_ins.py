"""Letting a few simulated nodes stand in for any number of clients.

Flower's simulation searches every waiting message for every node, ten times a second. With a
thousand nodes that takes a core. A simulated client's state is in the run folder, so any node can
act as any client.
"""

from collections.abc import Iterable, Iterator
from itertools import cycle

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedsap_app.engines.grids import FIRST_NODE_ID, OwnGrid, set_sender
from fedsap_app.protocol.messages import STAND_IN


class StandIns(OwnGrid):
    """A grid of `clients` nodes on top of a simulation's few. Messages start in the order given."""

    def __init__(self, grid: Grid, clients: int) -> None:
        super().__init__(grid.run)
        self.grid, self.clients = grid, clients
        self.addressees: dict[str, int] = {}

    def get_node_ids(self) -> Iterable[int]:
        present = any(True for _ in self.grid.get_node_ids())
        return range(FIRST_NODE_ID, FIRST_NODE_ID + self.clients) if present else ()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        # Flower serves its nodes in the order in which it registered them.
        nodes = sorted(self.grid.get_nodes(), key=lambda node: node.registered_at)
        sent = [(message, message.metadata.dst_node_id) for message in messages]
        for (message, client), node in zip(sent, cycle(nodes), strict=False):
            role = {"partition-id": client - FIRST_NODE_ID, "num-partitions": self.clients}
            message.content = RecordDict({**message.content, STAND_IN: ConfigRecord(dict(role))})
            message.metadata.dst_node_id = node.node_id
        accepted = list(self.grid.push_messages([message for message, _ in sent]))
        self.addressees |= {message.metadata.message_id: client for message, client in sent}
        return accepted

    def pull_messages(self, message_ids: Iterable[str]) -> Iterator[Message]:
        for reply in self.grid.pull_messages(message_ids):
            set_sender(reply, self.addressees.pop(reply.metadata.reply_to_message_id))
            yield reply
