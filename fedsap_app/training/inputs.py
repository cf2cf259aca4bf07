"""From a client's images to its inputs: pixels, or what a frozen encoder makes of them."""

import hashlib
import os
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from fedsap_app.common.hardware import count_cores, total_memory
from fedsap_app.data.cache import cache_root
from fedsap_app.data.client_images import ClientImages
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.front import Front, precision_on
from fedsap_app.models.network import as_input
from fedsap_app.models.weights import Weights

BYTES_PER_BATCH = 10**9  # At most, for the activations of a large encoder.


def load_inputs(
    images: ClientImages,
    blueprint: Blueprint,
    weights: Weights | None,
    device: torch.device,
    cores: int | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> tuple[Tensor, int]:
    """A client's inputs on the CPU, and how many images the encoder had to compute.

    Each core decodes and encodes batches of its own, so their number changes no result.
    """
    cores = cores or max(1, min(count_cores(), total_memory() // BYTES_PER_BATCH // 2))
    if not blueprint.is_precomputed:
        return torch.from_numpy(images.pixels(blueprint.shape, cores)), 0
    assert weights is not None
    encoded: list[int] = []
    loading = threading.Lock()

    def encode(positions: Sequence[int]) -> np.ndarray:
        pixels = torch.from_numpy(images.decode(positions, blueprint.shape))
        with loading:
            front = _front(blueprint, weights, device)
        # On a GPU the batches take turns, while the other cores decode.
        with torch.inference_mode(), loading if device.type == "cuda" else nullcontext():
            features: Tensor = front(as_input(pixels.to(device)))
        encoded.append(len(positions))
        return features.cpu().numpy()

    parts = {"name", "shape", "mean", "std", "weights_digest", "means_tokens"}
    recipe = blueprint.model_dump_json(include=parts)
    recipe += f"{blueprint.tuning.blocks} blocks early" if blueprint.tuning else ""
    recipe += precision_on(blueprint, device)
    cache = f"features-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}"
    shape, turn = blueprint.input_shape, _whole_machine(device)
    features = images.cached(cache, shape, np.float32, encode, cores, turn, progress)
    return torch.from_numpy(features), sum(encoded)


@contextmanager
def _whole_machine(device: torch.device) -> Iterator[None]:
    """A simulation's workers take turns, so that a large site is not left with a single core."""
    place = f"{socket.gethostname()} {device} {os.environ.get('CUDA_VISIBLE_DEVICES')}"
    threads = torch.get_num_threads()
    with FileLock(cache_root() / f".encoding-{hashlib.sha256(place.encode()).hexdigest()[:8]}"):
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)


@lru_cache(maxsize=1)
def _front(blueprint: Blueprint, weights: Weights, device: torch.device) -> Front:
    front = Front(blueprint, weights, device)
    if blueprint.tuning:  # Its blocks load on first use, which must be in one thread.
        with torch.inference_mode():
            front(as_input(torch.zeros(1, *blueprint.shape, dtype=torch.uint8, device=device)))
    return front
