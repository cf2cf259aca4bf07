"""FedProto (Tan et al. 2022), as its authors' code has it: personal models, shared class means."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.common.tensors import Tensors, under
from fedsap_app.config.methods import FedProtoOptions
from fedsap_app.evaluation.scoring import embed
from fedsap_app.geometry.bank import Bank, class_sums, pool, shareable_means
from fedsap_app.geometry.curriculum import share_of
from fedsap_app.geometry.losses import alignment_loss, sphere_alignment_loss
from fedsap_app.geometry.pseudo_labels import pseudo_labels
from fedsap_app.geometry.rules import Rules
from fedsap_app.models.network import Network
from fedsap_app.protocol.checks import Update, check_counts
from fedsap_app.server.strategy import Method
from fedsap_app.training.examples import Examples
from fedsap_app.training.learner import Learner
from fedsap_app.training.loop import Batch, PseudoLabels


def reported(update: Update) -> tuple[Tensor, Tensor]:
    """The classes [held] that an upload covers, and their prototypes [held, dim]."""
    held = update.tensors["counts"].nonzero().flatten()
    return held, update.tensors["prototypes"][held]


class FedProtoLearner(Learner):
    bank: Bank
    unit_features = False  # Whether prototypes are means of normalised features.

    @cached_property
    def on_sphere(self) -> bool:
        return self.settings.fedproto.sphere and "fedproto" not in self.settings.unused_sections

    def receive(self, shared: Tensors) -> None:
        self.bank = Bank(shared["prototypes"], shared["present"])
        self.unit_features = self.unit_features or self.on_sphere

    def losses(self, batch: Batch) -> Tensors:
        align = sphere_alignment_loss if self.on_sphere else alignment_loss
        return {"alignment": align(batch.features, batch.labels, self.bank)}

    def guess(self, weights: Mapping[str, float]) -> PseudoLabels | None:
        """Label the undistorted images once a round, from the bank that has just arrived."""
        images, options = self.data.unlabelled, self.settings.semi
        if not (weights.get("unlabelled") and len(images)):
            return None
        candidates = self.bank.present & ((self.class_counts > 0) | (options.classes == "all"))
        self.pseudo_labels = pseudo_labels(
            embed(self.network, images)[0],
            self.bank.prototypes,
            candidates,
            options.scale,
            options.threshold,
        )
        return PseudoLabels(Examples(images, self.pseudo_labels), options.ratio)

    def upload(self) -> Tensors:
        """Class means of the features that the last epoch produced for labelled images."""
        assert self.last_fit is not None
        return self.class_means(self.last_fit.features, self.last_fit.labels)

    def class_means(self, features: Tensor, labels: Tensor, minimum: int | None = None) -> Tensors:
        features = F.normalize(features, dim=1) if self.unit_features else features
        sums, counts = class_sums(features, labels, self.num_classes)
        means, counts = shareable_means(sums, counts, minimum or self.settings.data.share_minimum)
        return {"prototypes": means, "counts": counts}

    def classifier(self) -> tuple[Network, Rules]:
        network, rules = super().classifier()
        bank, train = self.bank, self.data.train
        # An own class that was withheld, and that nobody else shared, gets a prototype here only.
        if (unshared := rules.own & ~self.shareable & ~bank.present).any():
            rows = unshared[train.labels]
            features, _ = embed(network, train.inputs[rows])
            means = self.class_means(features, train.labels[rows], minimum=1)["prototypes"]
            bank = Bank(bank.prototypes + means, bank.present | unshared)
        return network, replace(rules, bank=bank, unit_features=self.unit_features)


class FedProto(Method):
    """With `fedproto.alignment=0`, clients train as in `local`.

    The server keeps each client's last prototypes, so that a class stays in the bank while its
    holders sit rounds out.
    """

    name = "fedproto"
    learner: ClassVar[type[Learner]] = FedProtoLearner

    @property
    def options(self) -> FedProtoOptions:
        """Methods that build on this one pool by the plain mean."""
        return self.settings.fedproto if self.name == "fedproto" else FedProtoOptions()

    def initial_state(self) -> Tensors:
        return {
            "prototypes": torch.zeros(self.num_classes, self.feature_dim),
            "present": torch.zeros(self.num_classes, dtype=torch.bool),
        }

    def broadcast(self, state: Tensors) -> Tensors:
        return {"prototypes": state["prototypes"], "present": state["present"]}

    def loss_weights(self, server_round: int) -> dict[str, float]:
        weights, settings = {"alignment": self.options.alignment}, self.settings
        members = self.progress.members.values()
        if settings.info.pseudo_labels and any(member.unlabelled_images for member in members):
            share = share_of(settings.semi, server_round, settings.num_rounds)
            weights["unlabelled"] = share * settings.semi.weight
        return weights

    def upload_template(self) -> Tensors:
        counts = torch.zeros(self.num_classes, dtype=torch.int64)
        return {"prototypes": self.state["prototypes"], "counts": counts}

    def check_upload(self, update: Update) -> None:
        check_counts(update, self.progress.classes)

    def aggregate(self, state: Tensors, updates: Sequence[Update]) -> Tensors:
        state = dict(state)
        for update in updates:
            name = update.client.name
            state[f"classes/{name}"], state[f"means/{name}"] = reported(update)
        classes, means = under("classes/", state), under("means/", state)
        reports = [(classes[name], means[name]) for name in self.progress.members if name in means]
        return state | vars(pool(reports, self.num_classes, self.options.bank, self.options.trim))
