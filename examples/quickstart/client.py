import torch
import torch.nn.functional as F
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from task import DIM, NUM_CLASSES, Net, load_data

from fedsap_app import Bank, alignment_loss, class_prototypes, separation_loss

app = ClientApp()


def load(message, context):
    """The bank that has arrived, and this client's model and data. The model never leaves."""
    model, node = Net(), context.node_config
    if "model" in context.state:
        model.load_state_dict(context.state["model"].to_torch_state_dict())
    bank = Bank(**message.content["arrays"].to_torch_state_dict())
    return bank, model, *load_data(node["partition-id"], node["num-partitions"])


@app.train()
def train(message, context):
    bank, model, loader, _ = load(message, context)
    config = message.content["config"]
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"], momentum=0.5)
    for images, labels in loader:
        features = model.encoder(images)
        loss = F.cross_entropy(model.head(features), labels)
        loss += config["alignment"] * alignment_loss(features, labels, bank)
        loss += config["separation"] * separation_loss(features, labels, bank, scale=32)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    context.state["model"] = ArrayRecord(model.state_dict())

    images, labels = loader.dataset.tensors
    classes, means = class_prototypes(model.encoder(images), labels)
    prototypes = torch.zeros(NUM_CLASSES, DIM).index_copy(0, classes, means)
    counts = labels.bincount(minlength=NUM_CLASSES)
    arrays = ArrayRecord({"prototypes": prototypes, "counts": counts})
    metrics = MetricRecord({"num-examples": len(labels), "loss": loss.item()})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@app.evaluate()
@torch.no_grad()
def evaluate(message, context):
    bank, model, _, loader = load(message, context)
    right = 0
    for images, labels in loader:
        distances = torch.cdist(model.encoder(images), bank.prototypes)
        right += (distances.masked_fill(~bank.present, torch.inf).argmin(1) == labels).sum().item()
    size = len(loader.dataset)
    metrics = MetricRecord({"num-examples": size, "accuracy": right / size})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
