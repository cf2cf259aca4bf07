"""Inference rules: how features and logits become class scores."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.geometry.bank import Bank

RULED_OUT = -1e30  # Finite, so that a softmax over nothing but excluded classes is not NaN.


@dataclass(frozen=True)
class Rules:
    """What a client needs, besides its network, to name a class.

    `head` is the network's own output, plus `log_prior` where a method has one. `prototype` is
    the nearest prototype among the client's own classes. `all_classes` is the nearest of all
    prototypes where there is a bank, and otherwise the head without the prior. Where there is a
    `pooled` classifier, that says whether an image is of an own class. The head says of which:
    by itself if the image is nearest to the site's own images, and else with the pooled scores.
    """

    own: Tensor  # [classes], bool
    bank: Bank | None = None
    log_prior: Tensor | None = None
    unit_features: bool = False  # Whether the bank holds means of normalised features.
    pooled: Tensor | None = None  # [classes, dim + 1]: weights, then the bias.
    styles: Tensor | None = None  # [2, classes, dim]: own class means, then the others'.
    # Means [any, dim] of the classes that this client can name besides its own. Not stored.
    centres: Tensor | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return ("head", "prototype", "all_classes") if self.bank else ("head", "all_classes")

    def scores(self, rule: str, features: Tensor, logits: Tensor) -> Tensor:
        """Scores [images, classes]; the largest in a row is the prediction."""
        if rule == "head":
            return logits if self.log_prior is None else logits + self.log_prior
        if self.pooled is not None:
            general = features @ self.pooled[:, :-1].T + self.pooled[:, -1]
            if self.styles is not None:
                ours, theirs = (_closeness(features, means).amax(1) for means in self.styles)
                logits = torch.where((ours >= theirs)[:, None], logits, logits + general)
            best, own = (torch.where(self.own, s, RULED_OUT) for s in (general, logits))
            level = best.amax(1, keepdim=True) - own.amax(1, keepdim=True)
            return torch.where(self.own, logits + level, general)
        if self.bank is None:
            return logits
        prototypes, candidates = self.bank.prototypes, self.bank.present
        if rule == "prototype":
            candidates = candidates & self.own
        if self.unit_features:
            features = F.normalize(features, dim=1)
        return torch.where(candidates, _closeness(features, prototypes), RULED_OUT)

    def tensors(self) -> dict[str, Tensor]:
        optional = {"log_prior": self.log_prior, "pooled": self.pooled, "styles": self.styles}
        present = {name: tensor for name, tensor in optional.items() if tensor is not None}
        unit = {"unit_features": torch.tensor(True)} if self.unit_features else {}
        return {"own": self.own, **present, **unit, **(self.bank.tensors() if self.bank else {})}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Rules":
        bank = Bank.read(tensors) if "present" in tensors else None
        unit, pooled = "unit_features" in tensors, tensors.get("pooled")
        return cls(
            tensors["own"], bank, tensors.get("log_prior"), unit, pooled, tensors.get("styles")
        )


def _closeness(features: Tensor, means: Tensor) -> Tensor:
    """−‖h − P‖², less the ‖h‖² that every class shares."""
    return 2 * features @ means.T - means.square().sum(1)
