"""FedNH (Dai et al. 2023): an averaged encoder, under a head that only the server moves."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.common.tensors import Tensors
from fedsap_app.federation.messages import Update, check_counts
from fedsap_app.methods.fedavg import FedAvg, FedAvgLearner, weighted_average
from fedsap_app.methods.options import FedNHOptions
from fedsap_app.models.front import embed
from fedsap_app.prototypes.bank import Pooled, class_sums, shareable_means
from fedsap_app.training.loop import fit

HEAD, SCALE = "head.weight", "head.scale"
GRADIENT_LIMIT = 10.0
RESNET_SCALE = 20.0  # Where the authors start ResNet-18's scale. Their small CNN's starts at 1.


def move_head(head: Tensor, means: Tensor, counts: Tensor, inertia: float) -> Tensor:
    """Move each row towards the count-weighted mean of `means` [clients, classes, dim]."""
    targets = F.normalize((counts[..., None] * means).sum(0), dim=1)
    moved = F.normalize(inertia * head + (1 - inertia) * targets, dim=1)
    return torch.where(counts.sum(0)[:, None] > 0, moved, head)


class FedNHLearner(FedAvgLearner):
    def train(self, weights: Mapping[str, float]) -> dict[str, float]:
        trained = [p for name, p in self.network.named_parameters() if name != HEAD]
        examples = self.data.train
        settings = self.training()
        return fit(
            self.network,
            examples,
            settings,
            self.declared_losses(),
            weights,
            trained,
            GRADIENT_LIMIT,
        ).metrics

    def upload(self) -> Tensors:
        features = F.normalize(embed(self.network, self.data.train.inputs)[0], dim=1)
        sums, counts = class_sums(features, self.data.train.labels, self.num_classes)
        means, counts = shareable_means(sums, counts, self.shareable)
        # The head is frozen here, so its place carries the class means.
        return super().upload() | {HEAD: F.normalize(means, dim=1), "counts": counts}

    @staticmethod
    def pooling(name: str) -> Pooled:
        return {HEAD: Pooled.MEAN_BY_COUNT, "counts": Pooled.SUM}.get(name, Pooled.MEAN)


class FedNH(FedAvg):
    options: FedNHOptions
    learner = FedNHLearner

    shares_weights = True
    shares_class_statistics = True
    cosine_head = True
    summable = True

    def initial_state(self) -> Tensors:
        state = super().initial_state()
        head = F.normalize(torch.nn.init.orthogonal_(state[HEAD].clone()), dim=1)
        scale = self.options.scale or (RESNET_SCALE if "resnet18" in self.blueprint.name else 1.0)
        return state | {HEAD: head, SCALE: torch.tensor(scale)}

    def upload_template(self) -> Tensors:
        return self.state | {"counts": torch.zeros(self.num_classes, dtype=torch.int64)}

    def check_upload(self, update: Update) -> None:
        check_counts(update, self.progress.classes)

    def aggregate(self, state: Tensors, updates: Sequence[Update]) -> Tensors:
        uploads = [update.tensors for update in updates]
        average = weighted_average([{k: u[k] for k in state} for u in uploads], [1] * len(uploads))
        means, counts = (torch.stack([u[key] for u in uploads]) for key in (HEAD, "counts"))
        return average | {HEAD: move_head(state[HEAD], means, counts, self.options.inertia)}
