"""Judging an encoder that was trained without labels, by the protocol of SSD's code."""

from copy import deepcopy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsap_app.common.tensors import Inputs, Tensors
from fedsap_app.config.keys import TrainSettings
from fedsap_app.models.network import Network, as_input
from fedsap_app.prototypes.metrics import accuracy
from fedsap_app.prototypes.views import effective_rank, uniformity_loss
from fedsap_app.results.fitted_model import evenly_spaced, on_cpu
from fedsap_app.results.measures import Representation
from fedsap_app.training.batches import (
    DISTORTION_DRAWS,
    Distortion,
    Draw,
    at_least_two,
    into_batches,
)
from fedsap_app.training.examples import ClientData, Examples
from fedsap_app.training.loop import execute
from fedsap_app.training.step import Objective, Step

PROBE_LR, PROBE_BATCH = 0.003, 512
NEIGHBOURS, VOTE_TEMPERATURE = 200, 0.1
ENCODER_LR, HEAD_LR, TUNING_BATCH, TUNING_CROP = 0.001, 0.3, 128, 0.64
UNIFORMITY_IMAGES, STATISTICS_IMAGES = 5000, 512


class ProbeOptions(NamedTuple):
    crop: float
    flip: bool
    probe_epochs: int
    fine_tune_epochs: int


def assess(
    network: Network,
    untrained: Network,
    data: ClientData,
    options: ProbeOptions,
    settings: TrainSettings,
    projector: nn.Module,
) -> Representation:
    """Measure an encoder. `untrained` is the network that training began with."""
    classes = network.head.out_features
    train, validation, test = (
        _embedded(network, e) for e in (data.train, data.validation, data.test)
    )
    probe = linear_probe(train, classes, options.probe_epochs)
    _fit_batch_norm(untrained, data.train.inputs)
    baseline = linear_probe(_embedded(untrained, data.train), classes, options.probe_epochs)
    tuned = [
        fine_tuned_accuracy(network, data, share, options, settings)
        if options.fine_tune_epochs
        else None
        for share in (0.01, 0.1)
    ]
    sample = test.inputs[evenly_spaced(len(test), UNIFORMITY_IMAGES)]
    projected = uniformity(projector.eval()(sample.to(data.test.labels.device)).detach())
    return Representation(
        linear_probe=_score(probe, test),
        linear_probe_validation=_score(probe, validation),
        linear_probe_untrained=_score(baseline, _embedded(untrained, data.test)),
        knn=accuracy(nearest_neighbours(train, test.inputs[:], classes), test.labels),
        fine_tuned_1=tuned[0],
        fine_tuned_10=tuned[1],
        uniformity=uniformity(sample),
        uniformity_projected=projected,
        effective_rank=effective_rank(F.normalize(sample, dim=1)),
    )


def uniformity(features: Tensor) -> float:
    return -float(uniformity_loss(F.normalize(features, dim=1)))


def linear_probe(features: Examples, classes: int, epochs: int) -> nn.Linear:
    probe = nn.Linear(len(features.inputs[0]), classes)
    optimiser = torch.optim.Adam(probe.parameters(), PROBE_LR, fused=True)
    for _ in range(epochs):
        for rows in torch.randperm(len(features)).split(PROBE_BATCH):
            optimiser.zero_grad()
            F.cross_entropy(probe(features.inputs[rows]), features.labels[rows]).backward()
            optimiser.step()
    return probe


def nearest_neighbours(known: Examples, features: Tensor, classes: int) -> Tensor:
    """Predictions from the 200 nearest by cosine, each voting with weight exp(cosine / 0.1)."""
    gallery = F.normalize(known.inputs[:], dim=1)
    predictions = []
    for part in F.normalize(features, dim=1).split(256):
        cosines, rows = (part @ gallery.T).topk(min(NEIGHBOURS, len(known)), dim=1)
        votes = part.new_zeros(len(part), classes)
        votes.scatter_add_(1, known.labels[rows], (cosines / VOTE_TEMPERATURE).exp())
        predictions.append(votes.argmax(1))
    return torch.cat(predictions)


def stratified_sample(labels: Tensor, share: float) -> Tensor:
    """The rows of `share` of each class, and of at least one image."""
    order = torch.randperm(len(labels))
    by_class = [order[labels[order] == label] for label in labels.unique()]
    return torch.cat([rows[: max(1, round(share * len(rows)))] for rows in by_class])


def fine_tuned_accuracy(
    network: Network, data: ClientData, share: float, options: ProbeOptions, settings: TrainSettings
) -> float | None:
    """Test accuracy after the last epoch of fine-tuning on `share` of the labels."""
    network = deepcopy(network).train()
    examples = data.train
    device = examples.labels.device
    for parameter in network.head.parameters():
        nn.init.zeros_(parameter)
    chosen = stratified_sample(examples.labels.cpu(), share)
    distort = Distortion(max(TUNING_CROP, options.crop), options.flip, 1)
    changes = {"lr": HEAD_LR, "momentum": 0.9, "weight_decay": 0.0, "batch_size": TUNING_BATCH}
    tuning = settings.model_copy(update=changes | {"optimizer": "sgd", "drop_last": False})

    def objective(draw: Draw) -> tuple[Tensors, Tensor]:
        rows, draws = at_least_two(draw)
        features = network.encoder(distort(as_input(examples.inputs[rows]), draws))
        # The same features, passing on the share of the gradient that gives the encoder its rate.
        damped = features.detach().lerp(features, ENCODER_LR / HEAD_LR)
        return {"loss": F.cross_entropy(network.head(damped), examples.labels[rows])}, features

    epochs = (
        into_batches(
            [chosen[torch.randperm(len(chosen))], torch.rand(len(chosen), DISTORTION_DRAWS)],
            tuning,
            device,
        )
        for _ in range(options.fine_tune_epochs)
    )
    execute(Step(Objective.over(objective, network), tuning, {"loss": 1.0}), epochs)
    _, logits, labels = on_cpu(network, data.test)
    return accuracy(logits.argmax(1), labels)


@torch.no_grad()
def _fit_batch_norm(network: Network, inputs: Inputs) -> None:
    """Set the batch-norm statistics from the inputs.

    With its initial statistics an untrained encoder would be a weaker baseline than it is.
    """
    sample = inputs[evenly_spaced(len(inputs), STATISTICS_IMAGES)]
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.momentum = 1.0
    network.train()(as_input(at_least_two([sample])[0]))


def _embedded(network: Network, examples: Examples) -> Examples:
    features, _, labels = on_cpu(network, examples)
    return Examples(features, labels)


@torch.no_grad()
def _score(probe: nn.Linear, features: Examples) -> float | None:
    return accuracy(probe(features.inputs).argmax(1), features.labels)
