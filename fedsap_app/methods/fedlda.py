"""FedLDA: linear discriminant analysis on a frozen encoder, from moments sent once."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fedsap_app.common.tensors import Tensors, under
from fedsap_app.geometry.discriminant import Moments
from fedsap_app.geometry.rules import RULED_OUT, Rules
from fedsap_app.methods.method import Method
from fedsap_app.methods.options import FedLDAOptions
from fedsap_app.models.network import Network, set_head, under_linear_head
from fedsap_app.privacy.outline import shared_moments
from fedsap_app.protocol.checks import Rejected, Update, check_counts
from fedsap_app.training.closed_form import discriminant
from fedsap_app.training.learner import Learner, OtherSites

UNSEEN_IMAGES = 0.1  # The prior counts a class that a site never saw as this many images.
COUNTED = "counted"  # Sent to a site whose own moments are in the pooled ones.


def others_in(pooled: Tensors, own: Moments) -> Moments:
    return own.read(pooled) + own * -1 if COUNTED in pooled else own.read(pooled)


def check_moments(moments: Moments) -> None:
    if not moments.are_of_unit_vectors():
        raise Rejected("its moments cannot come from features of unit length")


class FedLDALearner(Learner):
    options: FedLDAOptions
    shared: Mapping[str, Tensor] = {}

    def receive(self, shared: Tensors) -> None:
        self.shared = shared
        if "weight" in shared:
            common = torch.column_stack([shared["weight"], shared["bias"]]).cpu()
            if ((self.class_counts.cpu() > 0) & (common[:, -1] <= RULED_OUT / 2)).any():
                own = self.data.samples(self.network)[0]
                common = self.task.with_unshared(common, own, self.options.shrinkage)
            set_head(self.network, common)

    def train(self, weights: Mapping[str, float]) -> dict[str, float]:
        return {}

    def upload(self) -> Tensors:
        return shared_moments(self, self.network).tensors()

    def classifier(self) -> tuple[Network, Rules]:
        if "weight" not in self.shared and (others := self.others()):
            own = discriminant(self, self.network, others.moments, shrinkage=others.shrinkage)
            self.choices = own.choices
            return own.network, own.rules
        network, rules = super().classifier()
        counts = self.class_counts.float().clamp(min=UNSEEN_IMAGES)
        prior = (counts / counts.sum()).log() if self.task.is_exclusive else None
        centres = self.shared.get("centres")
        return network, replace(rules, log_prior=prior, centres=centres, default="all_classes")

    def others(self) -> OtherSites | None:
        if "scatter" not in self.shared:
            return None
        moments = others_in(dict(self.shared), shared_moments(self, self.network))
        return OtherSites(under_linear_head(self.network), moments, self.options.shrinkage)


class FedLDA(Method):
    """One round is enough. Further rounds only take in the sites that have not been heard yet."""

    options: FedLDAOptions
    learner = FedLDALearner

    def initial_state(self) -> Tensors:
        return self.task.moments.empty(self.num_classes, self.feature_dim).tensors()

    def cohort(self, server_round: int) -> list[str]:
        return [
            name for name in super().cohort(server_round) if name not in self.progress.snapshots
        ]

    def broadcast(self, state: Tensors) -> Tensors:
        """The pooled moments, for each site to weigh against its own; or one classifier as well."""
        total = self.task.moments.read(state)
        if not total.counts.any():
            return {}
        if self.options.trust == "auto":
            return total.tensors()
        centres = total.means[total.counts > 0].float()
        return total.tensors() | under("head/", state) | {"centres": centres}

    def personal(self, state: Tensors, client: str) -> Tensors:
        return {COUNTED: torch.tensor(True)} if client in self.progress.snapshots else {}

    def upload_template(self) -> Tensors:
        return self.initial_state()

    def check_upload(self, update: Update) -> None:
        check_counts(update, self.progress.classes, self.task)
        check_moments(self.task.moments.read(update.tensors))

    def aggregate(self, state: Tensors, updates: Sequence[Update]) -> Tensors:
        read = self.task.moments.read
        total = sum((read(update.tensors) for update in updates), read(state))
        common = self.task.fit_common(total, self.options.shrinkage)
        return state | total.tensors() | {"head/weight": common[:, :-1], "head/bias": common[:, -1]}
