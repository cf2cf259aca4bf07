"""A wide linear layer whose products go through oneDNN, as PyTorch's convolutions do.

PyTorch gives matrix products to MKL, which leaves AVX-512 unused on AMD's processors, and is slow
at the thin product that makes a small batch's weight gradient.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import cpu, mkldnn


class WideLinear(nn.Linear):
    """An `nn.Linear` within rounding, and just that except in training on an x86 CPU."""

    def forward(self, inputs: Tensor) -> Tensor:
        if not (self.training and _suits_onednn(inputs)):
            return super().forward(inputs)
        outputs: Tensor = _Affine.apply(inputs, self.weight, self.bias)
        return outputs


def _suits_onednn(inputs: Tensor) -> bool:
    return (
        inputs.is_cpu
        and inputs.dtype == torch.float32
        and mkldnn.is_available()
        and cpu.get_cpu_capability().startswith("AVX")
        and not torch._C._are_functorch_transforms_active()  # A plug-in may use `torch.func`.
    )


class _Affine(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(inputs, weight)
        return _linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, slopes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        inputs, weight = context.saved_tensors
        if torch.is_grad_enabled():  # A gradient of this gradient is wanted.
            return slopes @ weight, slopes.T @ inputs, slopes.sum(0)
        return _linear(slopes, weight.T), _linear(slopes.T, inputs.T), slopes.sum(0)


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, by the operator that `torch.compile` emits for it."""
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs
