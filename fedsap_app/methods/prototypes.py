"""What the methods that share class prototypes have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.common.events import say
from fedsap_app.common.names import natural_order
from fedsap_app.common.tensors import Record, Tensors, prefixed, stored_as, under
from fedsap_app.federation.messages import Update, check_counts
from fedsap_app.methods.method import Method
from fedsap_app.methods.options import SemiOptions
from fedsap_app.models.front import embed
from fedsap_app.models.network import Network
from fedsap_app.prototypes.bank import Bank, Pooled, Report, pool, report_of, shareable_means
from fedsap_app.prototypes.curriculum import ramp
from fedsap_app.prototypes.losses import pseudo_labels
from fedsap_app.prototypes.rules import Rules
from fedsap_app.training.examples import Examples
from fedsap_app.training.learner import Learner
from fedsap_app.training.loop import PseudoLabels


def reported(update: Update, name: str = "prototypes") -> Report:
    return report_of(update.tensors[name], update.tensors["counts"])


@dataclass(frozen=True)
class Reports(Record):
    """Each client's latest prototypes, so that a class stays while its holders sit rounds out."""

    classes: Tensors = stored_as("classes/")
    means: Tensors = stored_as("means/")

    def updated(self, updates: Sequence[Update], name: str = "prototypes") -> "Reports":
        classes = dict(self.classes)
        means = dict(self.means)
        for update in updates:
            classes[update.client.name], means[update.client.name] = reported(update, name)
        return Reports(classes, means)

    @property
    def clients(self) -> list[str]:
        return sorted(self.means, key=natural_order)

    def each(self) -> list[Report]:
        return [(self.classes[client], self.means[client]) for client in self.clients]


class PrototypeLearner(Learner):
    """Receives the bank, and can label and classify images by it."""

    unit_features = False  # Whether prototypes are means of normalised features.

    def receive(self, shared: Tensors) -> None:
        self.bank = Bank.read(shared)

    @staticmethod
    def pooling(name: str) -> Pooled:
        return Pooled.LATEST_MEAN if name == "prototypes" else Pooled.SUM

    def guess(self, weights: Mapping[str, float]) -> PseudoLabels | None:
        """Label the undistorted images once a round, from the bank that has just arrived."""
        images = self.data.unlabelled
        semi = self.options_of(SemiOptions)
        if not (weights.get("unlabelled") and len(images)):
            return None
        candidates = self.bank.present & ((self.class_counts > 0) | (semi.classes == "all"))
        features, _ = embed(self.network, images)
        self.pseudo_labels = pseudo_labels(
            features, self.bank.prototypes, candidates, semi.scale, semi.threshold
        )
        return PseudoLabels(Examples(images, self.pseudo_labels), semi.ratio)

    def last_epoch(self) -> tuple[Tensor, Tensor]:
        """The features that training produced last, and their labels.

        A `train` of one's own leaves none behind, so they are computed afresh.
        """
        fit = self.last_fit
        return (fit.features, fit.labels) if fit else self.fresh_features()

    def fresh_features(self) -> tuple[Tensor, Tensor]:
        return embed(self.network, self.data.train.inputs)[0], self.data.train.labels

    def class_means(self, features: Tensor, labels: Tensor, to_share: bool = True) -> Tensors:
        """Return the class means and counts.

        If they are `to_share`, both are zero for a class with too few images or groups.
        """
        features = F.normalize(features, dim=1) if self.unit_features else features
        if to_share:
            withheld = self.data.train.labels[~self.shared_rows]
            labels = self.task.without_withheld(labels, withheld, self.share_minimum)
        sums, counts = self.task.sums(features, labels, self.num_classes)
        # `drop-last` can leave a class fewer images in an epoch than the site has.
        wanted = self.shareable & (counts >= self.share_minimum) if to_share else counts > 0
        means, counts = shareable_means(sums, counts, wanted)
        return {"prototypes": means, "counts": counts}

    def classifier(self) -> tuple[Network, Rules]:
        network, rules = super().classifier()
        bank = self.bank
        train = self.data.train
        # An own class that was withheld, and that nobody else shared, gets a prototype here only.
        if (unshared := rules.own & ~self.shareable & ~bank.present).any():
            features = self.data.storable_features(network)
            means = self.class_means(features, train.labels, to_share=False)["prototypes"]
            bank = Bank(bank.prototypes + means * unshared[:, None], bank.present | unshared)
        return network, replace(rules, bank=bank, unit_features=self.unit_features)


class PrototypeMethod(Method):
    """Sends the bank, which starts empty, and takes class means with their counts."""

    banks: tuple[str, ...] = ("",)  # The prefixes of the banks that the state pools from reports.

    def initial_state(self) -> Tensors:
        return Bank.empty(self.num_classes, self.feature_dim).tensors()

    def broadcast(self, state: Tensors) -> Tensors:
        return Bank.read(state).tensors()

    def loss_weights(self, server_round: int) -> dict[str, float]:
        semi = self.options_of(SemiOptions)
        weight = semi.weight * ramp(semi.ramp, server_round, *semi.span)
        return {"unlabelled": weight} if self._images_to_label() else {}

    def upload_template(self) -> Tensors:
        counts = torch.zeros(self.num_classes, dtype=torch.int64)
        return {"prototypes": Bank.read(self.state).prototypes, "counts": counts}

    def check_upload(self, update: Update) -> None:
        check_counts(update, self.progress.classes, self.task)

    def forget(self, state: Tensors, client: str) -> Tensors:
        """Pool the banks again without a site.

        Under secure sums the bank is empty until the next round, which brings all means anew.
        """
        theirs = f"classes/{client}", f"means/{client}"
        names = {f"{prefix}{name}" for prefix in self.banks for name in theirs}
        state = {name: tensor for name, tensor in state.items() if name not in names}
        for prefix in self.banks:
            reports = Reports.read(under(prefix, state))
            old = state[f"{prefix}prototypes"]
            bank = self.pooled(reports) if reports.clients else Bank.empty(*old.shape)
            state |= prefixed(prefix, bank.tensors())
        return state

    def pooled(self, reports: Reports) -> Bank:
        return pool(reports.each(), self.num_classes)

    def summary(self) -> None:
        super().summary()
        images = self._images_to_label()
        semi = self.options_of(SemiOptions)
        if images and semi.weight:
            say(f"{images} unlabelled images get pseudo-labels after round {semi.start}.")
        elif images:
            say(f"semi.weight=0 leaves the {images} unlabelled images unused.")

    def _images_to_label(self) -> int:
        members = (
            self.progress.members.values() if self.pseudo_labels and self.task.is_exclusive else ()
        )
        return sum(member.unlabelled_images for member in members)
