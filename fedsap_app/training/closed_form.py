"""A site's classifier on fixed features: from its own images, and the others' where they help."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedsap_app.common.names import MODEL
from fedsap_app.common.tensors import CPU
from fedsap_app.geometry.discriminant import Moments, fit_discriminant, fit_to_means
from fedsap_app.geometry.groups import clearly_better
from fedsap_app.geometry.reach import CLOSED, Reach, choose_advantage
from fedsap_app.geometry.rules import RULED_OUT, Rules, odds_of_first
from fedsap_app.geometry.trust import Choice, CrossValidation, Samples, choose_trust
from fedsap_app.models.embedding import embed
from fedsap_app.models.network import Network
from fedsap_app.training.examples import ClientData, Examples
from fedsap_app.training.learner import Learner

GATE_SHRINKAGE = 0.9


@dataclass(frozen=True)
class Candidate:
    network: Network
    rules: Rules
    choices: dict[str, str | float]

    def right(self, examples: Examples, rule: str = "head") -> Tensor:
        scores = self.rules.scores(rule, *embed(self.network, examples.inputs))
        return scores.argmax(1) == examples.labels


def cross_validation(network: Network, data: ClientData) -> CrossValidation:
    def samples(features: Tensor, part: Examples) -> Samples:
        return Samples(features.cpu(), part.labels.cpu(), part.groups)

    train = samples(data.storable_features(network), data.train)
    validation = samples(embed(network, data.validation.inputs)[0], data.validation)
    return CrossValidation(train, validation, network.head.out_features)


def discriminant(
    learner: Learner,
    network: Network,
    others: Moments | None = None,
    trust: float | None = None,
    shrinkage: float | None = None,
) -> Candidate:
    """Set `network`'s head, which chooses among the site's own classes.

    With `others`, the pooled classifier names the images that are not of the site's own kind.
    """
    folds = cross_validation(network, learner.data)
    others = others and others.to(CPU)
    if others and learner.settings.privacy.epsilon:  # They count units, and this site images.
        units = learner.data.privacy_units
        others = others.made_possible() * (len(units) / len(units.unique()))
    others = others if others and others.counts.any() else None
    choice = choose_trust(folds, others, trust, shrinkage)
    head, counts = choice.fitted.matrix, folds.own.counts
    network.head.load_state_dict({"weight": head[:, :-1], "bias": head[:, -1]})
    if others:
        rules = _reaching(folds, choice, others, shrinkage)
    else:
        rules = Rules(counts > 0, log_prior=folds.log_prior, default="head", is_calibrated=True)
    return Candidate(network, rules.to(learner.device), dict(choice.facts))


def _reaching(
    folds: CrossValidation, choice: Choice, others: Moments, shrinkage: float | None
) -> Rules:
    def fit(own: Moments) -> list[Tensor]:
        return [torch.column_stack(fit_discriminant(own + others, shrinkage))]

    def fit_gate(own: Moments) -> list[Tensor]:
        counts, means = torch.cat([own.counts, others.counts]), torch.cat([own.means, others.means])
        return fit_to_means(counts, means, own.within() + others.within(), [GATE_SHRINKAGE])

    own, classes = folds.own, len(others.counts)
    (pooled,), (gate,), prior = folds.run(fit), folds.run(fit_gate), folds.log_prior
    pooled = folds.calibrated(pooled, pooled.held_out)
    gate = folds.calibrated(gate, gate.held_out.unflatten(1, (2, classes)).amax(1))
    home, alone = choice.fitted.held_out + prior, choice.alone.held_out + prior
    ours, theirs = gate.held_out.chunk(2, 1)
    is_new = (own.counts == 0) & (others.counts > 0)
    # The others' style of the site's own classes needs one advantage, and their classes another.
    odds = odds_of_first(ours, theirs.masked_fill(is_new, RULED_OUT))
    advantage = for_style = choose_advantage(
        (home, pooled.held_out, odds), folds.labels, False, alone
    )
    matrices = gate.matrix.unflatten(0, (2, classes))
    if is_new.any():
        parts = home, pooled.held_out, odds_of_first(ours, theirs[:, is_new])
        advantage = choose_advantage(parts, folds.labels, True, alone, settled=odds + for_style)
        matrices[1, ~is_new, -1] += advantage - for_style if advantage < CLOSED else 0
    everyone = own + others
    return Rules(
        own.counts > 0,
        log_prior=prior,
        pooled=pooled.matrix,
        styles=torch.stack([own.means, others.means]).float(),
        reach=Reach(torch.ones(2), torch.tensor(advantage), matrices),
        centres=everyone.means[everyone.counts > 0],
        default=MODEL,
        is_calibrated=True,
    )


def first_unless_beaten(learner: Learner, *candidates: Candidate) -> Candidate:
    """A site's validation images are few, so only a clear lead on them counts."""
    best, validation = candidates[0], learner.data.validation
    for other in candidates[1:]:
        answers = other.right(validation).cpu(), best.right(validation).cpu()
        if clearly_better(*answers, validation.labels.cpu(), validation.groups):
            best = other
    return best
