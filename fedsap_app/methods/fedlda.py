"""FedLDA: linear discriminant analysis on a frozen encoder, from moments sent once."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from fedsap_app.common.tensors import Tensors, under
from fedsap_app.geometry.discriminant import Moments, fit_discriminant
from fedsap_app.geometry.rules import RULED_OUT, Rules
from fedsap_app.methods.method import Method
from fedsap_app.methods.options import FedLDAOptions
from fedsap_app.models.network import Network
from fedsap_app.protocol.checks import Rejected, Update, check_counts
from fedsap_app.training.learner import Learner

UNSEEN_IMAGES = 0.1  # The prior counts a class that a site never saw as this many images.


class SoloLDALearner(Learner):
    """The same analysis on one site's images alone."""

    options: FedLDAOptions

    def train(self, weights: Mapping[str, float]) -> dict[str, float]:
        moments = Moments.of(self.data.train.inputs, self.data.train.labels, self.num_classes)
        weight, bias = fit_discriminant(moments, self.options.shrinkage)
        self.network.head.load_state_dict({"weight": weight, "bias": bias})
        return {}

    def classifier(self) -> tuple[Network, Rules]:
        network, rules = super().classifier()
        counts = self.class_counts.float().clamp(min=UNSEEN_IMAGES)
        return network, replace(rules, log_prior=(counts / counts.sum()).log())


class FedLDALearner(SoloLDALearner):
    def receive(self, shared: Tensors) -> None:
        if shared:
            self.network.head.load_state_dict(shared)
            self._add_unshared_classes()

    @torch.no_grad()
    def _add_unshared_classes(self) -> None:
        """Keep own classes that nobody shared predictable here.

        Each takes the scores of the shared own class that its images are mistaken for, plus the
        margin by which this site's own analysis tells the two apart.
        """
        head, train = self.network.head, self.data.train
        own, known = self.class_counts > 0, head.bias > RULED_OUT / 2
        if not (own & ~known).any() or not (own & known).any():
            return
        moments = Moments.of(train.inputs, train.labels, self.num_classes)
        weight, bias = fit_discriminant(moments, self.options.shrinkage)
        for label in (own & ~known).nonzero().flatten():
            scores = head(train.inputs[train.labels == label]).mean(0)
            rival = torch.where(own & known, scores, RULED_OUT).argmax()
            head.weight[label] = head.weight[rival] + weight[label] - weight[rival]
            head.bias[label] = head.bias[rival] + bias[label] - bias[rival]

    def train(self, weights: Mapping[str, float]) -> dict[str, float]:
        return {}

    def upload(self) -> Tensors:
        train = self.data.train
        shared = self.shareable[train.labels]
        return Moments.of(train.inputs[shared], train.labels[shared], self.num_classes).tensors()

    def alone(self, network: Network) -> Learner:
        return SoloLDALearner(network, self.data, self.settings)


class FedLDA(Method):
    """One round is enough. Further rounds only take in the sites that have not been heard yet."""

    options: FedLDAOptions
    learner = FedLDALearner
    shares_class_statistics = True
    closed_form = True

    def initial_state(self) -> Tensors:
        nothing = torch.zeros(0, self.feature_dim), torch.zeros(0, dtype=torch.int64)
        return Moments.of(*nothing, self.num_classes).tensors()

    def cohort(self, server_round: int) -> list[str]:
        return [
            name for name in super().cohort(server_round) if name not in self.progress.snapshots
        ]

    def broadcast(self, state: Tensors) -> Tensors:
        return under("head/", state)

    def upload_template(self) -> Tensors:
        return self.initial_state()

    def check_upload(self, update: Update) -> None:
        """Moments of unit vectors: the trace is the count, and the covariance is not negative."""
        check_counts(update, self.progress.classes)
        moments = Moments.read(update.tensors)
        images, scatter = int(moments.counts.sum()), moments.full_scatter()
        means = moments.sums / moments.counts.clamp(min=1)[:, None]
        slack = 1e-4 * max(images, 1)
        if (
            abs(scatter.trace() - images) > slack
            or (moments.sums.norm(dim=1) > 1.001 * moments.counts).any()
            or torch.linalg.eigvalsh(scatter - moments.sums.T @ means)[0] < -1e-4 * slack
        ):
            raise Rejected("its moments cannot come from features of unit length")

    def aggregate(self, state: Tensors, updates: Sequence[Update]) -> Tensors:
        total = sum((Moments.read(update.tensors) for update in updates), Moments.read(state))
        weight, bias = fit_discriminant(total, self.options.shrinkage)
        return state | total.tensors() | {"head/weight": weight, "head/bias": bias}
