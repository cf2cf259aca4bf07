"""What our own Grids have in common."""

import math
import time
from collections.abc import Iterable, Mapping

from flwr.app import Message, MessageType

from fedsap_app.flower.messages import GridWithoutRuntime
from fedsap_app.runs.mode import SIMULATION

FIRST_NODE_ID = 100


class OwnGrid(GridWithoutRuntime):
    together = 1
    run_config: Mapping[str, str] = {}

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
