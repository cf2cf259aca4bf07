"""A site's classifier on fixed features: from its own images, and the others' where they help."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedsap_app.geometry.discriminant import Moments, fit_discriminant
from fedsap_app.geometry.metrics import clearly_better
from fedsap_app.geometry.rules import Rules
from fedsap_app.geometry.trust import choose_trust, fit_trusting, log_prior
from fedsap_app.models.embedding import embed
from fedsap_app.models.network import Network
from fedsap_app.training.examples import Examples
from fedsap_app.training.learner import Learner


@dataclass(frozen=True)
class Candidate:
    network: Network
    rules: Rules
    choices: dict[str, str | float]

    def right(self, examples: Examples, rule: str = "head") -> Tensor:
        scores = self.rules.scores(rule, *embed(self.network, examples.inputs))
        return scores.argmax(1) == examples.labels


def shared_moments(learner: Learner, network: Network) -> Moments:
    """Of the training images whose statistics may leave the site."""
    features, labels = embed(network, learner.data.train.inputs)[0], learner.data.train.labels
    shared = learner.shareable[labels]
    return Moments.of(features[shared], labels[shared], learner.num_classes)


def discriminant(
    learner: Learner, network: Network, others: Moments | None = None, **fixed: float | None
) -> Candidate:
    """Set `network`'s head, which chooses among the site's own classes.

    With `others`, the rule `all_classes` has the pooled classifier name the rest. Of `trust` and
    `shrinkage`, those that are not `fixed` come from cross-validation.
    """
    features, labels = embed(network, learner.data.train.inputs)[0], learner.data.train.labels
    own = Moments.of(features, labels, learner.num_classes)
    choice = choose_trust(features, labels, learner.num_classes, others, **fixed)
    head = fit_trusting(own, others, choice.trust, choice.shrinkage) / choice.temperature
    network.head.load_state_dict({"weight": head[:, :-1], "bias": head[:, -1]})
    held, prior = own.counts > 0, log_prior(own.counts)
    if others is None:
        return Candidate(network, Rules(held, log_prior=prior), {"shrinkage": choice.shrinkage})
    everyone = own + others
    pooled = torch.column_stack(fit_discriminant(everyone, fixed.get("shrinkage")))
    centres = everyone.means[everyone.counts > 0]
    pooled, styles = pooled / choice.temperature, torch.stack([own.means, others.means]).float()
    rules = Rules(held, log_prior=prior, pooled=pooled, styles=styles, centres=centres)
    return Candidate(network, rules, {"trust": choice.trust, "shrinkage": choice.shrinkage})


def first_unless_beaten(learner: Learner, *candidates: Candidate) -> Candidate:
    """A site's validation images are few, so only a clear lead on them counts."""
    best, validation = candidates[0], learner.data.validation
    for other in candidates[1:]:
        if clearly_better(other.right(validation), best.right(validation)):
            best = other
    return best
