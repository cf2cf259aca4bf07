"""Settling the one classifier that a site ends with, and scoring it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from fedsap_app.common.names import MODEL
from fedsap_app.common.tensors import CPU
from fedsap_app.evaluation.exchanged import exchanged_classes
from fedsap_app.evaluation.measures import Measures
from fedsap_app.evaluation.measuring import measure
from fedsap_app.evaluation.predictions import Predictions
from fedsap_app.evaluation.scoring import on_cpu
from fedsap_app.geometry.calibration import fit_temperature
from fedsap_app.geometry.metrics import accuracy, balanced_accuracy
from fedsap_app.geometry.reach import Reach, choose_advantage
from fedsap_app.geometry.rules import Rules
from fedsap_app.geometry.trust import Samples, choose_trust
from fedsap_app.models.network import Network
from fedsap_app.training.closed_form import cross_validation
from fedsap_app.training.examples import ClientData, Examples


@dataclass(frozen=True)
class Delivered:
    """What the model folder stores and `predict` runs. Its rules are on the CPU."""

    network: Network
    rules: Rules
    default: str
    temperatures: dict[str, float | None]  # By rule; None without validation images.

    @classmethod
    def of(cls, network: Network, rules: Rules, data: ClientData, is_frozen: bool) -> "Delivered":
        """Behind one frozen encoder the sites share their features, and can name every class."""
        rules = rules.to(CPU)
        if is_frozen and not rules.default:
            rules = _reaching(network, rules, data)
        features, logits, labels = on_cpu(network, data.validation)
        default, temperatures = rules.default or "head", {}
        for rule in dict.fromkeys([*rules.names, default]):
            scores = rules.scores(rule, features, logits)
            temperatures[rule] = fit_temperature(scores, labels, data.validation.groups)
        if rules.is_calibrated:
            temperatures[default] = 1.0
        return cls(network, rules, default, temperatures)

    def predict(self, examples: Examples) -> Predictions:
        features, logits, labels = on_cpu(self.network, examples)
        scores = self.rules.scores(self.default, features, logits)
        shares = (scores / (self.temperatures[self.default] or 1.0)).softmax(1)
        return Predictions(shares, labels, examples.groups)

    def measures(
        self,
        tested: Predictions,
        classes: Sequence[str],
        data: ClientData,
        common: ClientData | None,
    ) -> Measures:
        measures, validated = measure(tested, classes), self.predict(data.validation)
        measures.validation = accuracy(validated.named, validated.targets)
        if common:
            everywhere = self.predict(common.test)
            measures.all_classes = balanced_accuracy(everywhere.named, everywhere.targets)
        return measures

    def exchanged_classes(self, train: Examples) -> list[tuple[int, int]]:
        features, logits, labels = on_cpu(self.network, train)
        scores, styles = self.rules.scores("all_classes", features, logits), self.rules.styles
        own = Samples(features, labels, train.groups)
        return exchanged_classes(own, scores, None if styles is None else styles[1])


@torch.no_grad()
def _reaching(network: Network, rules: Rules, data: ClientData) -> Rules:
    """For the own classes, a discriminant on the same features stands in for a head that is worse.

    The head has trained on most of these images, so it must also keep up on the validation ones.
    """
    folds = cross_validation(network, data)
    features, labels = torch.cat([part.features for part in folds.parts]), folds.labels
    logits = network.head(features.to(network.head.weight.device)).cpu()
    plain = Reach(torch.ones(2), torch.tensor(0.0))
    head, general, _ = replace(rules, reach=plain).parts(features, logits)
    fitted, prior = choose_trust(folds, None).fitted, folds.log_prior
    scores = fitted.held_out + prior
    lead = (head.argmax(1) == labels).long() - (scores.argmax(1) == labels).long()
    validated = len(folds.parts[-1].labels)
    keeps_head = bool(validated and lead.sum() >= 0 and lead[-validated:].sum() >= 0)
    temperatures = [fit_temperature(each, labels, folds.groups) or 1.0 for each in (head, general)]
    reach = replace(plain, temperatures=torch.tensor(temperatures))
    if not keeps_head:
        home = torch.column_stack([fitted.matrix[:, :-1], fitted.matrix[:, -1] + prior])
        reach = replace(reach, temperatures=torch.tensor([1.0, temperatures[1]]), home=home)
    in_sample, general, odds = replace(rules, reach=reach).parts(features, logits)
    parts = in_sample if keeps_head else scores, general, odds
    advantage = choose_advantage(parts, labels, for_classes=not rules.own.all())
    return replace(rules, reach=replace(reach, advantage=torch.tensor(advantage)), default=MODEL)
