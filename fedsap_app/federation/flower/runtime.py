"""Making messages outside Flower's runtime, and telling its errors apart."""

from collections.abc import Iterator
from contextlib import contextmanager

from flwr.app import Error, Message, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedsap_app.federation.flower.environments import patch

RUN_ID = 1
# A message is announced before its parts have arrived, and Flower would then wait a whole second.
FIRST_BACKOFF_SECONDS = 0.1
FAILED, BAD_INPUT, DIVERGED = OWN_ERRORS = 100, 101, 102  # Well clear of Flower's own codes.
_APP_FAILED = (
    *OWN_ERRORS,
    ErrorCode.CLIENT_APP_RAISED_EXCEPTION,
    ErrorCode.LOAD_CLIENT_APP_EXCEPTION,
    ErrorCode.MOD_FAILED_PRECONDITION,
)


class GridWithoutRuntime(Grid):
    """What Flower asks of a Grid besides carrying messages."""

    _run = Run.create_empty(RUN_ID)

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


@contextmanager
def as_server() -> Iterator[None]:
    """Outside Flower's runtime, a message cannot be made without this."""
    identity = {key: getattr(TaskIdentity, key) for key in ("_task_id", "_run_id", "_node_id")}
    TaskIdentity.task_id = 1
    TaskIdentity.run_id = RUN_ID
    TaskIdentity.node_id = SUPERLINK_NODE_ID
    try:
        yield
    finally:
        for key, value in identity.items():
            setattr(TaskIdentity, key, value)


def set_id(message: Message, message_id: str) -> None:
    patch(message.metadata, "_message_id", lambda _: message_id)


def failed_reply(message: Message, reason: str) -> Message:
    """What Flower would send if the ClientApp raised."""
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


def why_lost(reply: Message) -> str | None:
    """How the node or the link failed. None for a reply that a ClientApp made, even by raising."""
    if not reply.has_error() or reply.error.code in _APP_FAILED:
        return None
    if reply.error.code == ErrorCode.NODE_UNAVAILABLE:
        return "it went offline"
    return (reply.error.reason or "").removeprefix("Error: ")
