"""The classifiers that a client has after the last round: its own, and the one without it."""

from dataclasses import replace
from functools import cached_property

from torch import Tensor

from fedsap_app.client.restored import RestoredClient
from fedsap_app.common.tensors import Tensors
from fedsap_app.evaluation.delivery import Delivered
from fedsap_app.evaluation.naming import count_calls, no_calls
from fedsap_app.evaluation.operating import ThresholdFitter
from fedsap_app.geometry.rules import Rules
from fedsap_app.models.embedding import settled
from fedsap_app.models.network import Network, parts_inside
from fedsap_app.protocol.messages import CALL_COUNTS, SCORE_COUNTS
from fedsap_app.tasks.operating_point import OperatingPoint
from fedsap_app.training.closed_form import common_classifier
from fedsap_app.training.examples import ClientData
from fedsap_app.training.learner import Learner
from fedsap_app.training.patches import with_features

Points = dict[int, OperatingPoint]


class FinalClassifiers:
    """Those of one of the client's learners. `pooled` are all sites' `counts`, if there are any."""

    def __init__(self, client: RestoredClient, learner: Learner, pooled: Tensors) -> None:
        self.client, self.learner, self.pooled = client, learner, pooled
        self.settings = settings = client.site.settings
        self.fitter = ThresholdFitter.of(
            settings.target, settings.data, client.task.classes, learner.data.train
        )

    @property
    def data(self) -> ClientData:
        return self.learner.data

    @cached_property
    def own(self) -> Delivered:
        """Without thresholds, like the next one."""
        client = self.client
        if self.learner is client.learner:
            client.seed("evaluate", client.task.round, client.site.name)
        network, rules = self.learner.classifier()
        # The threshold for a class that the site lacks comes from the others' scores of such a one.
        lacks_target = self.learner.task.is_exclusive and not all(
            map(self.fitter.is_own, self.fitter.classes)
        )
        if lacks_target and (common := common_classifier(self.learner, with_own=True)):
            return self._as_given(common.network, common.rules)
        with settled(network):
            return self._as_given(network, rules).fitted_to(self.data, client.blueprint.frozen)

    @cached_property
    def unseen(self) -> Delivered | None:
        common = common_classifier(self.learner)
        return self._as_given(common.network, common.rules) if common else None

    @cached_property
    def common_data(self) -> ClientData | None:
        """In a simulation, a sample of all clients' held-out images."""
        if self.client.site.common is None:
            return None
        data, parts = self.client.data(self.client.site.common)[0], self.learner.parts
        return with_features(data, parts) if parts else data

    def _as_given(self, network: Network, rules: Rules) -> Delivered:
        return Delivered.as_given(network, rules, self.settings, self.client.task.classes)

    def _fitter_for(self, model: Delivered) -> ThresholdFitter:
        return replace(self.fitter, has_prior=not model.is_balanced)

    def counts(self) -> Tensors:
        """To be sent: of held-out scores for a target, and of the pooled classifier's answers."""
        data, unseen, calls = self.data, None, no_calls(len(self.client.task.classes))
        if self.fitter.classes and self.unseen:
            is_shaped = parts_inside(self.unseen.network) is not None  # By the training labels.
            held_out = [data.validation] if is_shaped else [data.train, data.validation]
            unseen = self.unseen.predict(*held_out)
        if self.client.task.traits.serves_unlabelled:
            answered = self.own.before_adapting().held_out(data, with_test=True)
            calls = count_calls(answered, self.settings.data.share_minimum)
        scores = self._fitter_for(self.own).counts(self.own.held_out(data), unseen)
        return {SCORE_COUNTS: scores, CALL_COUNTS: calls}

    def calls_elsewhere(self, model: Delivered) -> Tensor | None:
        """The other sites' counts for the pooled classifier, or else those on `common_data`."""
        if (calls := self.pooled.get(CALL_COUNTS)) is not None and calls.any():
            return calls
        if self.common_data is None or model.readout.pooling:  # It has images, and not groups.
            return None
        return count_calls(model.predict(self.common_data.validation, self.common_data.test))

    def aimed(self, model: Delivered) -> tuple[Delivered, Points]:
        """With its thresholds."""
        if not self.fitter.classes:
            return model, {}
        pooled, is_unseen = self.pooled.get(SCORE_COUNTS), model is self.unseen
        points = self._fitter_for(model).points(model.held_out(self.data), pooled, is_unseen)
        found = {n: point.threshold for n, point in points.items() if point.threshold is not None}
        return model.with_thresholds(found), points
