"""FedSAP that improves the encoder. This goes beyond the paper, whose clients share no weights.

    first round    sites send the moments of their frozen features, whose class means are the bank
    tuning rounds  each trains low-rank adapters inside the encoder on
                       CE + λ(t) · ‖ĥ − P̂_y‖² + w · L_sep
                   and sends them, with its class means; the server averages both
    last but one   sites send the moments of their tuned features
    last round     sites count the validation images that each of `CLASSIFIERS` gets right

The bank is what lets a site with three classes train against all of them. Behind DINOv2,
the rounds of `part_rounds.py` come before these, and the features are read with part prototypes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.common.events import say
from fedsap_app.common.tensors import Record, Tensors, prefixed, stored_as, under
from fedsap_app.federation.messages import Rejected, Update
from fedsap_app.methods import part_rounds
from fedsap_app.methods.fedavg import weighted_average
from fedsap_app.methods.fedlda import COUNTED, check_moments, others_in
from fedsap_app.methods.options import TunedOptions
from fedsap_app.methods.prototypes import PrototypeLearner, PrototypeMethod, Reports
from fedsap_app.models.network import CosineHead, Network, set_head, under_linear_head
from fedsap_app.models.tuning import TunedThroughParts
from fedsap_app.privacy.low_rank import shared_moments
from fedsap_app.prototypes.bank import Bank, Pooled, pool
from fedsap_app.prototypes.curriculum import Curriculum
from fedsap_app.prototypes.discriminant import Moments
from fedsap_app.prototypes.rules import Rules, only
from fedsap_app.training.closed_form import Candidate, discriminant, first_unless_beaten
from fedsap_app.training.learner import OtherSites
from fedsap_app.training.loop import Batch
from fedsap_app.training.patches import over_folds, sums_by_fold, through

# A tie goes to the earlier, so tuning has to help to be kept.
FROZEN, TUNED, PROTOTYPE = CLASSIFIERS = "frozen", "tuned", "tuned prototypes"


@dataclass(frozen=True)
class TunedState(Record):
    right: Tensor  # [CLASSIFIERS]: validation images, over all sites. Empty until they are counted.
    adapters: Tensors = stored_as("encoder/")
    frozen: Tensors = stored_as("frozen/")  # Moments.
    tuned: Tensors = stored_as("tuned/")
    counted: Tensors = stored_as("counted/")  # By kind of moments, the clients in them.


def adapters_of(network: Network) -> Tensors:
    return {name: weight.detach() for name, weight in network.encoder.named_parameters()}


class TunedLearner(PrototypeLearner):
    options: TunedOptions
    unit_features = True
    own_head: Tensors | None = None

    def restore(self, snapshot: Tensors) -> None:
        self.own_head = snapshot

    def receive(self, shared: Tensors) -> None:
        super().receive(shared)
        self.server = TunedState.read(shared)
        encoder = self.network.encoder
        encoder.load_state_dict(encoder.state_dict() | self.server.adapters)
        if isinstance(encoder, TunedThroughParts) and (parts := part_rounds.parts_in(shared)):
            encoder.set_parts(parts)
        start = CosineHead.towards(self.bank.prototypes, self.options.scale)
        self.network.head.load_state_dict(self.own_head or start)

    def losses(self, batch: Batch) -> Tensors:
        features = batch.features
        labels = batch.labels
        return {
            "alignment": self.task.alignment(features, labels, self.bank, sphere=True),
            "separation": self.task.separation(features, labels, self.bank, self.options.scale),
        }

    def train(self, weights: Mapping[str, float]) -> dict[str, float]:
        return super().train(weights) if self.round in self.tuning_rounds else {}

    def upload(self) -> Tensors:
        if self.is_learning_parts:
            return self._sums_for_parts()
        if self.round in self.tuning_rounds:
            adapters = prefixed("encoder/", adapters_of(self.network))
            return adapters | self.class_means(*self.last_epoch())
        if self.round <= self.tuning_rounds.stop:
            return shared_moments(self, self.network).tensors()
        validation = self.data.validation
        right = [self._common(kind).right(validation, "all_classes").sum() for kind in CLASSIFIERS]
        if self.has_special_task:  # These need scores that were calibrated by folds.
            right[CLASSIFIERS.index(PROTOTYPE)] *= 0
        return {"right": torch.stack(right)}

    def _sums_for_parts(self) -> Tensors:
        encoder = self.network.encoder
        assert isinstance(encoder, TunedThroughParts)
        data = through(encoder, self.data)
        if self.round == 1:
            return part_rounds.first_upload(self, data)
        sums = sums_by_fold(data, self.shared_rows, self.num_classes, encoder.parts)
        return over_folds(sums).tensors()

    @staticmethod
    def pooling(name: str) -> Pooled:
        return (
            Pooled.MEAN_BY_SIZE if name.startswith("encoder/") else PrototypeLearner.pooling(name)
        )

    def snapshot(self) -> Tensors:
        trained = self.own_head or self.round in self.tuning_rounds
        return dict(self.network.head.state_dict()) if trained else {}

    def classifier(self) -> tuple[Network, Rules]:
        if not len(self.server.right):
            return super().classifier()
        kind = CLASSIFIERS[int(self.server.right.argmax())]
        # A site keeps the frozen encoder if its own validation images clearly say so.
        best = first_unless_beaten(self, *map(self._own, dict.fromkeys([kind, FROZEN])))
        self.choices = best.choices
        return best.network, best.rules

    def others(self) -> OtherSites | None:
        """Return the other sites' moments.

        The tuned encoder has seen the images of every site that has labels.
        """
        if not len(self.server.right):
            return None
        is_new = not (len(self.data.train) or self.has_target)
        return self._others(TUNED if is_new and self.server.right.argmax() > 0 else FROZEN)

    def _others(self, kind: str) -> OtherSites:
        network = under_linear_head(self.network, tuned=kind != FROZEN)
        return OtherSites(network, others_in(self._moments(kind), shared_moments(self, network)))

    def _moments(self, kind: str) -> Tensors:
        return self.server.frozen if kind == FROZEN else self.server.tuned

    def _common(self, kind: str, moments: Moments | None = None) -> Candidate:
        """The classifier that is the same for every site."""
        network = under_linear_head(self.network, tuned=kind != FROZEN)
        moments = moments or self.task.moments.read(self._moments(kind))
        if kind == PROTOTYPE:
            weight = self.options.scale * F.normalize(moments.means, dim=1)
            bias = only(moments.counts > 0)
            set_head(network, torch.column_stack([weight, bias]))
        else:
            set_head(network, self.task.fit_common(moments, None))
        held = self.class_counts > 0
        rules = Rules(held, log_prior=only(held), others=moments.means, default="all_classes")
        return Candidate(network, rules, {"classifier": kind})

    def _own(self, kind: str) -> Candidate:
        network, others, _ = self._others(kind)
        if kind == PROTOTYPE:  # With the classes that this site withheld.
            images = self.data.storable_features(self.network), self.data.train.labels
            return self._common(kind, others + Moments.of(*images, self.num_classes))
        own = discriminant(self, network, others, is_trusted=self.options.trust == "pooled")
        return replace(own, choices={"classifier": kind} | own.choices)


class FedSAPTuned(PrototypeMethod):
    """FedSAP on adapters inside a frozen encoder.

    With `alignment=0` and `separation=0`, adapters are averaged and trained on cross-entropy.
    """

    options: TunedOptions
    learner = TunedLearner

    shares_weights = True
    shares_class_statistics = True
    tunes_encoder = True
    multi_label = True
    serves_unlabelled = True
    summable = True
    caveat = "fedsap-tuned is our own extension, beyond the FedSAP paper."

    def initial_state(self) -> Tensors:
        adapters = adapters_of(self.fresh_network())
        nothing = self.task.moments.empty(self.num_classes, self.feature_dim).tensors()
        own = TunedState(torch.zeros(0, dtype=torch.int64), adapters, nothing, nothing, {})
        return super().initial_state() | own.tensors()

    def cohort(self, server_round: int) -> list[str]:
        tuning = server_round in self.tuning_rounds
        return super().cohort(server_round) if tuning else self.progress.learners

    def broadcast(self, state: Tensors) -> Tensors:
        own = replace(TunedState.read(state), counted={})
        if self.progress.round < self.tuning_rounds.stop:
            own = replace(own, right=own.right[:0], frozen={}, tuned={})
        return super().broadcast(state) | own.tensors() | part_rounds.only_parts(state)

    def personal(self, state: Tensors, client: str) -> Tensors:
        kinds = (kind for kind in (FROZEN, TUNED) if f"counted/{kind}/{client}" in state)
        return {f"{kind}/{COUNTED}": torch.tensor(True) for kind in kinds}

    def loss_weights(self, server_round: int) -> dict[str, float]:
        if server_round not in self.tuning_rounds:
            return {}
        options = self.options
        (start, end) = self.options.span
        if self.part_rounds:
            start = max(start, self.tuning_rounds.start)
        curriculum = Curriculum(options.alignment, options.separation, options.ramp)
        return curriculum.weights(server_round, start, end)

    def upload_template(self) -> Tensors:
        own = TunedState.read(self.state)
        server_round = self.progress.round + 1
        if server_round <= self.part_rounds:
            dim = self.blueprint.token_dim
            return part_rounds.upload_template(self.state, dim, self.num_classes)
        if server_round in self.tuning_rounds:
            return super().upload_template() | prefixed("encoder/", own.adapters)
        if server_round <= self.tuning_rounds.stop:
            return own.frozen
        return {"right": own.right.new_zeros(len(CLASSIFIERS))}

    def check_upload(self, update: Update) -> None:
        if self.progress.round < self.part_rounds:
            part_rounds.check_upload(update)
        elif "right" not in update.tensors:
            super().check_upload(update)
        elif not all(0 <= count <= 10**8 for count in update.tensors["right"].tolist()):
            raise Rejected("its counts of validation images are implausible")
        if "scatter" in update.tensors:
            check_moments(self.task.moments.read(update.tensors))

    def aggregate(self, state: Tensors, updates: Sequence[Update]) -> Tensors:
        own = TunedState.read(state)
        server_round = self.progress.round + 1
        if server_round <= self.part_rounds:
            return part_rounds.aggregate(state, updates)
        if server_round in self.tuning_rounds:
            sizes = [self.size_of(update.client) for update in updates]
            adapters = weighted_average([under("encoder/", u.tensors) for u in updates], sizes)
            reports = Reports.read(state).updated(updates)
            bank = pool(reports.each(), self.num_classes)
            old = Bank.read(state)
            # Under secure sums, a class whose holders have yet to tune is in no report.
            bank = Bank(
                bank.prototypes.where(bank.present[:, None], old.prototypes),
                bank.present | old.present,
            )
            return state | prefixed("encoder/", adapters) | reports.tensors() | bank.tensors()
        if server_round <= self.tuning_rounds.stop:
            kind = FROZEN if server_round < self.tuning_rounds.start else TUNED
            return self._pool_moments(state, updates, kind)
        right = torch.stack([update.tensors["right"] for update in updates]).sum(0)
        each = ", ".join(f"{kind} {n}" for kind, n in zip(CLASSIFIERS, right.tolist(), strict=True))
        say(f"Validation images named rightly, among all classes: {each}.")
        return state | replace(own, right=right).tensors()

    def conclude(self, state: Tensors) -> dict[str, object]:
        right = TunedState.read(state).right
        counts = dict(zip(CLASSIFIERS, right.tolist(), strict=True))
        return {"classifier": CLASSIFIERS[int(right.argmax())], "validation_images_right": counts}

    def _pool_moments(self, state: Tensors, updates: Sequence[Update], kind: str) -> Tensors:
        each = [self.task.moments.read(update.tensors) for update in updates]
        total = sum(each[1:], each[0])
        state = {k: v for k, v in state.items() if not k.startswith(f"counted/{kind}/")}
        state |= {f"counted/{kind}/{n}": torch.tensor(True) for u in updates for n in u.senders}
        state |= prefixed(f"{kind}/", total.tensors()) | {"right": state["right"][:0]}
        if kind == FROZEN:
            reports = Reports({}, {})
            for name, moments in zip((u.client.name for u in updates), each, strict=True):
                held = moments.counts.nonzero().flatten()
                reports.classes[name] = held
                reports.means[name] = moments.means[held].float()
            state |= reports.tensors() | Bank(total.means.float(), total.counts > 0).tensors()
        return state
