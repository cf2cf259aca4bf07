"""What the handlers of `client_app.py` call, and the mod that guards them."""

import json
from collections.abc import Callable
from contextlib import suppress

from flwr.app import Context, Message, MessageType, RecordDict

from fedsap_app.common.code import code_hash
from fedsap_app.common.errors import PublicError
from fedsap_app.federation.checks import OTHER_CODE
from fedsap_app.federation.client import enrolment, together
from fedsap_app.federation.client.owner import log_reply
from fedsap_app.federation.client.round import ClientRound
from fedsap_app.federation.client.sites import kind_of
from fedsap_app.federation.client.stock import StockRound
from fedsap_app.federation.flower.environments import confine_flowers_ray
from fedsap_app.federation.messages import (
    PING,
    Opening,
    Problem,
    Request,
    SealKey,
    Task,
    arrays_of,
    header,
    pack,
    unpack,
)

confine_flowers_ray()


def guard_mod(
    message: Message, context: Context, call_next: Callable[[Message, Context], Message]
) -> Message:
    """Turns a failure into a Flower error. A real site logs every reply before it is sent."""
    message_type, node = message.metadata.message_type, context.node_config
    if message_type == f"{MessageType.QUERY}.{PING}":
        return call_next(message, context)
    kind, enrolling = kind_of(node), message_type == MessageType.QUERY
    try:
        if header(message, "code") in ("", code_hash()):  # Flower's own strategies name none.
            reply = call_next(message, context)
        else:
            reply = Problem(OTHER_CODE).reply_to(message)
    except Exception as error:
        reply = kind.explain(error, node, enrolling, _is_noisy(message)).reply_to(message)
    try:
        if node.keys() & {"records", "state", "data-path"}:
            log_reply(context, message, reply)
    except OSError as error:  # What cannot be logged is not sent.
        return kind.explain(error, node, enrolling, False).reply_to(message)
    return reply


def round_for(message: Message, context: Context) -> ClientRound:
    """The client that answers a message from one of our strategies, or from one of Flower's."""
    if not header(message, "code"):
        return StockRound.of(message, context)
    task = unpack(message, Task)
    if task.train != (message.metadata.message_type == MessageType.TRAIN):
        raise PublicError("its task does not fit the type of the message.")
    if stack := together.open_stack.get():
        return together.StackedRound(task, arrays_of(message), context.node_config, stack)
    return ClientRound(task, arrays_of(message), context.node_config)


def enrol(message: Message, context: Context) -> RecordDict:
    return pack(enrolment.prepare(context.node_config, unpack(message, Request)))


def open_seal(message: Message, context: Context) -> RecordDict:
    opening, node = unpack(message, Opening), context.node_config
    sender = kind_of(node).of(node, opening).sender(opening.experiment)
    return pack(SealKey(key=sender.open_seal(opening.seal).hex()))


def _is_noisy(message: Message) -> bool:
    with suppress(ValueError, LookupError, TypeError):
        return json.loads(header(message, "body"))["settings"]["privacy"]["epsilon"] is not None
    return False
