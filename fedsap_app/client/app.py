"""The ClientApp: enrolment and tasks, with failures turned into replies."""

import json
from collections.abc import Callable
from contextlib import suppress

from flwr.app import Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp

from fedsap_app.client.enrolment import prepare
from fedsap_app.client.owner import NodeConfig
from fedsap_app.client.round import ClientRound
from fedsap_app.client.sites import kind_of
from fedsap_app.common.code import code_hash
from fedsap_app.flower.private_ray import confine_flowers_ray
from fedsap_app.protocol.messages import (
    OPEN,
    PING,
    Opening,
    Problem,
    Request,
    SealKey,
    header,
    pack,
    unpack,
)

confine_flowers_ray()
app = client_app = ClientApp()


@app.query()
def enrol(message: Message, context: Context) -> Message:
    return answer(message, context, lambda node: pack(prepare(node, unpack(message, Request))))


@app.query(PING)
def ping(message: Message, context: Context) -> Message:
    return Message(RecordDict(), reply_to=message)


@app.query(OPEN)
def open_seal(message: Message, context: Context) -> Message:
    def work(node: NodeConfig) -> RecordDict:
        opening = unpack(message, Opening)
        sender = kind_of(node).of(node, opening).sender(opening.experiment)
        return pack(SealKey(key=sender.open_seal(opening.seal).hex()))

    return answer(message, context, work)


@app.train()
@app.evaluate()
def perform(message: Message, context: Context) -> Message:
    def work(node: NodeConfig) -> RecordDict:
        client = ClientRound(message, node)
        client.prepare()
        return client.reply(client.train() if client.task.train else {})

    return answer(message, context, work)


def answer(message: Message, context: Context, work: Callable[[NodeConfig], RecordDict]) -> Message:
    node = context.node_config
    kind, enrolling = kind_of(node), message.metadata.message_type == MessageType.QUERY
    try:
        is_ours = header(message, "code") == code_hash()  # Else the server sees ours, and explains.
        content = work(node) if is_ours else pack(Problem(text="it runs other code"))
    except Exception as error:
        content = pack(kind.explain(error, node, enrolling, _is_noisy(message)))
    reply = Message(content, reply_to=message)
    try:
        kind.log(node, message, reply)
    except OSError as error:  # What cannot be logged is not sent.
        return Message(pack(kind.explain(error, node, enrolling, False)), reply_to=message)
    return reply


def _is_noisy(message: Message) -> bool:
    with suppress(ValueError, LookupError, TypeError):
        return json.loads(header(message, "body"))["settings"]["privacy"]["epsilon"] is not None
    return False
