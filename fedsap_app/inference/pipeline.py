"""A stored model as one module, from images in 0–1 to answers."""

from torch import Tensor, nn

from fedsap_app.geometry.novelty import distance
from fedsap_app.geometry.parts import Parts
from fedsap_app.models.network import Network
from fedsap_app.tasks.classifier import SiteClassifier


class Pipeline(nn.Module):
    """What is exported. If it has `centres`, it also gives each image's distance to them."""

    def __init__(
        self,
        frozen: nn.Module,
        parts: Parts | None,
        network: Network,
        classifier: SiteClassifier,
        centres: Tensor | None,
    ) -> None:
        super().__init__()
        self.frozen, self.parts, self.network = frozen, parts, network
        self.classifier, self.centres = classifier, centres

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.outputs(images).values())

    def embed(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Features and logits."""
        inputs = self.frozen(images)
        features, logits = self.network(self.parts.features(inputs) if self.parts else inputs)
        return features, logits

    def outputs(self, images: Tensor) -> dict[str, Tensor]:
        features, logits = self.embed(images)
        answers = self.classifier.answers(features, logits)
        found = {"probabilities": answers.pop("probabilities")}
        if self.centres is not None:
            found["distance"] = distance(features, self.centres, self.parts)
        return found | answers
