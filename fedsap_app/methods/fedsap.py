"""FedSAP: personal models that share class prototypes, and align to them only as they mature.

After Casado-Diez et al., "Closing the Alignment-Maturity Gap in Federated Prototype Learning"
(arXiv 2606.02172). This is a reconstruction from the paper's abstract and captions, not a
reproduction. With h an image's features and P_c the prototype of class c, in round t:

    each client minimises   CE + λ(t) · L_align + w · L_sep
        L_align = Σ‖h − P_y‖² / (batch · dim)
        L_sep   = mean −log softmax_c(s · cos(h, P_c))[y]
        λ(t)    = λ · ramp(clip((t − start) / (end − start), 0, 1))
    each client uploads     the mean h of each class of which it holds enough images to share
    the server sets         P_c = the mean of the latest uploads for c
"""

from collections.abc import Sequence

from torch import Tensor

from fedsap_app.common.tensors import Tensors
from fedsap_app.federation.messages import Update
from fedsap_app.methods.options import FedSAPOptions
from fedsap_app.methods.prototypes import PrototypeLearner, PrototypeMethod, Reports
from fedsap_app.prototypes.bank import Bank, pool
from fedsap_app.prototypes.curriculum import Curriculum
from fedsap_app.training.loop import Batch


class FedSAPLearner(PrototypeLearner):
    options: FedSAPOptions

    def receive(self, shared: Tensors) -> None:
        super().receive(shared)
        self.unit_features |= self.options.sphere

    def losses(self, batch: Batch) -> Tensors:
        """The two terms of `prototypes/losses.py`. The loop weighs them, and adds cross-entropy."""
        features = batch.features
        labels = batch.labels
        options = self.options
        separation = self.task.separation(features, labels, self.bank, options.scale)
        alignment = self.task.alignment(features, labels, self.bank, options.sphere)
        return {"alignment": alignment, "separation": separation}

    def loss_inputs(self) -> Sequence[Tensor]:
        return self.bank.prototypes, self.bank.present

    def upload(self) -> Tensors:
        return self.class_means(*self.last_epoch())


class FedSAP(PrototypeMethod):
    """Personal models that share prototypes, with a curriculum and a separation loss.

    With `fedsap.ramp=constant` and `fedsap.separation=0`, this is FedProto exactly.
    """

    options: FedSAPOptions
    learner = FedSAPLearner

    shares_class_statistics = True
    pseudo_labels = True
    multi_label = True
    summable = True
    noisable = True
    stackable = True
    caveat = "fedsap is a reconstruction from the paper's abstract and captions."

    def loss_weights(self, server_round: int) -> dict[str, float]:
        options = self.options
        curriculum = Curriculum(options.alignment, options.separation, options.ramp)
        return curriculum.weights(server_round, *options.span) | super().loss_weights(server_round)

    def aggregate(self, state: Tensors, updates: Sequence[Update]) -> Tensors:
        reports = Reports.read(state).updated(updates)
        return state | reports.tensors() | self.pooled(reports).tensors()

    def pooled(self, reports: Reports) -> Bank:
        return pool(reports.each(), self.num_classes, self.options.bank, self.options.trim)
