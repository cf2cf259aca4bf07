"""What our own Grids have in common.

Here is what the engines need of Flower's private API: a process's task identity, a message's id,
and the pace of its polling.
"""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType

from flwr.app import Message, MessageType, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedsap_app.runs.venue import SIMULATION

RUN_ID = 1
FIRST_NODE_ID = 100
FIRST_BACKOFF_SECONDS = 0.1


class OwnGrid(Grid):
    def __init__(self, run: Run | None = None) -> None:
        self._run = run or Run.create_empty(RUN_ID)
        self.together = 1

    def bundles(self, messages: Iterable[Message], others_at_once: int = 1) -> list[list[Message]]:
        """Those that are answered at once. Since the largest clients come first, dealing them out
        gives stacks of equal work, whatever the engine and its number of workers."""
        training: list[Message] = []
        others: list[Message] = []
        for message in messages:
            is_training = message.metadata.message_type == MessageType.TRAIN
            (training if is_training else others).append(message)
        stacks, rest = (
            math.ceil(len(training) / self.together),
            math.ceil(len(others) / others_at_once),
        )
        return [training[n::stacks] for n in range(stacks)] + [others[n::rest] for n in range(rest)]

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

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        waiting = set(self.push_messages(messages))
        replies: list[Message] = []
        ends = time.monotonic() + (math.inf if timeout is None else timeout)
        while waiting and time.monotonic() < ends:
            time.sleep(SIMULATION.poll_seconds)
            replies += self.pull_messages(list(waiting))
            waiting -= {reply.metadata.reply_to_message_id for reply in replies}
        return replies


@contextmanager
def as_server() -> Iterator[None]:
    """Outside Flower's runtime, a message cannot be made without this."""
    identity = {key: getattr(TaskIdentity, key) for key in ("_task_id", "_run_id", "_node_id")}
    TaskIdentity.task_id, TaskIdentity.run_id = 1, RUN_ID
    TaskIdentity.node_id = SUPERLINK_NODE_ID
    try:
        yield
    finally:
        for key, value in identity.items():
            setattr(TaskIdentity, key, value)


def poll_sooner(module: ModuleType, function: str) -> None:
    """A message is announced before its parts have arrived. Flower then waits a whole second."""
    sooner = partial(getattr(module, function), initial_backoff=FIRST_BACKOFF_SECONDS)
    setattr(module, function, sooner)


def set_id(message: Message, message_id: str) -> None:
    message.metadata.__dict__["_message_id"] = message_id
