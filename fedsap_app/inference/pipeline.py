"""A stored model as one module, from images in 0–1 to answers."""

from torch import Tensor, nn

from fedsap_app.geometry.novelty import distance
from fedsap_app.geometry.parts import Parts
from fedsap_app.models.network import Network, parts_inside
from fedsap_app.models.tuning import TunedThroughParts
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
        self.frozen, self.parts_in_front, self.network = frozen, parts, network
        self.classifier, self.centres = classifier, centres

    @property
    def parts(self) -> Parts | None:
        return self.parts_in_front or parts_inside(self.network)

    def tokens(self, images: Tensor) -> Tensor:
        """What the part prototypes read."""
        inputs: Tensor = self.frozen(images)
        encoder = self.network.encoder
        return encoder.tokens(inputs) if isinstance(encoder, TunedThroughParts) else inputs

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.outputs(images).values())

    def embed(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Features and logits."""
        inputs = self.frozen(images)
        if self.parts_in_front:
            inputs = self.parts_in_front.features(inputs)
        features, logits = self.network(inputs)
        return features, logits

    def outputs(self, images: Tensor) -> dict[str, Tensor]:
        features, logits = self.embed(images)
        answers = self.classifier.answers(features, logits)
        found = {"probabilities": answers.pop("probabilities")}
        if self.centres is not None:
            found["distance"] = distance(features, self.centres, self.parts)
        return found | answers
