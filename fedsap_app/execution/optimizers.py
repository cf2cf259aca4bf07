"""torch's optimisers in their functional form, with moments that start from zero.

torch's classes import its compiler on first use. That costs 1.6 seconds and 160 MB in every worker
and every run of a comparison, where an inline run otherwise starts in under three seconds.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from fedsap_app.config.schema import TrainSettings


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
    """The fused kernels cannot take a view with gaps."""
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
