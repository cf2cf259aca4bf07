"""Classifiers on fixed features, and the strongest that a site can do alone, which may be one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from fedsap_app.common.seeds import derive
from fedsap_app.common.tensors import CPU
from fedsap_app.config.schema import DEFAULT_ROUNDS
from fedsap_app.models.front import embed
from fedsap_app.models.network import (
    CosineHead,
    Network,
    is_tuned,
    parts_inside,
    set_head,
    under_linear_head,
)
from fedsap_app.models.tuning import TunedThroughParts
from fedsap_app.prototypes.discriminant import Moments
from fedsap_app.prototypes.metrics import clearly_better
from fedsap_app.prototypes.rules import Rules, only
from fedsap_app.training.devices import seed_torch
from fedsap_app.training.examples import Examples
from fedsap_app.training.learner import Learner
from fedsap_app.training.loop import fit
from fedsap_app.training.patches import learn_alone, through, with_features
from fedsap_app.training.tasks import Others

TUNING_SCALE = 16.0


@dataclass(frozen=True)
class Candidate:
    network: Network
    rules: Rules
    choices: dict[str, str | float]

    def right(self, examples: Examples, rule: str = "head") -> Tensor:
        """Mark the task's decisions that it gets right."""
        scores = self.rules.scores(rule, *embed(self.network, examples.inputs))
        named, truth = examples.task.best(scores, examples.labels)
        return named == truth


def discriminant(
    learner: Learner,
    network: Network,
    others: Moments | None = None,
    is_trusted: bool = False,
    shrinkage: float | None = None,
) -> Candidate:
    """Set `network`'s head from the site's own images, and from the others' where they help."""
    others = _usable(learner, others)
    privacy = learner.settings.privacy
    is_noisy = privacy.is_noisy
    theirs = Others(others, is_trusted, privacy.whole_matrix, is_noisy) if others else None
    head, rules, facts = learner.task.fit_site(
        *learner.data.samples(network), network.head.out_features, theirs, shrinkage
    )
    set_head(network, head)
    if is_tuned(network) or parts_inside(network):  # The encoder has seen every fold.
        rules = replace(rules, held_out=None)
    return Candidate(network, rules.to(learner.device), dict(facts))


def common_classifier(learner: Learner, with_own: bool = False) -> Candidate | None:
    """What a site gets that takes no part: nothing in it comes from this one, unless `with_own`."""
    if not (given := learner.others()) or not (moments := _usable(learner, given.moments)):
        return None
    task = learner.task
    network = given.network
    if with_own:
        own = learner.data.samples(network)[0]
        moments += task.moments.of(own.features, own.labels, learner.num_classes)
    set_head(network, task.softened(task.fit_common(moments, given.shrinkage), moments))
    held = moments.counts > 0
    rules = Rules(held, others=moments.means, default="all_classes")
    return Candidate(network, rules.to(learner.device), {})


def _usable(learner: Learner, others: Moments | None) -> Moments | None:
    others = others and others.to(CPU)
    if others and learner.settings.privacy.is_noisy:  # They count units, and this site images.
        units = learner.data.train.units
        others = others.made_possible() * (max(len(units), 1) / max(len(units.unique()), 1))
    return others if others and others.counts.any() else None


def first_unless_beaten(learner: Learner, *candidates: Candidate) -> Candidate:
    """Keep the first candidate unless another clearly leads, since validation images are few."""
    best = candidates[0]
    validation = learner.data.validation
    known = learner.task.decisions(validation.labels.cpu())
    for other in candidates[1:]:
        answers = other.right(validation).cpu(), best.right(validation).cpu()
        if clearly_better(*answers, known.outputs, validation.groups[known.rows]):
            best = other
    return best


class AloneLearner(Learner):
    """Trains on cross-entropy. Behind a pretrained encoder the closed form is often better, so it
    ends with that unless training did clearly better on its validation images. Where features
    are read from patches, it has only the closed form."""

    missed_rounds = False  # Whether the run's method gave it no rounds to train in.

    def train(self, weights: Mapping[str, float]) -> dict[str, float]:
        if self.data.patches:
            return {}
        if self.settings.model.rank:
            if self.round not in self.tuning_rounds:
                return {}
            if not is_tuned(self.network):
                self._learn_parts_to_tune_through()
                features = self.data.storable_features(self.network)
                sums, _ = self.task.sums(features, self.data.train.labels, self.num_classes)
                self.network.head.load_state_dict(CosineHead.towards(sums, TUNING_SCALE))
        return super().train(weights)

    def classifier(self) -> tuple[Network, Rules]:
        if self.data.patches:
            self.parts, own = learn_alone(self.data, self.shared_rows, self.num_classes)
            self.data = with_features(self.data, self.parts, own)
            closed_form = discriminant(self, self.network)
            return closed_form.network, closed_form.rules
        if not self.settings.model.is_frozen or self.round <= self.settings.num_rounds:
            return super().classifier()
        if not self.settings.model.rank:
            self._train_out()
        self._learn_parts_to_tune_through()
        kinds = (True, False) if self.settings.model.rank else (False,)
        closed = [discriminant(self, under_linear_head(self.network, tuned)) for tuned in kinds]
        rules = Rules(self.class_counts > 0, log_prior=only(self.class_counts > 0), default="head")
        trained = Candidate(self.network, rules, {})
        best = first_unless_beaten(self, *closed, trained)
        self.choices = best.choices
        return best.network, best.rules

    def _learn_parts_to_tune_through(self) -> None:
        encoder = self.network.encoder
        if isinstance(encoder, TunedThroughParts) and not encoder.parts.whitening.any():
            data = through(encoder, self.data)
            encoder.set_parts(learn_alone(data, self.shared_rows, self.num_classes)[0])

    def _train_out(self) -> None:
        """Frozen features are cheap, so alone never has fewer rounds than a default run."""
        settings = self.settings
        first = 1 if self.missed_rounds else settings.num_rounds + 1
        for number in range(first, max(settings.num_rounds, DEFAULT_ROUNDS) + 1):
            seed_torch(derive(settings.seed, "train", number, self.client), self.device)
            fit(self.network, self.data.train, settings.train.in_round(number))
