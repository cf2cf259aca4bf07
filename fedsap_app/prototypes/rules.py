"""Inference rules: how features become calibrated class scores, and when they fit no class."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.common.names import MODEL
from fedsap_app.common.tensors import Tensors, moved
from fedsap_app.prototypes.bank import Bank, class_sums
from fedsap_app.prototypes.metrics import balanced_weights, effective_groups
from fedsap_app.prototypes.parts import Parts

RULED_OUT = -1e30  # Finite, so that a softmax over nothing but excluded classes is not NaN.
OPTIONAL = ("log_prior", "pooled", "adapted", "blend")
KEPT = 0.95  # The share of known images that a threshold is meant to keep.
FLOOR = 1e-3  # On a label's probability, so that one wrong label cannot decide.
VALUES_AT_ONCE = 10**6


class HeldOut(NamedTuple):
    """Calibrated scores for images, each from a fit that had not seen its group."""

    scores: Tensor
    rows: Tensor  # Among the training images, followed by the validation images.
    pooled: Tensor | None = None  # The same from `Rules.pooled`, if the site has adapted that.


@dataclass(frozen=True)
class Rules:
    """What a client needs, besides its network, to name a class.

    `head` is the network's own output, plus `log_prior` where a method has one. `prototype` is
    the nearest prototype among the client's own classes. `all_classes` is the nearest of all
    prototypes where there is a bank, and otherwise the `pooled` classifier or the plain head.

    `model` is the pooled classifier, but among the own classes the `adapted` one decides. With
    several labels it is `blend`. Each of these matrices holds weights, and then a column of biases.
    """

    own: Tensor  # [classes], bool
    bank: Bank | None = None
    log_prior: Tensor | None = None
    unit_features: bool = False  # Whether the bank and the matrices take normalised features.
    pooled: Tensor | None = None  # [classes, dim + 1]
    adapted: Tensor | None = None  # [classes, dim + 1]
    blend: Tensor | None = None  # [classes, dim + classes + 1], of features and logits.
    # The rest is for the closing, and is not stored.
    others: Tensor | None = None  # The other sites' class means [classes, dim]; 0 where none.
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
        if self.unit_features:
            features = F.normalize(features, dim=1)
        if rule == MODEL and self.blend is not None:
            return linear_scores(self.blend, torch.cat([features, logits], 1))
        if self.bank and rule != MODEL:
            candidates = self.bank.present & (self.own | (rule != "prototype"))
            return torch.where(candidates, closeness(features, self.bank.prototypes), RULED_OUT)
        if self.pooled is None:
            return logits
        pooled = linear_scores(self.pooled, features)
        if rule != MODEL or self.adapted is None:
            return pooled
        return joined(pooled, linear_scores(self.adapted, features), self.own)

    def nameable(self, rule: str, bias: Tensor | None, is_shared: bool) -> Tensor:
        """The classes [classes] that `rule` can give as an answer.

        `bias` is the head's. A head that `is_shared` has learned from the other sites' classes.
        """
        if self.blend is not None and rule == MODEL:
            return is_possible(self.blend[:, -1])
        if self.pooled is not None and rule not in ("head", "prototype"):
            return self.own | is_possible(self.pooled[:, -1])
        if self.bank and rule != "head":
            return self.own | (self.bank.present & (rule != "prototype"))
        if not is_shared:
            return self.own
        offsets = [bias, self.log_prior if rule == "head" else None]
        total = sum((each for each in offsets if each is not None), torch.zeros(len(self.own)))
        return is_possible(total)

    def to(self, device: torch.device) -> Self:
        return replace(
            self.from_tensors(moved(self.tensors(), device)),
            others=None if self.others is None else self.others.to(device),
            default=self.default,
            is_calibrated=self.is_calibrated,
            held_out=self.held_out,
        )

    def tensors(self) -> Tensors:
        present = {name: each for name in OPTIONAL if (each := getattr(self, name)) is not None}
        present |= {"unit_features": torch.tensor(True)} if self.unit_features else {}
        return {"own": self.own, **present, **(self.bank.tensors() if self.bank else {})}

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> Self:
        bank = Bank.read(tensors) if "present" in tensors else None
        log_prior, *matrices = map(tensors.get, OPTIONAL)
        pooled, adapted, blend = matrices
        is_unit = "unit_features" in tensors
        return cls(tensors["own"], bank, log_prior, is_unit, pooled, adapted, blend)


def joined(pooled: Tensor, adapted: Tensor, own: Tensor) -> Tensor:
    """The `pooled` scores, with the `adapted` ones for the `own` classes. Their best is level."""
    level = (pooled + only(own)).amax(1, keepdim=True) - (adapted + only(own)).amax(1, keepdim=True)
    return torch.where(own, adapted + level, pooled)


def only(classes: Tensor) -> Tensor:
    """Offsets [classes] that leave the marked classes' scores alone, and rule the others out."""
    return torch.where(classes, 0.0, RULED_OUT)


def is_possible(scores: Tensor) -> Tensor:
    """Mark the scores that were not ruled out, also after a temperature has divided them."""
    return scores > RULED_OUT / 1e10


def linear_scores(matrix: Tensor, features: Tensor) -> Tensor:
    """Score features by `matrix` [classes, dim + 1], which holds weights and then the bias."""
    return features @ matrix[:, :-1].T + matrix[:, -1]


def closeness(features: Tensor, means: Tensor) -> Tensor:
    """−‖h − P‖², less the ‖h‖² that every class shares."""
    return 2 * features @ means.T - means.square().sum(1)


def distance(features: Tensor, centres: Tensor, parts: Parts | None = None) -> Tensor:
    """Return the distance from each of `features` [images, dim] to the nearest of `centres`."""
    (ours, furthest) = _compared(features, parts)
    (theirs, usual) = _compared(centres, parts)
    return ((1 - ours @ theirs.T) * furthest[:, None] / usual).amin(1)


def left_out_distance(features: Tensor, labels: Tensor, parts: Parts | None = None) -> Tensor:
    """Return each image's distance to the mean of the rest of its class, where there is a rest."""
    sums, counts = class_sums(features, labels, int(labels.max()) + 1)
    rest = sums[labels] - features
    (ours, furthest) = _compared(features, parts)
    (theirs, usual) = _compared(rest, parts)
    return ((1 - (ours * theirs).sum(1)) * furthest / usual)[counts[labels] > 1]


def threshold(held_out: Tensor) -> float | None:
    """The least of these distances that a new known image stays within with probability `KEPT`.

    That takes 19 images. With fewer it is the largest, and keeps n / (n + 1).
    """
    if not len(held_out):
        return None
    place = min(math.ceil(round((len(held_out) + 1) * KEPT, 6)), len(held_out))
    return torch.kthvalue(held_out, place).values.item()


def _compared(features: Tensor, parts: Parts | None) -> tuple[Tensor, Tensor]:
    """Return directions [images, any], and how far out the furthest patches lie [images]."""
    if parts is None:
        return F.normalize(features, dim=1), torch.ones_like(features[:, 0])
    tokens, furthest = parts.class_token_and_furthest(features)
    return F.normalize(tokens, dim=1), furthest


def fit_temperature(scores: Tensor, labels: Tensor, groups: Tensor) -> float | None:
    """The temperature at which top-class confidence best predicts being right.

    A correct prediction has Platt's target (n + 1) / (n + 2) instead of 1, so that ten groups
    right out of ten do not become certainty. Returns None without images.
    """
    if not len(labels):
        return None
    scores = scores.double().cpu()
    right = scores.argmax(1) == labels.cpu()
    evidence = len(groups[right].unique())
    targets = right.double() * (evidence + 1) / (evidence + 2)
    candidates = torch.logspace(-3, 4, 211).double()
    gaps = scores - scores.amax(1, keepdim=True)

    def losses(temperatures: Tensor) -> Tensor:
        totals = (gaps / temperatures[:, None, None]).clamp(min=-100).exp().sum(2)
        confidence = (1 / totals).nan_to_num().clamp(1e-12, 1 - 1e-12)
        wanted = targets.expand_as(confidence)
        return F.binary_cross_entropy(confidence, wanted, reduction="none").mean(1)

    parts = candidates.split(max(1, VALUES_AT_ONCE // scores.numel()))
    # Small tensors that outlive the large ones would keep the allocator from using those again.
    found = [loss for part in parts for loss in losses(part).tolist()]
    return float(candidates[found.index(min(found))])


def softened_temperature(scores: Tensor, labels: Tensor, groups: Tensor) -> float:
    """Return a discriminant's temperature of least log loss, with every class weighing the same.

    Platt's share of doubt, 1 / (n + 2), is spread over the classes that are not ruled out.
    """
    candidates = torch.logspace(-0.5, 2.5, 13)
    if not len(labels):
        return float(candidates.median())
    rows = slice(None, None, 1 + scores.numel() // VALUES_AT_ONCE)
    scores = scores[rows]
    labels = labels[rows]
    groups = groups[rows]
    weights = balanced_weights(labels)
    possible = is_possible(scores).double()
    doubt = 1 / (effective_groups(weights, groups) + 2)
    targets = (1 - doubt) * F.one_hot(labels, scores.shape[1])
    targets = targets + doubt * possible / possible.sum(1, keepdim=True)
    fits = [
        weights @ (targets * ((scores / t).softmax(1) + FLOOR).log()).sum(1) for t in candidates
    ]
    return float(candidates[torch.stack(fits).argmax()])
