"""Classifiers on fixed features: a site's own, and the one that the others would give it."""

from dataclasses import dataclass, replace

from torch import Tensor

from fedsap_app.common.tensors import CPU
from fedsap_app.models.embedding import embed
from fedsap_app.models.network import Network, is_tuned, parts_inside, set_head
from fedsap_app.prototypes.discriminant import Moments
from fedsap_app.prototypes.groups import clearly_better
from fedsap_app.prototypes.rules import Rules
from fedsap_app.training.examples import Examples
from fedsap_app.training.learner import Learner
from fedsap_app.training.tasks.task import Others


@dataclass(frozen=True)
class Candidate:
    network: Network
    rules: Rules
    choices: dict[str, str | float]

    def right(self, examples: Examples, rule: str = "head") -> Tensor:
        """For each of the task's decisions."""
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
    others, privacy = _usable(learner, others), learner.settings.privacy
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
    task, network = learner.task, given.network
    if with_own:
        own = learner.data.samples(network)[0]
        moments += task.moments.of(own.features, own.labels, learner.num_classes)
    set_head(network, task.softened(task.fit_common(moments, given.shrinkage), moments))
    held = moments.counts > 0
    rules = Rules(held, others=moments.means, default="all_classes")
    return Candidate(network, rules.to(learner.device), {})


def _usable(learner: Learner, others: Moments | None) -> Moments | None:
    others = others and others.to(CPU)
    if others and learner.settings.privacy.epsilon:  # They count units, and this site images.
        units = learner.data.train.units
        others = others.made_possible() * (max(len(units), 1) / max(len(units.unique()), 1))
    return others if others and others.counts.any() else None


def first_unless_beaten(learner: Learner, *candidates: Candidate) -> Candidate:
    """A site's validation images are few, so only a clear lead on them counts."""
    best, validation = candidates[0], learner.data.validation
    known = learner.task.decisions(validation.labels.cpu())
    for other in candidates[1:]:
        answers = other.right(validation).cpu(), best.right(validation).cpu()
        if clearly_better(*answers, known.outputs, validation.groups[known.rows]):
            best = other
    return best
