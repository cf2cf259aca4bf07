"""FedLDA: linear discriminant analysis on a frozen encoder, from moments that each site sends once.

Behind DINOv2, the sites first learn the features together, in the rounds of `part_rounds.py`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fedsap_app.common.tensors import Tensors, prefixed, under
from fedsap_app.federation.messages import Rejected, Update, check_counts
from fedsap_app.methods import part_rounds
from fedsap_app.methods.method import Method
from fedsap_app.methods.options import FedLDAOptions
from fedsap_app.models.network import Network, set_head, under_linear_head
from fedsap_app.privacy.low_rank import shared_moments
from fedsap_app.prototypes.discriminant import Moments
from fedsap_app.prototypes.parts import PartSums
from fedsap_app.prototypes.rules import Rules, is_possible
from fedsap_app.training.closed_form import discriminant
from fedsap_app.training.learner import Learner, OtherSites
from fedsap_app.training.patches import over_folds, sums_by_fold, with_features

UNSEEN_IMAGES = 0.1  # The prior counts a class that a site never saw as this many images.
COUNTED = "counted"  # Sent to a site whose own moments are in the pooled ones.
FOLD_SUMS = "folds/"


def others_in(pooled: Tensors, own: Moments) -> Moments:
    return own.read(pooled) + own * -1 if COUNTED in pooled else own.read(pooled)


def check_moments(moments: Moments) -> None:
    if not moments.are_of_unit_vectors():
        raise Rejected("its moments cannot come from features of unit length")


class FedLDALearner(Learner):
    options: FedLDAOptions
    shared: Mapping[str, Tensor] = {}
    fold_sums: PartSums | None = None  # This site's share in the final part prototypes.

    def restore(self, snapshot: Tensors) -> None:
        super().restore({k: v for k, v in snapshot.items() if not k.startswith(FOLD_SUMS)})
        if saved := under(FOLD_SUMS, snapshot):
            self.fold_sums = PartSums.read(saved)

    def receive(self, shared: Tensors) -> None:
        self.shared = shared
        self.parts = part_rounds.parts_in(shared)
        if self.parts and not self.is_learning_parts:
            self.data = with_features(self.data, self.parts, self.fold_sums)
        if "weight" in shared:
            common = torch.column_stack([shared["weight"], shared["bias"]]).cpu()
            if ((self.class_counts.cpu() > 0) & ~is_possible(common[:, -1])).any():
                common = self._with_withheld(self.task.moments.read(shared))
            set_head(self.network, common)

    def _with_withheld(self, pooled: Moments) -> Tensor:
        """The pooled classifier, with this site's classes that nobody shared."""
        features = self.data.storable_features(self.network)[~self.shared_rows]
        withheld = pooled.of(features, self.data.train.labels[~self.shared_rows], self.num_classes)
        return self.task.fit_common(pooled + withheld, self.options.shrinkage)

    def train(self, weights: Mapping[str, float]) -> dict[str, float]:
        return {}

    def upload(self) -> Tensors:
        if not self.is_learning_parts:
            return shared_moments(self, self.network).tensors()
        if self.parts is None:
            return part_rounds.first_upload(self, self.data)
        sums = sums_by_fold(self.data, self.shared_rows, self.num_classes, self.parts)
        self.fold_sums = sums if self.round == self.part_rounds else None
        return over_folds(sums).tensors()

    def snapshot(self) -> Tensors:
        kept = self.fold_sums.tensors() if self.fold_sums else {}
        return super().snapshot() | prefixed(FOLD_SUMS, kept)

    def classifier(self) -> tuple[Network, Rules]:
        if "weight" not in self.shared:
            others = self.others()
            moments = others.moments if others else None
            own = discriminant(self, self.network, moments, shrinkage=self.options.shrinkage)
            self.choices = own.choices
            return own.network, own.rules
        network, rules = super().classifier()
        counts = self.class_counts.float().clamp(min=UNSEEN_IMAGES)
        prior = (counts / counts.sum()).log() if self.task.is_exclusive else None
        means = self.task.moments.read(dict(self.shared)).means
        return network, replace(rules, log_prior=prior, others=means, default="all_classes")

    def others(self) -> OtherSites | None:
        if "scatter" not in self.shared:
            return None
        moments = others_in(dict(self.shared), shared_moments(self, self.network))
        return OtherSites(under_linear_head(self.network), moments, self.options.shrinkage)


class FedLDA(Method):
    """Linear discriminant analysis on a frozen encoder, from moments that the sites send once.

    Further rounds only take in the moments of the sites that have not been heard yet.
    """

    options: FedLDAOptions
    learner = FedLDALearner

    shares_class_statistics = True
    closed_form = True
    multi_label = True
    serves_unlabelled = True
    summable = True
    noisable = True

    def initial_state(self) -> Tensors:
        return self.task.moments.empty(self.num_classes, self.feature_dim).tensors()

    def cohort(self, server_round: int) -> list[str]:
        if server_round <= self.part_rounds:
            return self.progress.learners
        heard = self.progress.heard(self.part_rounds)
        return [name for name in super().cohort(server_round) if name not in heard]

    def broadcast(self, state: Tensors) -> Tensors:
        """The parts, and the pooled moments for each site to adapt; or one classifier as well."""
        parts = part_rounds.only_parts(state)
        pooled = self.task.moments.read(state)
        if not pooled.counts.any():
            return parts
        common = under("head/", state) if self.options.trust == "pooled" else {}
        return parts | pooled.tensors() | common

    def personal(self, state: Tensors, client: str) -> Tensors:
        return (
            {COUNTED: torch.tensor(True)} if client in self.progress.heard(self.part_rounds) else {}
        )

    def upload_template(self) -> Tensors:
        if self.progress.round >= self.part_rounds:
            return self.initial_state()
        return part_rounds.upload_template(self.state, self.blueprint.token_dim, self.num_classes)

    def check_upload(self, update: Update) -> None:
        if self.progress.round >= self.part_rounds:
            check_counts(update, self.progress.classes, self.task)
            check_moments(self.task.moments.read(update.tensors))
        else:
            part_rounds.check_upload(update)

    def aggregate(self, state: Tensors, updates: Sequence[Update]) -> Tensors:
        if self.progress.round < self.part_rounds:
            return part_rounds.aggregate(state, updates)
        read = self.task.moments.read
        pooled = sum((read(update.tensors) for update in updates), read(state))
        common = self.task.fit_common(pooled, self.options.shrinkage)
        head = {"head/weight": common[:, :-1], "head/bias": common[:, -1]}
        return state | pooled.tensors() | head
