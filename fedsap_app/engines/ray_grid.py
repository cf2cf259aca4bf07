"""A Grid whose nodes are served by Ray's workers, each of which runs the ClientApp."""

import time
import traceback
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from math import inf
from pathlib import Path
from typing import Any
from uuid import uuid4

import ray
from flwr.app import Context, Error, Message, RecordDict
from flwr.common.constant import ErrorCode

from fedsap_app.client import snapshots
from fedsap_app.client.app import app
from fedsap_app.common.errors import InputError, RunError
from fedsap_app.common.hardware import Workers
from fedsap_app.engines.grids import FIRST_NODE_ID, RUN_ID, OwnGrid, set_id
from fedsap_app.protocol.events import print_event, sending_events_to


class _Worker:
    def __init__(self, clients: int) -> None:
        self.clients, self.writer = clients, ThreadPoolExecutor(1)

    def answer(self, message: Message) -> Message:
        node = message.metadata.dst_node_id
        role = {"partition-id": node - FIRST_NODE_ID, "num-partitions": self.clients}
        try:
            with sending_events_to(print_event):
                return app(message, Context(RUN_ID, node, dict(role), RecordDict(), {}))
        except Exception:
            return _failed(message, traceback.format_exc())

    def start_writing(self, paths: list[Path]) -> None:
        self.writing = self.writer.submit(snapshots.writer_of(paths))

    def has_written(self) -> bool:
        return self.writing.done() and self.writing.result() is None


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
    """Messages start in the order given, each on the next worker that is free, or on its node's."""

    def __init__(self, clients: int, workers: Workers) -> None:
        super().__init__()
        kind = ray.remote(num_cpus=workers.threads, num_gpus=workers.gpu_share)(_Worker)
        count, self.clients = min(workers.count, _places(workers)), clients
        self.new_worker = partial(kind.remote, clients)
        self.workers: list[Any] = [self.new_worker() for _ in range(count)]
        self.pinned: dict[int, int] = {}
        self.queues: dict[int | None, deque[Message]] = defaultdict(deque)  # By worker, or for any.
        self.busy: dict[Any, tuple[Any, Message]] = {}  # The worker and message of each call.

    def get_node_ids(self) -> Iterable[int]:
        return range(FIRST_NODE_ID, FIRST_NODE_ID + self.clients)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        by_id = {uuid4().hex: message for message in messages}
        for message_id, message in by_id.items():
            set_id(message, message_id)
            self.queues[self.pinned.get(message.metadata.dst_node_id)].append(message)
        return list(by_id)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterator[Message]:
        """Waits up to a second, in which the workers are kept supplied."""
        self._hand_out()
        ends = time.monotonic() + 1
        while self.busy and (left := ends - time.monotonic()) > 0:
            if not (done := ray.wait(list(self.busy), timeout=left)[0]):
                break
            worker, message = self.busy.pop(done[0])
            try:
                reply = ray.get(done[0])
            except ray.exceptions.RayError as error:
                reply = _failed(message, f"{error}\nits worker died, perhaps out of memory")
                if worker in self.workers:
                    self.workers[self.workers.index(worker)] = self.new_worker()
            self._hand_out()
            yield reply

    def _hand_out(self) -> None:
        """A worker has its next message waiting, except where another might be free sooner."""
        loads = Counter(worker for worker, _ in self.busy.values())
        for queue in self.queues.values():
            while queue and queue[0].metadata.created_at + queue[0].metadata.ttl < time.time():
                queue.popleft()  # Its round has passed its deadline.
        for depth, (number, worker) in product((1, 2), enumerate(self.workers)):
            is_plenty = depth == 1 or len(self.queues[None]) > len(self.workers)
            queue = self.queues[number] or (self.queues[None] if is_plenty else deque())
            if queue and loads[worker] < depth:
                message = queue.popleft()
                self.busy[worker.answer.remote(message)] = worker, message
                loads[worker] += 1

    def pin(self, sizes: Mapping[int, int]) -> None:
        loads = dict.fromkeys(range(len(self.workers)), 0)
        for node in sorted(sizes, key=lambda node: -sizes[node]):
            self.pinned[node] = min(loads, key=loads.__getitem__)
            loads[self.pinned[node]] += sizes[node]

    def write_snapshots(self, paths: list[Path]) -> Callable[[], None]:
        def wait() -> None:
            try:
                while not all(ray.get([worker.has_written.remote() for worker in self.workers])):
                    time.sleep(0.05)
            except ray.exceptions.RayError as error:
                cause = getattr(error, "cause", error)
                raise RunError(f"A worker could not write its snapshots: {cause}") from None

        for worker in self.workers:
            worker.start_writing.remote(paths)
        return wait
