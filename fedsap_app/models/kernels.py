"""Which of `cnn-wide`'s own kernels beat PyTorch's on this processor."""

from collections.abc import Mapping

import torch
from torch import nn

from fedsap_app.models.dense import WideLinear
from fedsap_app.models.winograd import WinogradConv2d


def second_convolution(inputs: int, outputs: int) -> nn.Conv2d:
    """Winograd's algorithm loses to AMD's AVX-512, and is unmeasured beyond x86."""
    widest = torch.backends.cpu.get_cpu_capability()
    if widest == "AVX2" or (widest == "AVX512" and _maker() == "Intel"):
        return WinogradConv2d(inputs, outputs)
    return nn.Conv2d(inputs, outputs, 5)


def wide_linear() -> type[nn.Linear]:
    """On Intel's processors, PyTorch's own choice of MKL is the faster."""
    return WideLinear if _maker() == "AMD" else nn.Linear


def _maker() -> str:
    """Empty with the older PyTorch releases, which do not say."""
    described: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return str(described.get("cpu_name", "")).partition(" ")[0]
