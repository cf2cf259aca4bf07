"""FedProto (Tan et al. 2022), as its authors' code has it: personal models, shared class means."""

from collections.abc import Sequence

from torch import Tensor

from fedsap_app.common.tensors import Tensors
from fedsap_app.federation.messages import Update
from fedsap_app.methods.options import FedProtoOptions
from fedsap_app.methods.prototypes import PrototypeLearner, PrototypeMethod, Reports
from fedsap_app.prototypes.bank import Bank, pool
from fedsap_app.training.loop import Batch


class FedProtoLearner(PrototypeLearner):
    options: FedProtoOptions

    def receive(self, shared: Tensors) -> None:
        super().receive(shared)
        self.unit_features |= self.options.sphere

    def losses(self, batch: Batch) -> Tensors:
        sphere = self.options.sphere
        return {"alignment": self.task.alignment(batch.features, batch.labels, self.bank, sphere)}

    def loss_inputs(self) -> Sequence[Tensor]:
        return self.bank.prototypes, self.bank.present

    def upload(self) -> Tensors:
        return self.class_means(*self.last_epoch())


class FedProto(PrototypeMethod):
    """Personal models that align their features to shared prototypes.

    With `fedproto.alignment=0`, clients train as in `local`.
    """

    options: FedProtoOptions
    learner = FedProtoLearner

    shares_class_statistics = True
    pseudo_labels = True
    multi_label = True
    summable = True
    noisable = True
    stackable = True

    def loss_weights(self, server_round: int) -> dict[str, float]:
        return {"alignment": self.options.alignment} | super().loss_weights(server_round)

    def aggregate(self, state: Tensors, updates: Sequence[Update]) -> Tensors:
        reports = Reports.read(state).updated(updates)
        return state | reports.tensors() | self.pooled(reports).tensors()

    def pooled(self, reports: Reports) -> Bank:
        return pool(reports.each(), self.num_classes, self.options.bank, self.options.trim)
