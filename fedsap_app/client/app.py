"""The ClientApp: enrolment and tasks, with failures turned into replies."""

from collections.abc import Callable

from flwr.app import Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp

from fedsap_app.client.enrolment import prepare
from fedsap_app.client.round import ClientRound
from fedsap_app.client.sites import NodeConfig, kind_of, node_of
from fedsap_app.protocol.messages import Problem, Request, code_hash, header, pack, unpack

app = client_app = ClientApp()


@app.query()
def enrol(message: Message, context: Context) -> Message:
    return answer(message, context, lambda node: pack(prepare(node, unpack(message, Request))))


@app.train()
@app.evaluate()
def perform(message: Message, context: Context) -> Message:
    def work(node: NodeConfig) -> RecordDict:
        client = ClientRound(message, node)
        return client.reply(client.train() if client.task.train else {})

    return answer(message, context, work)


def answer(message: Message, context: Context, work: Callable[[NodeConfig], RecordDict]) -> Message:
    if header(message, "code") != code_hash():  # The server sees our hash and explains.
        return Message(pack(Problem(text="it runs other code")), reply_to=message)
    node = node_of(message, context)
    try:
        return Message(work(node), reply_to=message)
    except Exception as error:
        enrolling = message.metadata.message_type == MessageType.QUERY
        return Message(pack(kind_of(node).explain(error, node, enrolling)), reply_to=message)
