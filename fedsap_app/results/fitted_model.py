"""Settling the one classifier that a site ends with, and scoring it and a paper's rules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Self

import torch
from torch import Tensor

from fedsap_app.common.tensors import CPU, Inputs, moved
from fedsap_app.config.schema import Settings
from fedsap_app.data.names import normal_class
from fedsap_app.models.front import embed
from fedsap_app.models.network import Network
from fedsap_app.prototypes.adaptation import Samples
from fedsap_app.prototypes.bank import class_prototypes
from fedsap_app.prototypes.metrics import (
    accuracy,
    balanced_accuracy,
    confusion,
    group_sums,
    silhouette,
)
from fedsap_app.prototypes.parts import Parts
from fedsap_app.prototypes.rules import (
    HeldOut,
    Rules,
    distance,
    fit_temperature,
    left_out_distance,
    threshold,
)
from fedsap_app.results.measures import ByRule, Measures, OwnImages, Scores
from fedsap_app.results.predictions import Outputs, Predictions, measure
from fedsap_app.training.examples import ClientData, Examples
from fedsap_app.training.site_classifier import GroupPooling, Readout, SiteClassifier
from fedsap_app.training.tasks import group_targets

SILHOUETTE_IMAGES = 500
ENOUGH_FOR_A_THRESHOLD = 19
SIGNIFICANCE = 0.001  # The chance of a false alarm at a site, over all its pairs of classes.
LEAST_SEPARATION = 1.5  # In standard deviations, between the two classes' groups.
# Where half of the other sites have it wrong, their two means nearly coincide, in either order.
LEAST_SHARE = 0.4
MOST_CLASSES = 100  # Beyond the commonest this many, pairs are not checked.


def evenly_spaced(count: int, most: int) -> slice:
    return slice(None, None, max(1, -(-count // most)))


def on_cpu(network: Network, examples: Examples) -> tuple[Tensor, Tensor, Tensor]:
    """Features, logits and labels. Scoring is many small steps, which a GPU does no faster."""
    features, logits = embed(network, examples.inputs)
    host = moved({"features": features, "logits": logits, "labels": examples.labels}, CPU)
    return host["features"], host["logits"], host["labels"]


def evaluate(
    network: Network,
    rules: Rules,
    data: ClientData,
    common: ClientData | None = None,
    detailed: bool = False,
) -> Scores:
    """Score the client's own images and, where given, those common to all clients."""
    rules = rules.to(CPU)

    task = data.train.task

    def predict(
        features: Tensor, logits: Tensor, labels: Tensor
    ) -> dict[str, tuple[Tensor, Tensor]]:
        return {r: task.best(rules.scores(r, features, logits), labels) for r in rules.names}

    def on_all_classes(examples: Examples) -> float | None:
        return balanced_accuracy(*predict(*on_cpu(network, examples))["all_classes"])

    test = predict(*on_cpu(network, data.test))
    features, logits, labels = on_cpu(network, data.validation)
    validation = predict(features, logits, labels)
    sample = evenly_spaced(len(features), SILHOUETTE_IMAGES)
    own = [rule for rule in rules.names if rule != "all_classes"]
    all_classes = on_all_classes(common.test) if common else None
    return Scores(
        accuracy=ByRule(**{r: accuracy(*test[r]) for r in own}, all_classes=all_classes),
        balanced_accuracy=ByRule(
            **{r: balanced_accuracy(*test[r]) for r in own}, all_classes=all_classes
        ),
        validation=ByRule(
            **{r: accuracy(*validation[r]) for r in own},
            all_classes=on_all_classes(common.validation) if common else None,
        ),
        test_images=len(data.test),
        silhouette=silhouette(features[sample], labels[sample]) if task.is_exclusive else None,
        rules={
            rule: OwnImages(
                accuracy=accuracy(predicted, truth),
                balanced_accuracy=balanced_accuracy(predicted, truth),
                confusion=confusion(predicted, truth, len(rules.own)) if task.is_exclusive else [],
            )
            for rule, (predicted, truth) in test.items()
            if detailed
        },
    )


def known_region(
    network: Network, rules: Rules, data: ClientData, parts: Parts | None
) -> tuple[Tensor, float | None]:
    """The centres of the classes that a client can name, and how far from them to give up."""
    parts = parts and Parts.read(moved(parts.tensors(), CPU))
    others = [] if rules.others is None else [rules.others[rules.others.any(1)].float().cpu()]
    if not len(data.train):
        features = embed(network, data.unlabelled)[0].cpu()
        return others[0], threshold(distance(features, others[0], parts))
    known = data.train.task.decisions(data.train.labels.cpu())
    features = data.storable_features(network).cpu()[known.rows]
    labels = known.outputs
    bank = [rules.bank.prototypes[rules.bank.present].cpu()] if rules.bank else []
    centres = torch.cat([class_prototypes(features, labels)[1], *bank, *others])
    held_out = distance(on_cpu(network, data.validation)[0], centres, parts)
    if len(held_out) < ENOUGH_FOR_A_THRESHOLD:
        held_out = torch.cat([held_out, left_out_distance(features, labels, parts)])
    return centres, threshold(held_out)


def exchanged_classes(own: Samples, scores: Tensor, means: Tensor | None) -> list[tuple[int, int]]:
    """The pairs of classes whose images here each lie on the other's side.

    The sides are those of the other sites' class `means` [classes, dim], which are zero for a class
    that they lack. Without those, they are those of the federation's `scores` [images, classes].
    """
    counts = own.labels.bincount()
    labels = sorted(counts.argsort(descending=True, stable=True)[:MOST_CLASSES].tolist())
    by_group = {
        label: _group_means(scores if means is None else own.features, own, label)
        for label in labels
        if counts[label] and (means is None or means[label].any())
    }
    pairs = list(combinations([label for label, rows in by_group.items() if len(rows) > 2], 2))
    found = []
    for first, second in pairs:
        ours = by_group[first], by_group[second]
        axes = torch.eye(scores.shape[1]) if means is None else means
        direction = (axes[first] - axes[second]).double()
        is_reversed = _is_reversed(
            ours[0] @ direction, ours[1] @ direction, SIGNIFICANCE / len(pairs)
        )
        if is_reversed and (means is None or _is_as_far(*ours, direction)):
            found.append((first, second))
    return found


def _group_means(values: Tensor, own: Samples, label: int) -> Tensor:
    rows = own.labels == label
    sizes = group_sums(torch.ones(int(rows.sum()), 1), own.groups[rows])
    return group_sums(values[rows].double(), own.groups[rows]) / sizes


def _is_reversed(firsts: Tensor, seconds: Tensor, significance: float) -> bool:
    """Whether the first class's groups lie lower, by Welch's test."""
    gap = seconds.mean() - firsts.mean()
    spread = ((firsts.var() + seconds.var()) / 2).sqrt()
    if not 0 < LEAST_SEPARATION * spread < gap:
        return False
    from scipy.stats import ttest_ind

    return bool(
        ttest_ind(firsts, seconds, equal_var=False, alternative="less").pvalue < significance
    )


def _is_as_far(firsts: Tensor, seconds: Tensor, direction: Tensor) -> bool:
    """Whether the others' means are reversed by a fair share of the distance between ours."""
    apart = firsts.mean(0) - seconds.mean(0)
    noise = sum(rows.var(0).sum() / len(rows) for rows in (firsts, seconds))
    return bool(-apart @ direction > LEAST_SHARE * (apart @ apart - noise))


@dataclass(frozen=True)
class FittedModel:
    """What the model folder stores and `predict` runs. Its rules are on the CPU."""

    network: Network
    rules: Rules
    default: str
    temperatures: dict[str, float | None]  # By rule; None without validation images.
    readout: Readout

    @classmethod
    def as_given(
        cls, network: Network, rules: Rules, settings: Settings, classes: Mapping[str, str]
    ) -> Self:
        """Wrap a network and its rules, with nothing fitted to the site's images."""
        default = rules.default or "head"
        data = settings.data
        target = settings.target
        readout = Readout(task=data.task, target=target, normal=normal_class(target, data, classes))
        if data.unit == "group":
            readout.pooling = GroupPooling.plain(*readout.learning_task.options(rules.own).shape)
            readout.group_column = data.columns.group
        return cls(network, rules.to(CPU), default, dict.fromkeys([*rules.names, default]), readout)

    @torch.no_grad()
    def fitted_to(self, data: ClientData, is_frozen: bool) -> Self:
        """Choose the default rule, the temperatures and the reading of groups on `data`."""
        network = self.network
        rules = self.rules
        task = data.train.task

        def head(features: Tensor) -> Tensor:
            logits: Tensor = network.head(features.to(network.head.weight.device))
            return logits.cpu()

        if not rules.default:
            rules = task.settle(rules, lambda: data.samples(network), head, is_frozen).to(CPU)
        default = rules.default or "head"
        temperatures = {}
        features, logits, labels = on_cpu(network, data.validation)
        for rule in dict.fromkeys([*rules.names, default]):
            choices, known = task.choices(rules.scores(rule, features, logits), labels)
            groups = data.validation.groups[known.rows]
            temperatures[rule] = fit_temperature(choices, known.answers, groups)
        if rules.is_calibrated:
            temperatures[default] = 1.0
        model = type(self)(network, rules, default, temperatures, self.readout.model_copy())
        if model.readout.pooling:
            scores, targets, _, units = model._held_out(data)
            places = units.unique(return_inverse=True)[1]
            answers = task.answers(group_targets(targets, places))
            model.readout.pooling = GroupPooling.fit(
                task.options(scores), answers, places, model.is_balanced
            )
        return model

    @property
    def is_balanced(self) -> bool:
        """Whether every class counts the same. A trained head has the site's class frequencies."""
        return self.readout.learning_task.is_exclusive and self.default != "head"

    def with_thresholds(self, thresholds: dict[int, float]) -> Self:
        return replace(self, readout=self.readout.model_copy(update={"thresholds": thresholds}))

    def predict(self, *parts: Examples) -> Predictions:
        return Predictions.of(self.readout, *self._scored(*parts))

    def scores(self, *parts: Examples) -> Tensor:
        return self._scored(*parts)[0]

    @torch.no_grad()
    def outputs(self, inputs: Inputs, centres: Tensor | None, parts: Parts | None) -> Outputs:
        """What the stored model will give for these inputs."""
        features, logits = embed(self.network, inputs)
        scores = self._classifier(features.cpu(), logits.cpu())
        return Outputs.of(features, scores, centres, parts)

    @property
    def _classifier(self) -> SiteClassifier:
        return SiteClassifier(
            self.rules, self.default, self.temperatures[self.default], self.readout
        )

    def held_out(self, data: ClientData, with_test: bool = False) -> Predictions:
        """Predict the validation images, and the training images where folds held those out."""
        columns = self._held_out(data)
        if with_test:
            columns = list(map(torch.cat, zip(columns, self._scored(data.test), strict=True)))
        return Predictions.of(self.readout, *columns)

    def before_adapting(self) -> Self:
        """Return the model in which the pooled classifier decides among the own classes too."""
        folded = self.rules.held_out
        if folded and folded.pooled is not None:
            folded = HeldOut(folded.pooled, folded.rows)
        return replace(self, rules=replace(self.rules, adapted=None, held_out=folded))

    def measures(
        self,
        tested: Predictions,
        classes: Sequence[str],
        data: ClientData,
        common: ClientData | None,
    ) -> Measures:
        measures = measure(tested, classes, self.readout.normal)
        validated = self.predict(data.validation)
        measures.validation = accuracy(validated.named, validated.truth)
        if common and not self.readout.pooling:  # It is a sample of images, not of groups.
            everywhere = self.predict(common.test)
            measures.all_classes = balanced_accuracy(everywhere.named, everywhere.truth)
        return measures

    def exchanged_classes(self, train: Examples) -> list[tuple[int, int]]:
        features, logits, labels = on_cpu(self.network, train)
        scores = self.rules.scores("all_classes", features, logits)
        others = self.rules.others
        return exchanged_classes(Samples(features, labels, train.groups), scores, others)

    def _scored(self, *parts: Examples) -> list[Tensor]:
        """Calibrated scores, and then `_facts`."""
        each = [self._classifier(*on_cpu(self.network, part)[:2]) for part in parts]
        return [torch.cat(each), *_facts(*parts)]

    def _held_out(self, data: ClientData) -> list[Tensor]:
        if (folded := self.rules.held_out) is None:
            return self._scored(data.validation)
        return [folded.scores, *(each[folded.rows] for each in _facts(data.train, data.validation))]


def _facts(*parts: Examples) -> list[Tensor]:
    """Targets, groups and units."""
    columns = zip(*((part.labels.cpu(), part.groups, part.units) for part in parts), strict=True)
    return [torch.cat(column) for column in columns]
