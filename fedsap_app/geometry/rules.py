"""Inference rules: how features and logits become class scores."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.common.names import MODEL
from fedsap_app.common.tensors import moved, prefixed, under
from fedsap_app.geometry.bank import Bank
from fedsap_app.geometry.reach import CLOSED, Reach, mixed

RULED_OUT = -1e30  # Finite, so that a softmax over nothing but excluded classes is not NaN.


class HeldOut(NamedTuple):
    """Calibrated scores for images, each from a fit that had not seen its group."""

    scores: Tensor
    rows: Tensor  # Among the training images, followed by the validation images.


@dataclass(frozen=True)
class Rules:
    """What a client needs, besides its network, to name a class.

    `head` is the network's own output, plus `log_prior` where a method has one. `prototype` is
    the nearest prototype among the client's own classes. `all_classes` is the nearest of all
    prototypes where there is a bank, and otherwise the head without the prior. Where there is a
    `pooled` classifier, that says whether an image is of an own class. The head says of which:
    by itself if the image is nearest to the site's own images, and else with the pooled scores.
    `model` mixes the head, among the own classes, with the federation's classifier by `reach`.
    With several labels it is `blend`.
    """

    own: Tensor  # [classes], bool
    bank: Bank | None = None
    log_prior: Tensor | None = None
    unit_features: bool = False  # Whether the bank holds means of normalised features.
    pooled: Tensor | None = None  # [classes, dim + 1]: weights, then the bias.
    styles: Tensor | None = None  # [2, classes, dim]: own class means, then the others'.
    reach: Reach | None = None
    blend: Tensor | None = (
        None  # [classes, dim + classes + 1]: of features and logits, then a bias.
    )
    # The rest is for the closing, and is not stored.
    centres: Tensor | None = None  # Means [any, dim] of the others' classes that it can name.
    default: str | None = None  # The rule for `predict`, if the method has settled that.
    is_calibrated: bool = False  # Whether cross-validation has set that rule's temperature.
    held_out: HeldOut | None = None  # By that rule, if there was a cross-validation.

    @property
    def names(self) -> tuple[str, ...]:
        return ("head", "prototype", "all_classes") if self.bank else ("head", "all_classes")

    def scores(self, rule: str, features: Tensor, logits: Tensor) -> Tensor:
        """Scores [images, classes]; the largest in a row is the prediction."""
        if rule == "head":
            return logits if self.log_prior is None else logits + self.log_prior
        if rule == MODEL and self.blend is not None:
            features = F.normalize(features, dim=1) if self.unit_features else features
            return linear_scores(self.blend, torch.cat([features, logits], 1))
        if rule == MODEL and self.reach:
            home, general, odds = self.parts(features, logits)
            return mixed(home, general, odds + self.reach.advantage).clamp(min=1e-37).log()
        if self.pooled is not None:
            general = linear_scores(self.pooled, features)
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

    def parts(self, features: Tensor, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What `model` mixes: the two classifiers' scores, and the log odds for the first."""
        assert self.reach is not None
        if len(self.reach.home):
            home = linear_scores(self.reach.home, features)
        else:
            home = torch.where(self.own, self.scores("head", features, logits), RULED_OUT)
        if self.pooled is None:
            general = self.scores("all_classes", features, logits)
        else:
            general = linear_scores(self.pooled, features)
        home, general = home / self.reach.temperatures[0], general / self.reach.temperatures[1]
        if len(self.reach.gate):
            sides = [linear_scores(matrix, features) for matrix in self.reach.gate]
        else:
            sides = [torch.where(side, general, RULED_OUT) for side in (self.own, ~self.own)]
        return home, general, odds_of_first(*sides)

    def nameable(self, rule: str, bias: Tensor | None, is_shared: bool) -> Tensor:
        """The classes [classes] that `rule` can give as an answer.

        `bias` is the head's. A head that `is_shared` has learned from the other sites' classes.
        """
        if self.blend is not None and rule == MODEL:
            return self.blend[:, -1] > RULED_OUT / 1e6
        if self.reach and rule == MODEL and self.reach.advantage >= CLOSED:
            return self.own
        if self.pooled is not None and rule != "head":
            return self.own | (self.pooled[:, -1] > RULED_OUT / 1e6)
        if self.bank and rule != "head":
            return self.own | (self.bank.present & (rule != "prototype"))
        if not is_shared:
            return self.own
        offsets = [bias, self.log_prior if rule == "head" else None]
        total = sum((each for each in offsets if each is not None), torch.zeros(len(self.own)))
        return total > RULED_OUT / 1e6

    def to(self, device: torch.device) -> "Rules":
        stored = Rules.from_tensors(moved(self.tensors(), device))
        return replace(
            stored,
            centres=self.centres,
            default=self.default,
            is_calibrated=self.is_calibrated,
            held_out=self.held_out,
        )

    def tensors(self) -> dict[str, Tensor]:
        optional = {"log_prior": self.log_prior, "pooled": self.pooled, "styles": self.styles}
        optional["blend"] = self.blend
        present = {name: tensor for name, tensor in optional.items() if tensor is not None}
        present |= {"unit_features": torch.tensor(True)} if self.unit_features else {}
        present |= prefixed("reach/", self.reach.tensors()) if self.reach else {}
        return {"own": self.own, **present, **(self.bank.tensors() if self.bank else {})}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Rules":
        return cls(
            own=tensors["own"],
            bank=Bank.read(tensors) if "present" in tensors else None,
            log_prior=tensors.get("log_prior"),
            unit_features="unit_features" in tensors,
            pooled=tensors.get("pooled"),
            styles=tensors.get("styles"),
            blend=tensors.get("blend"),
            reach=Reach.read(reach) if (reach := under("reach/", tensors)) else None,
        )


def linear_scores(matrix: Tensor, features: Tensor) -> Tensor:
    """`matrix` [classes, dim + 1] holds weights, then the bias."""
    return features @ matrix[:, :-1].T + matrix[:, -1]


def odds_of_first(first: Tensor, second: Tensor) -> Tensor:
    """The log odds [images] that one of the `first` scores [images, any] is the true one."""
    return first.logsumexp(1) - second.logsumexp(1)


def _closeness(features: Tensor, means: Tensor) -> Tensor:
    """−‖h − P‖², less the ‖h‖² that every class shares."""
    return 2 * features @ means.T - means.square().sum(1)
