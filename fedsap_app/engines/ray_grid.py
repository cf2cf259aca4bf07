"""A Grid whose nodes are served by Ray's workers, each of which runs the ClientApp."""

import threading
import traceback
from collections.abc import Iterable, Iterator
from math import inf
from queue import Empty, SimpleQueue
from typing import Any
from uuid import uuid4

import ray
from flwr.app import Context, Error, Message, RecordDict
from flwr.common.constant import ErrorCode

from fedsap_app.common.errors import InputError
from fedsap_app.common.hardware import Workers
from fedsap_app.engines.grids import FIRST_NODE_ID, RUN_ID, OwnGrid, set_id


class _Worker:
    def __init__(self, clients: int) -> None:
        from fedsap_app.client.app import app

        self.app, self.clients = app, clients

    def answer(self, message: Message) -> Message:
        node = message.metadata.dst_node_id
        role = {"partition-id": node - FIRST_NODE_ID, "num-partitions": self.clients}
        try:
            return self.app(message, Context(RUN_ID, node, dict(role), RecordDict(), {}))
        except Exception:
            return _failed(message, traceback.format_exc())


def _failed(message: Message, reason: str) -> Message:
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


def _places(workers: Workers) -> int:
    """How many workers the cluster's machines hold."""
    places = 0
    for resources in (node["Resources"] for node in ray.nodes() if node["Alive"]):
        by_gpus = resources.get("GPU", 0) * int(1 / workers.gpu_share) if workers.gpu_share else inf
        places += int(min(resources.get("CPU", 0) // workers.threads, by_gpus))
    if not places:
        gpu = " and a GPU" * bool(workers.gpu_share)
        raise InputError(
            f"Ray has no machine with {workers.threads} cores{gpu}. Change threads or device."
        )
    return places


class RayGrid(OwnGrid):
    """Messages start in the order given, each on the next worker that is free."""

    def __init__(self, clients: int, workers: Workers) -> None:
        super().__init__()
        self.clients = clients
        self.messages: SimpleQueue[Message] = SimpleQueue()
        self.replies: SimpleQueue[Message] = SimpleQueue()
        kind = ray.remote(num_cpus=workers.threads, num_gpus=workers.gpu_share)(_Worker)
        for _ in range(min(workers.count, _places(workers))):
            threading.Thread(target=self._feed, args=[kind.remote(clients)], daemon=True).start()

    def get_node_ids(self) -> Iterable[int]:
        return range(FIRST_NODE_ID, FIRST_NODE_ID + self.clients)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        by_id = {uuid4().hex: message for message in messages}
        for message_id, message in by_id.items():
            set_id(message, message_id)
            self.messages.put(message)
        return list(by_id)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterator[Message]:
        while True:
            try:
                yield self.replies.get_nowait()
            except Empty:
                return

    def _feed(self, worker: Any) -> None:
        while True:
            message = self.messages.get()
            try:
                self.replies.put(ray.get(worker.answer.remote(message)))
            except ray.exceptions.RayError as error:
                self.replies.put(
                    _failed(message, f"{error}\nits worker died, perhaps out of memory")
                )
