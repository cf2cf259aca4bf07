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

import ray
from flwr.app import Context, Message, RecordDict

from fedsap_app.common.code import CLIENT_APP, load_app
from fedsap_app.common.errors import InputError, RunError
from fedsap_app.common.events import print_event, sending_events_to
from fedsap_app.common.machine import Workers
from fedsap_app.federation.client import restored
from fedsap_app.federation.client.handling import answer_all
from fedsap_app.federation.engines.grids import FIRST_NODE_ID, OwnGrid, with_new_ids
from fedsap_app.federation.flower.runtime import RUN_ID, failed_reply

Bundle = list[Message]
MOST_AT_ONCE, CALLS_PER_WORKER = 50, 50
app = load_app(CLIENT_APP)


class _Worker:
    def __init__(self, clients: int) -> None:
        self.clients = clients
        self.writer = ThreadPoolExecutor(1)

    def answer(self, bundle: Bundle, run_config: Mapping[str, str]) -> list[Message]:
        def deliver(message: Message) -> Message:
            node = message.metadata.dst_node_id
            role = {"partition-id": node - FIRST_NODE_ID, "num-partitions": self.clients}
            context = Context(RUN_ID, node, dict(role), RecordDict(), dict(run_config))
            try:
                reply: Message = app(message, context)
            except Exception:
                return failed_reply(message, traceback.format_exc())
            return reply

        with sending_events_to(print_event):
            return answer_all(bundle, deliver)

    def start_writing(self, paths: list[Path]) -> None:
        self.writing = self.writer.submit(restored.writer_of(paths))

    def has_written(self) -> bool:
        return self.writing.done() and self.writing.result() is None


def _places(workers: Workers) -> int:
    """How many workers the cluster's machines hold."""
    places = 0
    for resources in (node["Resources"] for node in ray.nodes() if node["Alive"]):
        by_gpus = resources.get("GPU", 0) * int(1 / workers.gpu_share) if workers.gpu_share else inf
        places += int(min(resources.get("CPU", 0) // workers.threads, by_gpus))
    if not places:
        gpu = " and a GPU" if workers.gpu_share else ""
        raise InputError(
            f"Ray has no machine with {workers.threads} cores{gpu}. Change threads or device."
        )
    return places


class RayGrid(OwnGrid):
    """Messages start in the order given, each on the next worker that is free, or on its node's."""

    def __init__(self, clients: int, workers: Workers) -> None:
        kind = ray.remote(num_cpus=workers.threads, num_gpus=workers.gpu_share)(_Worker)
        count = min(workers.count, _places(workers))
        self.clients = clients
        self.new_worker = partial(kind.remote, clients)
        self.workers: list[Any] = [self.new_worker() for _ in range(count)]
        self.sizes: Mapping[int, int] = {}  # Of the nodes, once they are to be pinned.
        self.pinned: dict[int, int] = {}
        self.loads: Counter[int] = Counter()  # The sizes of each worker's pinned nodes.
        self.queues: dict[int | None, deque[Bundle]] = defaultdict(deque)  # By worker, or for any.
        self.busy: dict[Any, tuple[Any, Bundle]] = {}  # The worker and messages of each call.

    def get_node_ids(self) -> Iterable[int]:
        return range(FIRST_NODE_ID, FIRST_NODE_ID + self.clients)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        by_id = with_new_ids(messages)
        # A call costs as much as a small client's enrolment, so thousands go some at a time.
        at_once = min(MOST_AT_ONCE, len(by_id) // (CALLS_PER_WORKER * len(self.workers)))
        for bundle in self.bundles(by_id.values(), max(1, at_once)):
            for worker, part in self._by_worker(bundle).items():
                self.queues[worker].append(part)
        return list(by_id)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterator[Message]:
        """Waits up to a second, in which the workers are kept supplied."""
        self._hand_out()
        ends = time.monotonic() + 1
        while self.busy and (left := ends - time.monotonic()) > 0:
            if not (done := ray.wait(list(self.busy), timeout=left)[0]):
                break
            worker, bundle = self.busy.pop(done[0])
            try:
                replies = ray.get(done[0])
            except ray.exceptions.RayError as error:
                reason = f"{error}\nits worker died, perhaps out of memory"
                replies = [failed_reply(message, reason) for message in bundle]
                if worker in self.workers:
                    self.workers[self.workers.index(worker)] = self.new_worker()
            self._hand_out()
            yield from replies

    def _hand_out(self) -> None:
        """Keep each worker's next message waiting, except where another might be free sooner."""
        loads = Counter(worker for worker, _ in self.busy.values())
        for queue in self.queues.values():
            while queue and (first := queue[0][0].metadata).created_at + first.ttl < time.time():
                queue.popleft()  # Its round has passed its deadline.
        for depth, (number, worker) in product((1, 2), enumerate(self.workers)):
            is_plenty = depth == 1 or len(self.queues[None]) > len(self.workers)
            queue = self.queues[number] or (self.queues[None] if is_plenty else deque())
            if queue and loads[worker] < depth:
                bundle = queue.popleft()
                self.busy[worker.answer.remote(bundle, self.run_config)] = worker, bundle
                loads[worker] += 1

    def pin(self, sizes: Mapping[int, int]) -> None:
        self.sizes = sizes

    def _by_worker(self, bundle: Bundle) -> dict[int | None, Bundle]:
        """Divide a bundle by worker. A new node is pinned to the worker that has least to do."""
        nodes = [message.metadata.dst_node_id for message in bundle]
        if self.sizes and (new := set(nodes) - self.pinned.keys()):
            idlest = min(range(len(self.workers)), key=self.loads.__getitem__)
            self.pinned |= dict.fromkeys(new, idlest)
            self.loads[idlest] += sum(self.sizes.get(node, 0) for node in new)
        parts: dict[int | None, Bundle] = defaultdict(list)
        for node, message in zip(nodes, bundle, strict=True):
            parts[self.pinned.get(node)].append(message)
        return parts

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
