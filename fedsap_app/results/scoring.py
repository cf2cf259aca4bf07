"""Scoring a client's network under each rule, as papers do, and finding what it knows."""

import torch
from torch import Tensor

from fedsap_app.common.tensors import CPU, moved
from fedsap_app.models.embedding import embed
from fedsap_app.models.network import Network
from fedsap_app.prototypes.bank import class_prototypes
from fedsap_app.prototypes.metrics import accuracy, balanced_accuracy, confusion, silhouette
from fedsap_app.prototypes.parts import Parts
from fedsap_app.prototypes.rules import Rules, distance, left_out_distance, threshold
from fedsap_app.results.scores import ByRule, OwnImages, Scores
from fedsap_app.training.examples import ClientData, Examples

SILHOUETTE_IMAGES = 500
ENOUGH_FOR_A_THRESHOLD = 19


def evenly_spaced(count: int, most: int) -> slice:
    return slice(None, None, max(1, -(-count // most)))


def on_cpu(network: Network, examples: Examples) -> tuple[Tensor, Tensor, Tensor]:
    """Features, logits and labels. Scoring is many small steps, which a GPU does no faster."""
    features, logits = embed(network, examples.inputs)
    host = moved({"features": features, "logits": logits, "labels": examples.labels}, CPU)
    return host["features"], host["logits"], host["labels"]


def evaluate(
    network: Network,
    rules: Rules,
    data: ClientData,
    common: ClientData | None = None,
    detailed: bool = False,
) -> Scores:
    """Score the client's own images and, where given, those common to all clients."""
    rules = rules.to(CPU)

    task = data.train.task

    def predict(
        features: Tensor, logits: Tensor, labels: Tensor
    ) -> dict[str, tuple[Tensor, Tensor]]:
        return {r: task.best(rules.scores(r, features, logits), labels) for r in rules.names}

    def on_all_classes(examples: Examples) -> float | None:
        return balanced_accuracy(*predict(*on_cpu(network, examples))["all_classes"])

    test = predict(*on_cpu(network, data.test))
    features, logits, labels = on_cpu(network, data.validation)
    validation = predict(features, logits, labels)
    sample = evenly_spaced(len(features), SILHOUETTE_IMAGES)
    own = [rule for rule in rules.names if rule != "all_classes"]
    all_classes = on_all_classes(common.test) if common else None
    return Scores(
        accuracy=ByRule(**{r: accuracy(*test[r]) for r in own}, all_classes=all_classes),
        balanced_accuracy=ByRule(
            **{r: balanced_accuracy(*test[r]) for r in own}, all_classes=all_classes
        ),
        validation=ByRule(
            **{r: accuracy(*validation[r]) for r in own},
            all_classes=on_all_classes(common.validation) if common else None,
        ),
        test_images=len(data.test),
        silhouette=silhouette(features[sample], labels[sample]) if task.is_exclusive else None,
        rules={
            rule: OwnImages(
                accuracy=accuracy(predicted, truth),
                balanced_accuracy=balanced_accuracy(predicted, truth),
                confusion=confusion(predicted, truth, len(rules.own)) if task.is_exclusive else [],
            )
            for rule, (predicted, truth) in test.items()
            if detailed
        },
    )


def known_region(
    network: Network, rules: Rules, data: ClientData, parts: Parts | None
) -> tuple[Tensor, float | None]:
    """The centres of the classes that a client can name, and how far from them to give up."""
    parts = parts and Parts.read(moved(parts.tensors(), CPU))
    others = [] if rules.others is None else [rules.others[rules.others.any(1)].float().cpu()]
    if not len(data.train):
        features = embed(network, data.unlabelled)[0].cpu()
        return others[0], threshold(distance(features, others[0], parts))
    known = data.train.task.decisions(data.train.labels.cpu())
    features, labels = data.storable_features(network).cpu()[known.rows], known.outputs
    bank = [rules.bank.prototypes[rules.bank.present].cpu()] if rules.bank else []
    centres = torch.cat([class_prototypes(features, labels)[1], *bank, *others])
    held_out = distance(on_cpu(network, data.validation)[0], centres, parts)
    if len(held_out) < ENOUGH_FOR_A_THRESHOLD:
        held_out = torch.cat([held_out, left_out_distance(features, labels, parts)])
    return centres, threshold(held_out)
