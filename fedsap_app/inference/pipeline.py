"""A stored model as one module, from images in 0–1 to scores or to answers."""

from torch import Tensor, nn

from fedsap_app.geometry.novelty import distance
from fedsap_app.geometry.rules import Rules
from fedsap_app.models.network import Network
from fedsap_app.tasks.readout import Readout


class Pipeline(nn.Module):
    """Gives calibrated scores and, if it has `centres`, each image's distance to them."""

    centres: Tensor | None = None

    def __init__(
        self, frozen: nn.Module, network: Network, rules: Rules, rule: str, temperature: float
    ) -> None:
        super().__init__()
        self.frozen, self.network, self.rules = frozen, network, rules
        self.rule, self.temperature = rule, temperature

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features, logits = self.network(self.frozen(images))
        scores = self.scores(features, logits)
        return (scores,) if self.centres is None else (scores, distance(features, self.centres))

    def scores(self, features: Tensor, logits: Tensor) -> Tensor:
        return self.rules.scores(self.rule, features, logits) / self.temperature


class Answering(nn.Module):
    """What is exported. For a model that answers groups, the batch is one group."""

    def __init__(self, pipeline: Pipeline, readout: Readout) -> None:
        super().__init__()
        self.pipeline, self.readout = pipeline, readout

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.outputs(images).values())

    def outputs(self, images: Tensor) -> dict[str, Tensor]:
        readout, (scores, *distances) = self.readout, self.pipeline(images)
        found = {"probabilities": readout.learning_task.probabilities(scores)}
        found |= {"distance": distances[0]} if distances else {}
        if readout.pooling:
            found["probabilities"], found["deciding"] = readout.of_group(scores)
        if readout.thresholds or not readout.learning_task.is_exclusive:
            found["decision"] = readout.calls(found["probabilities"])
        return found
