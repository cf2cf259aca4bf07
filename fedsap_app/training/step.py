"""One step of gradient descent, and the check of a faster way against plain PyTorch."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from fedsap_app.common.errors import InputError
from fedsap_app.common.tensors import Tensors
from fedsap_app.config.keys import TrainSettings
from fedsap_app.models.small_maps import LiveTaps

TOLERANCE = 0.02  # Of the norm. A GPU's sums come in no fixed order, and bf16 rounds coarsely.

given_up: set[str] = set()  # For the rest of this process.
pending_warnings: list[str] = []  # What the client has yet to put in the log.
BatchTensors = Sequence[Tensor]  # Those of a batch, with all that is random about it.
Output = tuple[Tensor, Tensor]  # The unweighted terms as one tensor, and the features.


def agree(ours: Sequence[Tensor], plain: Sequence[Tensor]) -> bool:
    """NaN in the plain result is no fault of the fast path's."""
    if not plain:
        return True
    found, wanted = (torch.cat([part.flatten().float() for part in each]) for each in (ours, plain))
    limit = TOLERANCE * wanted.norm()
    return bool((found - wanted).norm() <= limit or not limit.isfinite())


def give_up(path: str, error: Exception | None = None) -> None:
    reason = str(error).strip().partition("\n")[0] if error else "it gave other numbers"
    given_up.add(path)
    pending_warnings.append(
        f"Training goes on in plain PyTorch, since {path} failed a check: {reason}."
    )


class SGD:
    def __init__(self, settings: TrainSettings) -> None:
        self.settings = settings
        self.lr: float | Tensor = settings.lr
        self.moments: dict[Tensor, list[Any]] = {}

    def moments_of(self, parameter: Tensor) -> list[Any]:
        if parameter not in self.moments:
            self.moments[parameter] = self._start(parameter)
        return self.moments[parameter]

    @torch.no_grad()
    def step(self, trained: Sequence[Tensor]) -> None:
        """Move the parameters that have a gradient, and clear it."""
        common = {"lr": self.lr, "weight_decay": self.settings.weight_decay, "maximize": False}
        moving = [parameter for parameter in trained if parameter.grad is not None]
        for fused in True, False:
            if part := [parameter for parameter in moving if _is_dense(parameter) == fused]:
                moments = map(list, zip(*map(self.moments_of, part), strict=True))
                gradients = [parameter.grad for parameter in part]
                self._move(part, gradients, *moments, fused=fused, foreach=False, **common)
        for parameter in moving:
            parameter.grad = None

    def _start(self, parameter: Tensor) -> list[Any]:
        return [torch.zeros_like(parameter) if self.settings.momentum else None]

    def _move(self, *tensors: Any, **common: Any) -> None:
        momentum = self.settings.momentum
        sgd(*tensors, momentum=momentum, dampening=0.0, nesterov=False, **common)


def _is_dense(tensor: Tensor) -> bool:
    """Whether a tensor has no gaps, which the fused kernels cannot take."""
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)


class AdamW(SGD):
    def _start(self, parameter: Tensor) -> list[Any]:
        steps = torch.zeros((), device=parameter.device)
        return [torch.zeros_like(parameter), torch.zeros_like(parameter), steps]

    def _move(self, *tensors: Any, **common: Any) -> None:
        common |= {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}
        parameters, gradients, means, squares, steps = tensors
        adamw(parameters, gradients, means, squares, [], steps, **common)


OPTIMIZERS = {"sgd": SGD, "adamw": AdamW}


@dataclass(frozen=True)
class Objective:
    """What a step minimises. `function` gives a batch's unweighted terms by name, and its features.

    Objectives of one `kind` are the same function of the batch, `trained` and `others`, for any
    client and round. None promises nothing.
    """

    function: Callable[[BatchTensors], tuple[Tensors, Tensor]]
    trained: Sequence[Tensor]
    others: Sequence[Tensor]  # All else that it changes and, if it has a kind, that it reads.
    kind: Hashable | None = None

    @classmethod
    def over(
        cls, function: Callable[[BatchTensors], tuple[Tensors, Tensor]], *modules: nn.Module
    ) -> "Objective":
        """Return an objective that trains all of these modules."""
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
        self.objective = objective
        self.settings = settings
        self.weights = weights
        self.clip = clip
        self.optimizer = OPTIMIZERS[settings.optimizer](settings)
        self.names: list[str] = []  # The terms', known after the first batch.
        self.factors: Tensors = {}  # The weights that are not zero.
        self.gradient_norms: Tensors = {}  # Each term's, by the features of the first batch.
        is_linear = settings.optimizer == "sgd" and not (settings.weight_decay or clip)
        is_on_cpu = all(parameter.is_cpu for parameter in objective.trained)
        trims = is_linear and is_on_cpu and objective.kind is not None
        self.live = LiveTaps(objective.trained) if trims else None

    def __call__(self, batch: BatchTensors) -> Output:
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
        """Return all that a further step depends on besides its batch, once the first is done."""
        optimizer = self.optimizer
        objective = self.objective
        moments = [m for each in optimizer.moments.values() for m in each if m is not None]
        if not isinstance(optimizer.lr, Tensor):
            optimizer.lr = torch.full((), optimizer.lr, device=objective.trained[0].device)
        every = [*objective.trained, *objective.others, *moments, *self.factors.values()]
        return [tensor.detach() for tensor in (*every, optimizer.lr)]

    @property
    def kind(self) -> Hashable:
        """A key that is equal for steps that do the same with their `tensors`."""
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
