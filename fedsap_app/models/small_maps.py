"""Convolutions over maps of a few pixels, as matrix products.

A ResNet that is given 32 pixels ends on maps of one or two, where most of a kernel sees only
padding. Leaving that out gives the same numbers, up to rounding, in far less of a CPU's time.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

LARGEST_SIDE = 2  # Of the output. On larger maps the library's convolution is as fast.
FEWEST_WEIGHTS = 10_000  # So it is with smaller layers.


@dataclass(frozen=True)
class Axis:
    """A convolution along the height or the width."""

    pixels: int
    kernel: int
    stride: int
    padding: int

    @property
    def outputs(self) -> int:
        return (self.pixels + 2 * self.padding - self.kernel) // self.stride + 1

    def meetings(self, output: int) -> list[tuple[int, int]]:
        """The taps of the kernel that meet a pixel for this output, each with that pixel."""
        first = output * self.stride - self.padding
        return [(tap, first + tap) for tap in range(self.kernel) if 0 <= first + tap < self.pixels]

    @property
    def live(self) -> slice:
        """The taps that ever do."""
        first = max(0, self.padding - (self.outputs - 1) * self.stride)
        return slice(first, min(self.kernel, self.padding + self.pixels))


Place = tuple[slice, int, slice]  # In a tensor of the form [any, height, width × channels].


@dataclass(frozen=True)
class Plan:
    """A product for each output pixel and row of the kernel, between views that need no copy."""

    size: tuple[int, int]
    products: list[tuple[Place, Place, Place]]  # In the outputs, the maps and the live taps.


@cache
def _plan(down: Axis, across: Axis, inputs: int, outputs: int) -> Plan:
    top, left = down.live.start, across.live.start

    def place(row: int, first: int, count: int, channels: int) -> Place:
        return slice(None), row, slice(first * channels, (first + count) * channels)

    products = [
        (
            place(y, x, 1, outputs),
            place(row, columns[0][1], len(columns), inputs),
            place(tap - top, columns[0][0] - left, len(columns), inputs),
        )
        for y, x in product(range(down.outputs), range(across.outputs))
        if (columns := across.meetings(x))
        for tap, row in down.meetings(y)
    ]
    return Plan((down.outputs, across.outputs), products)


class _Products(torch.autograd.Function):
    """Autograd would give each slice of the kernel a gradient as large as the whole."""

    generate_vmap_rule = True

    @staticmethod
    def forward(maps: Tensor, kernel: Tensor, plan: Plan) -> Tensor:
        outputs = maps.new_zeros(len(maps), plan.size[0], plan.size[1] * len(kernel))
        for output, pixels, taps in plan.products:
            outputs[output].addmm_(maps[pixels], kernel[taps].T)
        return outputs

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, Plan], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.plan = inputs[2]

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, Tensor, None]:
        maps, kernel = ctx.saved_tensors
        of_maps = slope.new_zeros(maps.shape)
        of_kernel = slope.new_zeros(kernel.shape)
        for output, pixels, taps in ctx.plan.products:
            of_maps[pixels].addmm_(slope[output], kernel[taps])
            of_kernel[taps].addmm_(slope[output].T, maps[pixels])
        return of_maps, of_kernel, None


class LiveTaps:
    """Views of the live parts of kernels, which are trained in place of the whole kernels.

    Dead taps then need neither a gradient nor momentum. That is right only under plain SGD, where
    a weight without a gradient stays put, and where a kernel's several uses add up.
    """

    def __init__(self, trained: Sequence[Tensor]) -> None:
        self.trained = set(trained)
        self.views: dict[tuple[Tensor, Axis, Axis], Tensor] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _live_taps.set(self)
        try:
            yield
        finally:
            _live_taps.reset(token)

    def of(self, weight: Tensor, down: Axis, across: Axis) -> Tensor:
        if (weight, down, across) not in self.views:
            view = _live_part(weight.detach(), down, across)
            is_view = view.untyped_storage().data_ptr() == weight.untyped_storage().data_ptr()
            if weight not in self.trained or not is_view:
                return _live_part(weight, down, across)
            self.views[weight, down, across] = view.requires_grad_()
        return self.views[weight, down, across]


_live_taps: ContextVar[LiveTaps | None] = ContextVar("live_taps", default=None)


def _live_part(weight: Tensor, down: Axis, across: Axis) -> Tensor:
    return weight.permute(0, 2, 3, 1)[:, down.live, across.live].flatten(2)


class SmallMapConv2d(nn.Conv2d):
    """A convolution that is fast on maps of a few pixels.

    Its weights keep their usual names and form. It computes in their precision, not in bf16.
    """

    def forward(self, maps: Tensor) -> Tensor:
        if maps.device.type != "cpu" or maps.ndim != 4 or torch.compiler.is_compiling():
            return super().forward(maps)
        down, across = (
            Axis(int(maps.shape[2 + n]), self.kernel_size[n], self.stride[n], int(self.padding[n]))
            for n in range(2)
        )
        if not all(0 < axis.outputs <= LARGEST_SIDE for axis in (down, across)):
            return super().forward(maps)
        live = _live_taps.get()
        kernel = (live.of if live else _live_part)(self.weight, down, across)
        rows = maps.permute(0, 2, 3, 1).flatten(2).to(kernel.dtype)
        plan = _plan(down, across, self.in_channels, self.out_channels)
        outputs: Tensor = _Products.apply(rows, kernel, plan).unflatten(2, (across.outputs, -1))
        return (outputs if self.bias is None else outputs + self.bias).permute(0, 3, 1, 2)


def skip_padding(module: nn.Module) -> None:
    """Let every ordinary convolution in `module` do so where its output is small."""
    for each in module.modules():
        if type(each) is not nn.Conv2d or isinstance(each.padding, str):
            continue
        is_ordinary = (each.groups, each.dilation, each.padding_mode) == (1, (1, 1), "zeros")
        if is_ordinary and each.weight.numel() >= FEWEST_WEIGHTS:
            each.__class__ = SmallMapConv2d
