"""FedAlignUniform: FedAvg without labels, on the two losses of Wang and Isola 2020.

The other methods without labels build on it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsap_app.classifier.folder import save_encoder
from fedsap_app.common.tensors import Tensors, joined, prefixed, under
from fedsap_app.methods.fedavg import FedAvg, FedAvgLearner
from fedsap_app.methods.options import LabelFreeOptions
from fedsap_app.models.network import Network, as_input, set_head
from fedsap_app.prototypes.discriminant import Moments
from fedsap_app.prototypes.rules import Rules
from fedsap_app.prototypes.views import uniformity_loss, view_alignment_loss
from fedsap_app.results.fitted_model import on_cpu
from fedsap_app.results.measures import Representation
from fedsap_app.results.probes import ProbeOptions, assess
from fedsap_app.results.progress import Profile
from fedsap_app.training.batches import (
    DISTORTION_DRAWS,
    Distortion,
    Draw,
    at_least_two,
    forward,
    into_batches,
    start_training,
)
from fedsap_app.training.examples import ClientData
from fedsap_app.training.loop import execute
from fedsap_app.training.step import Objective, Step


@dataclass(frozen=True)
class Views:
    """Two views of a batch, one after the other along the first dimension."""

    features: Tensor
    projected: Tensor
    unit: Tensor  # `projected`, normalised.


def build_projector(dim: int, options: LabelFreeOptions) -> nn.Module:
    hidden = options.projector or 4 * dim
    return nn.Sequential(
        nn.Linear(dim, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, dim)
    )


class TwoViewLearner(FedAvgLearner):
    def receive(self, shared: Tensors) -> None:
        self.label_free = self.options_of(LabelFreeOptions)
        self.network.encoder.load_state_dict(under("encoder.", shared))
        self.projector = build_projector(self.network.head.in_features, self.label_free)
        self.projector.to(self.device).load_state_dict(under("projector.", shared))

    def view_losses(self, views: Views) -> Tensors:
        """Unweighted terms, as `losses` gives them where there are labels."""
        first, second = views.unit.chunk(2)
        return {
            "view_alignment": view_alignment_loss(first, second),
            "uniformity": (uniformity_loss(first) + uniformity_loss(second)) / 2,
        }

    def train(self, weights: Mapping[str, float]) -> dict[str, float]:
        images = joined(self.data.train.inputs, self.data.unlabelled)
        settings = self.training()
        options = self.label_free
        count = len(images)
        distort = Distortion(options.crop, options.flip, colour=options.colour)
        encoder = self.network.encoder
        projector = self.projector.train()
        start_training(encoder, settings)

        def project(inputs: Tensor) -> tuple[Tensor, Tensor]:
            features = encoder(inputs)
            return features, projector(features)

        def objective(draw: Draw) -> tuple[Tensors, Tensor]:
            rows, *each_view = at_least_two(draw)
            inputs = distort(as_input(images[rows.repeat(2)]), torch.cat(each_view))
            features, projected = forward(project, inputs, settings)
            views = Views(features, projected, F.normalize(projected, dim=1))
            return self.view_losses(views), features

        epochs = (
            into_batches(
                [torch.randperm(count), *torch.rand(2, count, DISTORTION_DRAWS)],
                settings,
                self.device,
            )
            for _ in range(settings.epochs)
        )
        step = Step(Objective.over(objective, encoder, projector), settings, weights)
        return execute(step, epochs).metrics

    @property
    def size(self) -> int:
        return max(len(self.data.train) + len(self.data.unlabelled), 1)

    def upload(self) -> Tensors:
        return _model_state(self.network, self.projector)

    def classifier(self) -> tuple[Network, Rules]:
        """The encoder under a linear discriminant, fitted to the client's own labelled images."""
        features, _, labels = on_cpu(self.network, self.data.train)
        moments = Moments.of(features, labels, self.num_classes)
        matrix = self.task.fit_common(moments, None)
        matrix[:, -1] += (moments.counts.clamp(min=1) / len(labels)).log()
        set_head(self.network, matrix)
        return super().classifier()

    def assess(self, untrained: Network, pooled: ClientData) -> Representation | None:
        if len(pooled.test) < 2:
            return None
        options = ProbeOptions(
            **self.label_free.model_dump(include=set(ProbeOptions._fields), by_alias=False)
        )
        return assess(self.network, untrained, pooled, options, self.training(), self.projector)

    def snapshot(self) -> Tensors:
        return {}


class FedAlignUniform(FedAvg):
    """Encoder and projector are averaged by each client's images, labelled or not."""

    learner: ClassVar[type[TwoViewLearner]] = TwoViewLearner

    shares_weights = True
    label_free = True
    summable = True

    def initial_state(self) -> Tensors:
        network = self.fresh_network()
        options = self.options_of(LabelFreeOptions)
        return _model_state(network, build_projector(self.feature_dim, options))

    def broadcast(self, state: Tensors) -> Tensors:
        return {k: v for k, v in state.items() if k.startswith(("encoder.", "projector."))}

    def loss_weights(self, server_round: int) -> dict[str, float]:
        return {"view_alignment": 1.0, "uniformity": 1.0}

    def upload_template(self) -> Tensors:
        return self.broadcast(self.state)

    def size_of(self, client: Profile) -> int:
        return max(client.train_images + client.unlabelled_images, 1)

    def conclude(self, state: Tensors) -> dict[str, object]:
        save_encoder(self.folder.path, self.blueprint, self.feature_dim, under("encoder.", state))
        return {}


def _model_state(network: Network, projector: nn.Module) -> Tensors:
    encoder = prefixed("encoder.", network.encoder.state_dict())
    return encoder | prefixed("projector.", projector.state_dict())
