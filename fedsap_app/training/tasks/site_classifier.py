"""The classifier that a site ends with. Scoring, `predict` and the ONNX file all call it."""

from torch import Tensor, nn

from fedsap_app.prototypes.rules import RULED_OUT, Rules
from fedsap_app.training.tasks.readout import Readout


class SiteClassifier(nn.Module):
    """Turns a network's features and logits into calibrated scores, and those into answers.

    It never names an output that is not among the `allowed` [outputs], where those are given.
    """

    def __init__(
        self,
        rules: Rules,
        rule: str,
        temperature: float | None,
        readout: Readout,
        allowed: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.rules, self.rule, self.temperature = rules, rule, temperature or 1.0
        self.readout, self.allowed = readout, allowed

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        """Scores [images, outputs], whose softmax gives the probabilities."""
        scores = self.rules.scores(self.rule, features, logits) / self.temperature
        return scores if self.allowed is None else scores.masked_fill(~self.allowed, RULED_OUT)

    def answers(self, features: Tensor, logits: Tensor) -> dict[str, Tensor]:
        """By their names in the ONNX file. Where answers are for groups, the batch is one group."""
        readout, scores = self.readout, self(features, logits)
        found = {"probabilities": readout.learning_task.probabilities(scores)}
        if readout.pooling:
            found["probabilities"], found["deciding"] = readout.of_group(scores)
        if readout.thresholds or not readout.learning_task.is_exclusive:
            found["decision"] = readout.calls(found["probabilities"])
        return found
