"""Convolutions over maps of a few pixels, as matrix products.

A ResNet that is given 32 pixels ends on maps of one or two, where most of a kernel sees only
padding. Leaving that out gives the same numbers, up to rounding, in far less of a CPU's time.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LARGEST_SIDE = 2  # Of the output. On larger maps the library's convolution is as fast.


class SmallMapConv2d(nn.Conv2d):
    """Its weights keep their usual names and form."""

    def forward(self, maps: Tensor) -> Tensor:
        axes = zip(maps.shape[-2:], self.kernel_size, self.stride, self.padding, strict=True)
        if maps.device.type != "cpu" or maps.ndim != 4 or torch.compiler.is_compiling():
            return super().forward(maps)
        (height, rows), (width, columns) = (_live_taps(*axis) for axis in axes)
        if not 0 < min(height, width) <= max(height, width) <= LARGEST_SIDE:
            return super().forward(maps)
        (down, across), (above, left) = self.stride, map(int, self.padding)
        padded = F.pad(maps.permute(0, 2, 3, 1), (0, 0, left, left, above, above))
        patches = [
            padded[:, y * down :][:, rows, x * across :][:, :, columns].flatten(1)
            for y in range(height)
            for x in range(width)
        ]
        weight = self.weight.permute(0, 2, 3, 1)[:, rows, columns].flatten(1)
        products = F.linear(torch.stack(patches, 1), weight, self.bias)
        return products.unflatten(1, (height, width)).permute(0, 3, 1, 2)


@cache
def _live_taps(side: int, kernel: int, stride: int, padding: int) -> tuple[int, slice]:
    """Along one axis: the output's length, and the part of the kernel that ever meets a pixel."""
    outputs = (side + 2 * padding - kernel) // stride + 1
    return outputs, slice(max(0, padding - (outputs - 1) * stride), min(kernel, padding + side))


def skip_padding(module: nn.Module) -> None:
    """Let every ordinary, padded convolution in `module` do so where its output is small."""
    for each in module.modules():
        if type(each) is not nn.Conv2d or isinstance(each.padding, str) or not any(each.padding):
            continue
        if (each.groups, each.dilation, each.padding_mode) == (1, (1, 1), "zeros"):
            each.__class__ = SmallMapConv2d
