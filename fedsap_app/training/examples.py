"""A client's images as what its network takes: pixels, or what a frozen encoder makes of them."""

import hashlib
import math
import os
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from fedsap_app.common.machine import count_cores, total_memory
from fedsap_app.common.tensors import Inputs, Stream, selected
from fedsap_app.config.keys import DataSettings
from fedsap_app.data.cache import cache_root
from fedsap_app.data.pixels import cached, decode_rows, load_pixels
from fedsap_app.data.table import TRAIN, UNLABELLED, ImageTable
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.front import Front, embed, precision_on
from fedsap_app.models.network import Network, as_input
from fedsap_app.models.tuning import TunedThroughParts
from fedsap_app.models.weights import Weights
from fedsap_app.prototypes.adaptation import Samples
from fedsap_app.prototypes.parts import BEST_PATCHES, SUMMARIES
from fedsap_app.prototypes.stand_ins import StandIns
from fedsap_app.training.tasks import LearningTask, task_of

BYTES_PER_BATCH = 10**9  # At most, for the activations of a large encoder.
IMAGES_AT_ONCE = 32
RESIDENT_GB = DataSettings().resident_gb
Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Patches:
    """The tokens of a client's images. They are large, so they are read a batch at a time."""

    images: ImageTable
    blueprint: Blueprint
    weights: Weights | None
    device: torch.device
    cores: int | None = None

    def rows(self, split: int) -> Tensor:
        return torch.from_numpy(self.images.rows_in(split))

    def batches(self, rows: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yield each batch's place among `rows`, and its tokens. No rows give one empty batch."""
        for start in range(0, max(len(rows), 1), IMAGES_AT_ONCE):
            places = slice(start, start + IMAGES_AT_ONCE)
            some = self.images.subset(rows[places].tolist())
            tokens, _ = _encoded(some, self.blueprint, self.weights, self.device, self.cores)
            yield places, tokens.to(self.device).float()


@dataclass(frozen=True)
class TunedPatches:
    """The tokens of a client's training images, as an encoder with adapters gives them."""

    encoder: TunedThroughParts
    inputs: Inputs

    def rows(self, split: int) -> Tensor:
        assert split == TRAIN
        return torch.arange(len(self.inputs))

    @torch.no_grad()
    def batches(self, rows: Tensor) -> Iterator[tuple[slice, Tensor]]:
        if not len(rows):
            shape = 0, SUMMARIES + BEST_PATCHES, self.encoder.blueprint.token_dim
            yield slice(0), torch.zeros(shape, device=self.inputs.device)
        for start in range(0, len(rows), IMAGES_AT_ONCE):
            places = slice(start, start + IMAGES_AT_ONCE)
            yield places, self.encoder.tokens(as_input(self.inputs[rows[places]]))


def load_inputs(
    images: ImageTable,
    blueprint: Blueprint,
    weights: Weights | None,
    device: torch.device,
    cores: int | None = None,
    progress: Progress | None = None,
    resident_gb: float = RESIDENT_GB,
) -> tuple[Inputs, int]:
    """A client's inputs on the CPU, and how many images the encoder had to compute.

    Pixels or activations of over `resident_gb` only go into the cache, and come as a `Stream`.
    So do patches, where `Patches` finds them.
    """

    def load(some: ImageTable, keep: bool, progress: Progress | None = None) -> tuple[Tensor, int]:
        if blueprint.is_precomputed:
            return _encoded(some, blueprint, weights, device, cores, progress, keep)
        pixels = load_pixels(some, blueprint.shape, cores or _usable_cores(), keep)
        return torch.from_numpy(pixels), 0

    shape = blueprint.input_shape
    size = len(images) * math.prod(shape) * (4 if blueprint.is_precomputed else 1)
    streams = len(shape) > 1 and size > resident_gb * 1e9
    inputs, count = load(images, not (streams or blueprint.patches), progress)
    if streams:
        return Stream(
            lambda rows: load(images.subset(rows), True)[0], torch.arange(len(images))
        ), count
    return torch.zeros(len(images), 0) if blueprint.patches else inputs, count


def _usable_cores() -> int:
    return max(1, min(count_cores(), total_memory() // BYTES_PER_BATCH // 2))


def _encoded(
    images: ImageTable,
    blueprint: Blueprint,
    weights: Weights | None,
    device: torch.device,
    cores: int | None,
    progress: Progress | None = None,
    keep: bool = True,
) -> tuple[Tensor, int]:
    """Encode the images, through the cache.

    Each core decodes and encodes batches of its own, so their number changes no result.
    """
    assert weights is not None
    encoded: list[int] = []
    loading = threading.Lock()

    def encode(positions: Sequence[int]) -> np.ndarray:
        pixels = torch.from_numpy(decode_rows(images, positions, blueprint.shape))
        with loading:
            front = _front(blueprint, weights, device)
        # On a GPU the batches take turns, while the other cores decode.
        with torch.inference_mode(), loading if device.type == "cuda" else nullcontext():
            features: Tensor = front(as_input(pixels.to(device)))
        encoded.append(len(positions))
        return (features.half() if blueprint.patches else features).cpu().numpy()

    parts = {"name", "shape", "mean", "std", "weights_digest", "means_tokens"}
    recipe = blueprint.model_dump_json(include=parts)
    recipe += f"{blueprint.tuning.blocks} blocks early" if blueprint.tuning else ""
    recipe += " with summaries" if blueprint.tuning and blueprint.has_parts else ""
    recipe += precision_on(blueprint, device)
    shape = blueprint.input_shape
    dtype = np.float16 if blueprint.patches else np.float32
    if blueprint.patches:
        recipe += " with patches"
        shape = SUMMARIES + blueprint.patches, blueprint.backbone_dim or 0
    cache = f"features-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}"
    cores = cores or _usable_cores()
    turn = _whole_machine(device)
    progress = progress or (lambda done, total: None)
    features = cached(images, cache, shape, dtype, encode, cores, turn, progress, keep)
    return torch.from_numpy(features), sum(encoded)


@contextmanager
def _whole_machine(device: torch.device) -> Iterator[None]:
    """Take all cores for encoding.

    A simulation's workers take turns, so that a large site is not left with a single core.
    """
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


@dataclass(frozen=True)
class Examples:
    """One split of a client's images as its network takes them, with their labels and groups."""

    inputs: Inputs
    labels: Tensor  # Class numbers [images], or with several labels, marks [images, labels].
    group_numbers: Tensor | None = None  # None makes each image a group of its own.
    unit_numbers: Tensor | None = None  # As `ImageTable.units`; None likewise.

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def groups(self) -> Tensor:
        """Each image's group. They stay on the CPU, since only counting and scoring use them."""
        return torch.arange(len(self)) if self.group_numbers is None else self.group_numbers

    @property
    def units(self) -> Tensor:
        """The groups as the source names them, which copies do not join."""
        return torch.arange(len(self)) if self.unit_numbers is None else self.unit_numbers

    @property
    def task(self) -> LearningTask:
        return task_of(self.labels)

    def to(self, device: torch.device) -> "Examples":
        return replace(self, inputs=self.inputs.to(device), labels=self.labels.to(device))


@dataclass(frozen=True)
class ClientData:
    train: Examples
    validation: Examples
    test: Examples
    # Inputs alone. Labels that a benchmark has hidden are not here.
    unlabelled: Inputs = field(default_factory=lambda: torch.empty(0))
    group_counts: Tensor | None = None  # Of each class in `train`, where images have groups.
    stand_ins: StandIns = field(default_factory=StandIns)
    # With `Patches`, the inputs are empty until they are read from those.
    patches: Patches | TunedPatches | None = None

    @classmethod
    def of(
        cls,
        images: ImageTable,
        inputs: Inputs,
        classes: Sequence[str],
        stand_ins: StandIns | None = None,
        patches: Patches | None = None,
    ) -> "ClientData":
        """Label the inputs by the federation's order of class keys."""
        labels = torch.from_numpy(images.targets(classes))
        splits = torch.tensor(images.splits)
        groups, units = (torch.tensor(n, dtype=torch.int64) for n in (images.groups, images.units))
        train, validation, test = (
            Examples(selected(inputs, rows), labels[rows], groups[rows], units[rows])
            for rows in (splits == split for split in range(3))
        )
        outputs = max(train.task.outputs(len(classes)), 1)
        counts = train.task.group_counts(train.labels, train.groups, outputs)
        unlabelled = selected(inputs, splits == UNLABELLED)
        return cls(train, validation, test, unlabelled, counts, stand_ins or StandIns(), patches)

    def storable_features(self, network: Network) -> Tensor:
        """The training images' features, as far as a model that is passed on may hold them."""
        train = self.train
        minimum = self.stand_ins.minimum
        crowds = train.task.crowds(train.labels.cpu(), train.groups, minimum)
        return self.stand_ins.of(embed(network, train.inputs)[0], crowds, train.groups)

    def samples(self, network: Network) -> tuple[Samples, Samples]:
        """Return the samples to fit a classifier to, and those to validate it on, on the CPU."""
        features = self.storable_features(network), embed(network, self.validation.inputs)[0]
        train, validation = (
            Samples(each.cpu(), part.labels.cpu(), part.groups)
            for each, part in zip(features, (self.train, self.validation), strict=True)
        )
        return train, validation

    @property
    def nbytes(self) -> int:
        labelled = self.train, self.validation, self.test
        return sum(part.inputs.nbytes for part in labelled) + self.unlabelled.nbytes

    def to(self, device: torch.device) -> "ClientData":
        parts = {k: part.to(device) for k, part in vars(self).items() if hasattr(part, "to")}
        return replace(self, **parts)


def hidden_labels(images: ImageTable, classes: Sequence[str]) -> Tensor:
    """The truth about the unlabelled images, for scoring guesses; −1 where nobody knows it."""
    return torch.from_numpy(images.targets(classes))[torch.tensor(images.splits) == UNLABELLED]
