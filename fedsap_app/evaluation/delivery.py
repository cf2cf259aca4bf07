"""Settling the one classifier that a site ends with, and scoring it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from fedsap_app.common.streams import Inputs
from fedsap_app.common.tensors import CPU
from fedsap_app.config.schema import Settings
from fedsap_app.data.names import normal_class
from fedsap_app.evaluation.exchanged import exchanged_classes
from fedsap_app.evaluation.measures import Measures
from fedsap_app.evaluation.measuring import measure
from fedsap_app.evaluation.predictions import Outputs, Predictions
from fedsap_app.evaluation.scoring import on_cpu
from fedsap_app.geometry.calibration import fit_temperature
from fedsap_app.geometry.folds import Samples
from fedsap_app.geometry.metrics import accuracy, balanced_accuracy
from fedsap_app.geometry.novelty import distance
from fedsap_app.geometry.parts import Parts
from fedsap_app.geometry.rules import HeldOut, Rules
from fedsap_app.models.embedding import embed
from fedsap_app.models.network import Network
from fedsap_app.tasks.classifier import SiteClassifier
from fedsap_app.tasks.group_pooling import GroupPooling
from fedsap_app.tasks.readout import Readout
from fedsap_app.tasks.task import group_targets
from fedsap_app.training.examples import ClientData, Examples


@dataclass(frozen=True)
class Delivered:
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
        """With nothing fitted to the site's images."""
        default, data, target = rules.default or "head", settings.data, settings.target
        readout = Readout(task=data.task, target=target, normal=normal_class(target, data, classes))
        if data.unit == "group":
            readout.pooling = GroupPooling.plain(*readout.learning_task.options(rules.own).shape)
            readout.group_column = data.columns.group
        return cls(network, rules.to(CPU), default, dict.fromkeys([*rules.names, default]), readout)

    @torch.no_grad()
    def fitted_to(self, data: ClientData, is_frozen: bool) -> Self:
        """With its default rule, its temperatures and its reading of groups chosen there."""
        network, rules, task = self.network, self.rules, data.train.task

        def head(features: Tensor) -> Tensor:
            logits: Tensor = network.head(features.to(network.head.weight.device))
            return logits.cpu()

        if not rules.default:
            rules = task.settle(rules, lambda: data.samples(network), head, is_frozen).to(CPU)
        default, temperatures = rules.default or "head", {}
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
        far = torch.zeros(len(inputs))
        if centres is not None:
            far = distance(features, centres.to(features.device), parts).cpu()
        return Outputs(features.cpu(), self._classifier(features.cpu(), logits.cpu()), far)

    @property
    def _classifier(self) -> SiteClassifier:
        return SiteClassifier(
            self.rules, self.default, self.temperatures[self.default], self.readout
        )

    def held_out(self, data: ClientData, with_test: bool = False) -> Predictions:
        """For the validation images, and for the training images where folds held those out."""
        columns = self._held_out(data)
        if with_test:
            columns = list(map(torch.cat, zip(columns, self._scored(data.test), strict=True)))
        return Predictions.of(self.readout, *columns)

    def before_adapting(self) -> Self:
        """With the pooled classifier deciding among the site's own classes too."""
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
        scores, others = self.rules.scores("all_classes", features, logits), self.rules.others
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
