"""A site: it enrols, then trains and evaluates its own model on its own images."""

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedsap_app.federation.client.handling import enrol, guard_mod, open_seal, round_for

# `guard_mod` logs all that leaves a real site, and turns failures into Flower errors that name no
# image. Put further mods after it, such as flwr.clientapp.mod.arrays_size_mod, or on a handler.
app = ClientApp(mods=[guard_mod])


@app.train()
def train(message: Message, context: Context) -> Message:
    client = round_for(message, context)  # A real site checks the run against its policy here.
    client.prepare()  # Load the images and the model, take in the bank, score if asked.
    metrics = client.train()  # Cross-entropy, plus the method's losses at the server's weights.
    return Message(client.reply(metrics), reply_to=message)  # Under FedSAP: the class means.


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    """For a client that does not train next. The others are scored in `train`, before they do."""
    client = round_for(message, context)
    client.prepare()  # This also scores the model. After the last round it writes it to disk.
    return Message(client.reply({}), reply_to=message)


@app.query()
def join(message: Message, context: Context) -> Message:
    """Before the first round: read the images, and tell the server which classes they have."""
    return Message(enrol(message, context), reply_to=message)


@app.query("open")
def unseal(message: Message, context: Context) -> Message:
    """In a secure sum: let the server read the total, now that every upload has arrived."""
    return Message(open_seal(message, context), reply_to=message)


@app.query("ping")
def ping(message: Message, context: Context) -> Message:
    """An answer tells the server that this site has lost the message that came before."""
    return Message(RecordDict(), reply_to=message)
