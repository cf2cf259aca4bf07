"""The classifiers that a client has after the last round: its own, and the one without it."""

from functools import cached_property

from torch import Tensor

from fedsap_app.client.restored import RestoredClient
from fedsap_app.evaluation.delivery import Delivered
from fedsap_app.evaluation.operating import ThresholdFitter
from fedsap_app.geometry.rules import Rules
from fedsap_app.models.embedding import settled
from fedsap_app.models.network import Network
from fedsap_app.tasks.operating_point import OperatingPoint
from fedsap_app.training.closed_form import common_classifier

Points = dict[int, OperatingPoint]


class FinalClassifiers:
    """`pooled` are all sites' counts of held-out scores, if there are any."""

    def __init__(self, client: RestoredClient, pooled: Tensor | None = None) -> None:
        self.client, self.pooled, self.learner = client, pooled, client.learner
        self.data, self.settings = client.learner.data, client.site.settings
        self.fitter = ThresholdFitter.of(
            self.settings.target, self.settings.data, client.task.classes, self.data.train
        )

    @cached_property
    def own(self) -> Delivered:
        """Without thresholds, like the next two."""
        client, fitter = self.client, self.fitter
        client.seed("evaluate", client.task.round, client.site.name)
        # A head that chooses among the site's own classes would never reach the target's.
        lacks_target = self.learner.task.is_exclusive and not all(
            map(fitter.is_own, fitter.classes)
        )
        if lacks_target and (common := common_classifier(self.learner, with_own=True)):
            return self._as_given(common.network, common.rules)
        return self.delivered(*self.learner.classifier())

    @cached_property
    def unseen(self) -> Delivered | None:
        common = common_classifier(self.learner)
        return self._as_given(common.network, common.rules) if common else None

    def delivered(self, network: Network, rules: Rules) -> Delivered:
        with settled(network):
            return self._as_given(network, rules).fitted_to(self.data, self.client.blueprint.frozen)

    def _as_given(self, network: Network, rules: Rules) -> Delivered:
        return Delivered.as_given(network, rules, self.settings.data, self.settings.target)

    def score_counts(self) -> Tensor:
        unseen = self.unseen.predict(self.data.train, self.data.validation) if self.unseen else None
        return self.fitter.counts(self.own.held_out(self.data), unseen)

    def aimed(self, model: Delivered, is_alone: bool = False) -> tuple[Delivered, Points]:
        """With its thresholds."""
        if not self.fitter.classes:
            return model, {}
        pooled = None if is_alone else self.pooled
        points = self.fitter.points(model.held_out(self.data), pooled, model is self.unseen)
        found = {n: point.threshold for n, point in points.items() if point.threshold is not None}
        return model.with_thresholds(found), points
