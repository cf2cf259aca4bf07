"""FedLDA: linear discriminant analysis on a frozen encoder, from moments sent once."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fedsap_app.common.tensors import Tensors, under
from fedsap_app.geometry.discriminant import Moments, fit_discriminant
from fedsap_app.geometry.rules import RULED_OUT, Rules
from fedsap_app.methods.method import Method
from fedsap_app.methods.options import FedLDAOptions
from fedsap_app.models.network import Network
from fedsap_app.privacy.outline import shared_moments
from fedsap_app.protocol.checks import Rejected, Update, check_counts
from fedsap_app.training.closed_form import discriminant
from fedsap_app.training.learner import Learner

UNSEEN_IMAGES = 0.1  # The prior counts a class that a site never saw as this many images.
COUNTED = "counted"  # Sent to a site whose own moments are in the pooled ones.


def others_in(pooled: Tensors, own: Moments) -> Moments:
    return Moments.read(pooled) + own * -1 if COUNTED in pooled else Moments.read(pooled)


def check_moments(moments: Moments) -> None:
    """Moments of unit vectors: the trace is the count, and the covariance is not negative."""
    images, scatter = int(moments.counts.sum()), moments.full_scatter()
    slack = 1e-4 * max(images, 1)
    if (
        abs(scatter.trace() - images) > slack
        or (moments.sums.norm(dim=1) > 1.001 * moments.counts).any()
        or torch.linalg.eigvalsh(scatter - moments.sums.T @ moments.means)[0] < -1e-4 * slack
    ):
        raise Rejected("its moments cannot come from features of unit length")


class FedLDALearner(Learner):
    options: FedLDAOptions
    shared: Mapping[str, Tensor] = {}

    def receive(self, shared: Tensors) -> None:
        self.shared = shared
        if "weight" in shared:
            self.network.head.load_state_dict({name: shared[name] for name in ("weight", "bias")})
            self._add_unshared_classes()

    def train(self, weights: Mapping[str, float]) -> dict[str, float]:
        return {}

    def upload(self) -> Tensors:
        return shared_moments(self, self.network).tensors()

    def classifier(self) -> tuple[Network, Rules]:
        if "scatter" in self.shared:
            others = others_in(dict(self.shared), shared_moments(self, self.network))
            own = discriminant(self, self.network, others, shrinkage=self.options.shrinkage)
            self.choices = own.choices
            return own.network, own.rules
        network, rules = super().classifier()
        counts = self.class_counts.float().clamp(min=UNSEEN_IMAGES)
        prior = (counts / counts.sum()).log()
        centres = self.shared.get("centres")
        return network, replace(rules, log_prior=prior, centres=centres, default="all_classes")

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
        features = self.data.storable_features(self.network)
        moments = Moments.of(features, train.labels, self.num_classes)
        weight, bias = fit_discriminant(moments, self.options.shrinkage)
        for label in (own & ~known).nonzero().flatten():
            scores = head(features[train.labels == label]).mean(0)
            rival = torch.where(own & known, scores, RULED_OUT).argmax()
            head.weight[label] = head.weight[rival] + weight[label] - weight[rival]
            head.bias[label] = head.bias[rival] + bias[label] - bias[rival]


class FedLDA(Method):
    """One round is enough. Further rounds only take in the sites that have not been heard yet."""

    options: FedLDAOptions
    learner = FedLDALearner
    shares_class_statistics = True
    closed_form = True
    summable = True
    noisable = True

    def initial_state(self) -> Tensors:
        return Moments.empty(self.num_classes, self.feature_dim).tensors()

    def cohort(self, server_round: int) -> list[str]:
        return [
            name for name in super().cohort(server_round) if name not in self.progress.snapshots
        ]

    def broadcast(self, state: Tensors) -> Tensors:
        """The pooled moments, for each site to weigh against its own; or one classifier for all."""
        total = Moments.read(state)
        if not total.counts.any():
            return {}
        if self.options.trust == "auto":
            return total.tensors()
        return under("head/", state) | {"centres": total.means[total.counts > 0].float()}

    def personal(self, state: Tensors, client: str) -> Tensors:
        counted = self.options.trust == "auto" and client in self.progress.snapshots
        return {COUNTED: torch.tensor(True)} if counted else {}

    def upload_template(self) -> Tensors:
        return self.initial_state()

    def check_upload(self, update: Update) -> None:
        check_counts(update, self.progress.classes)
        check_moments(Moments.read(update.tensors))

    def aggregate(self, state: Tensors, updates: Sequence[Update]) -> Tensors:
        total = sum((Moments.read(update.tensors) for update in updates), Moments.read(state))
        weight, bias = fit_discriminant(total, self.options.shrinkage)
        return state | total.tensors() | {"head/weight": weight, "head/bias": bias}
