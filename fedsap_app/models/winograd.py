"""A 5×5 convolution with fewer multiplications, for CPUs (Lavin and Gray 2016, F(4×4, 5×5)).

A tile of 4×4 outputs takes 64 products for each pair of channels, where the plain sum takes 400.
Transforming the tiles and the kernels costs some of that back, so it pays only for many channels.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

KERNEL, TILE, SPAN = 5, 4, 8  # A tile of outputs reads SPAN inputs along each side.
POINTS = 0, 1, -1, 2, -2, 0.5, -0.5  # With infinity, where the polynomials are evaluated.
LARGEST_SIDE = 24  # Beyond it, large batches gain nothing.


class WinogradConv2d(nn.Conv2d):
    """An unpadded `nn.Conv2d` within rounding, and just that except in training on a CPU.

    The gain is in the backward pass, which reuses the transformed tiles and kernels.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, KERNEL)

    def forward(self, images: Tensor) -> Tensor:
        batch, channels, height, width = images.shape
        if not (self.training and images.is_cpu and max(height, width) <= LARGEST_SIDE):
            return super().forward(images)
        vertical, horizontal, spread, gather = _transforms(height, width, images.dtype)
        down, across = len(vertical) // SPAN, horizontal.shape[1] // SPAN
        tiles = vertical @ images.permute(2, 3, 0, 1).reshape(height, -1)
        tiles = horizontal.bmm(tiles.view(len(tiles), width, -1))
        tiles = tiles.view(SPAN, down, SPAN, -1).transpose(1, 2).reshape(SPAN**2, -1, channels)
        kernels = spread @ self.weight.permute(2, 3, 0, 1).reshape(KERNEL**2, -1)
        products = tiles.bmm(kernels.view(SPAN**2, -1, channels).mT)
        outputs = (gather @ products.flatten(1)).view(TILE, TILE, down, across, batch, -1)
        outputs = outputs.permute(4, 2, 0, 3, 1, 5).reshape(batch, down * TILE, across * TILE, -1)
        assert self.bias is not None
        outputs = outputs[:, : height - KERNEL + 1, : width - KERNEL + 1] + self.bias
        return outputs.permute(0, 3, 1, 2)


@cache
@torch.inference_mode(False)  # Else a first call in that mode would spoil them for training.
def _transforms(height: int, width: int, dtype: torch.dtype) -> list[Tensor]:
    """Of an image's columns, of each resulting row, of a kernel, and back to a tile of outputs."""
    vertical, kernel, tile = _tiling(height), _evaluation(KERNEL), _evaluation(TILE).T
    horizontal = np.stack([_tiling(width)] * len(vertical))
    matrices = vertical, horizontal, np.kron(kernel, kernel), np.kron(tile, tile)
    return [torch.tensor(matrix, dtype=dtype).contiguous() for matrix in matrices]


def _evaluation(terms: int) -> np.ndarray:
    """From a polynomial's coefficients to its values at the points: [SPAN, terms]."""
    return np.vstack([np.vander(POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _tiling(side: int) -> np.ndarray:
    """Cuts a side into overlapping spans and transforms each: [SPAN · tiles, side].

    Inputs beyond the side count as zero.
    """
    spans = np.stack([np.eye(SPAN, side, at) for at in range(0, side - KERNEL + 1, TILE)])
    return (np.linalg.inv(_evaluation(SPAN)).T @ spans).swapaxes(0, 1).reshape(-1, side)
