"""One step of gradient descent, as a function of tensors."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedsap_app.common.errors import InputError
from fedsap_app.common.tensors import Tensors
from fedsap_app.config.schema import TrainSettings
from fedsap_app.execution.optimizers import OPTIMIZERS
from fedsap_app.execution.small_maps import LiveTaps

Parts = Sequence[Tensor]  # Those of a batch, with all that is random about it.
Output = tuple[Tensor, Tensor]  # The unweighted terms as one tensor, and the features.


@dataclass(frozen=True)
class Objective:
    """`function` gives a batch's unweighted terms by name, and its features.

    Objectives of one `kind` are the same function of the batch, `trained` and `others`, for any
    client and round. None promises nothing.
    """

    function: Callable[[Parts], tuple[Tensors, Tensor]]
    trained: Sequence[Tensor]
    others: Sequence[Tensor]  # All else that it changes and, if it has a kind, that it reads.
    kind: Hashable | None = None

    @classmethod
    def over(
        cls, function: Callable[[Parts], tuple[Tensors, Tensor]], *modules: nn.Module
    ) -> "Objective":
        """One that trains all of these modules."""
        every = nn.ModuleList(modules)
        return cls(function, list(every.parameters()), list(every.buffers()))


class Step:
    """Descends Σ weights[name] · term, with moments from zero and gradients clipped to `clip`.

    A term of weight zero is measured but takes no part in the gradient.
    """

    def __init__(
        self,
        objective: Objective,
        settings: TrainSettings,
        weights: Mapping[str, float],
        clip: float | None = None,
    ) -> None:
        self.objective, self.settings, self.weights, self.clip = objective, settings, weights, clip
        self.optimizer = OPTIMIZERS[settings.optimizer](settings)
        self.names: list[str] = []  # The terms', known after the first batch.
        self.factors: Tensors = {}  # The weights that are not zero.
        self.gradient_norms: Tensors = {}  # Each term's, by the features of the first batch.
        is_linear = settings.optimizer == "sgd" and not (settings.weight_decay or clip)
        is_on_cpu = all(parameter.is_cpu for parameter in objective.trained)
        trims = is_linear and is_on_cpu and objective.kind is not None
        self.live = LiveTaps(objective.trained) if trims else None

    def __call__(self, batch: Parts) -> Output:
        with self.live.in_use() if self.live else nullcontext():
            terms, features = self.objective.function(batch)
        if not self.names:
            self._meet(terms, features)
        active = [factor * terms[name] for name, factor in self.factors.items()]
        # A frozen encoder without an adapter has no parameters.
        if trained := [*self.objective.trained, *(self.live.views.values() if self.live else ())]:
            sum(active[1:], active[0]).sum().backward(inputs=trained)
            if self.clip:
                nn.utils.clip_grad_norm_(trained, self.clip)
            self.optimizer.step(trained)
        return torch.stack([term.detach() for term in terms.values()]), features.detach()

    def tensors(self) -> list[Tensor]:
        """After the first batch: all that a further step depends on, but for its batch."""
        optimizer, objective = self.optimizer, self.objective
        moments = [m for each in optimizer.moments.values() for m in each if m is not None]
        if not isinstance(optimizer.lr, Tensor):
            optimizer.lr = torch.full((), optimizer.lr, device=objective.trained[0].device)
        every = [*objective.trained, *objective.others, *moments, *self.factors.values()]
        return [tensor.detach() for tensor in (*every, optimizer.lr)]

    @property
    def kind(self) -> Hashable:
        """Steps of one kind do the same with their `tensors`."""
        settings = self.settings.model_dump_json(exclude={"lr", "epochs", "schedule"})
        forms = tuple((each.shape, each.dtype, each.device) for each in self.tensors())
        return self.objective.kind, settings, self.clip, (*self.names,), (*self.factors,), forms

    def _meet(self, terms: Tensors, features: Tensor) -> None:
        for name, term in terms.items():
            if name not in self.weights:
                raise InputError(
                    f"The loss term {name!r} has no weight. Return one from the method's "
                    "loss_weights."
                )
            self.names.append(name)
            if self.weights[name]:
                self.factors[name] = term.new_full((), self.weights[name])
            if features.requires_grad and term.requires_grad:
                total = term.sum()
                (slope,) = torch.autograd.grad(
                    total, features, retain_graph=True, allow_unused=True
                )
                if slope is not None:
                    self.gradient_norms[name] = slope.flatten(-2).norm(dim=-1)
