"""The rules of models that version 0.2 and 0.3 stored, which mix two classifiers.

One is of the site's own classes, and the other of all. Such models predict as they always did.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedsap_app.common.names import MODEL
from fedsap_app.common.tensors import Tensors, under
from fedsap_app.prototypes.rules import Rules, closeness, joined, linear_scores, only

CLOSED = 1e6  # An advantage under which every image counts as of the site's own kind.


@dataclass(frozen=True, kw_only=True)
class MixedRules(Rules):
    styles: Tensor | None  # [2, classes, dim]: the site's class means, then the others'.
    reach: Tensors  # Empty, or how the rule `model` mixes.

    def scores(self, rule: str, features: Tensor, logits: Tensor) -> Tensor:
        if rule == MODEL and self.reach:
            return self._mixed(features, logits)
        if rule == "head" or self.pooled is None:
            return super().scores(rule, features, logits)
        pooled = linear_scores(self.pooled, features)
        if self.styles is not None:
            ours, theirs = (closeness(features, means).amax(1) for means in self.styles)
            logits = torch.where((ours >= theirs)[:, None], logits, logits + pooled)
        return joined(pooled, logits, self.own)

    def nameable(self, rule: str, bias: Tensor | None, is_shared: bool) -> Tensor:
        if rule == MODEL and self.reach and self.reach["advantage"] >= CLOSED:
            return self.own
        return super().nameable(rule, bias, is_shared)

    def _mixed(self, features: Tensor, logits: Tensor) -> Tensor:
        reach = self.reach
        if len(reach["home"]):
            home = linear_scores(reach["home"], features)
        else:
            home = self.scores("head", features, logits) + only(self.own)
        if self.pooled is None:
            general = self.scores("all_classes", features, logits)
        else:
            general = linear_scores(self.pooled, features)
        home = home / reach["temperatures"][0]
        general = general / reach["temperatures"][1]
        if len(reach["gate"]):
            ours, theirs = (linear_scores(matrix, features) for matrix in reach["gate"])
        else:
            ours = general + only(self.own)
            theirs = general + only(~self.own)
        odds = (ours.logsumexp(1) - theirs.logsumexp(1) + reach["advantage"])[:, None]
        shares = odds.sigmoid() * home.softmax(1) + (-odds).sigmoid() * general.softmax(1)
        return shares.clamp(min=1e-37).log()


def read_rules(tensors: Tensors, has_model_rule: bool) -> Rules:
    """Read a model's rules. A pooled classifier without the rule `model` is from version 0.2."""
    rules = Rules.from_tensors(tensors)
    reach = under("reach/", tensors)
    if reach or (rules.pooled is not None and not has_model_rule):
        return MixedRules(**vars(rules), styles=tensors.get("styles"), reach=reach)
    return rules
