"""Permutation tests between two samples of images, and their findings in words."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.data.table import Pixels

FALSE_ALARMS = 0.01  # The chance of one, over all the tests together.
PERMUTATIONS = 2999
# With many images, every trifle is significant. A change must also be this large:
LEAST_SHIFT, LEAST_SHARE, LEAST_SEPARATION = 0.3, 0.05, 0.002
LOOKS = (
    ("brightness", "darker", "brighter"),
    ("contrast", "lower in contrast", "higher in contrast"),
    ("fine detail", "more blurred", "sharper or noisier"),
    ("colourfulness", "paler", "more colourful"),
    ("share of red", "bluer", "redder"),
)


class Sample(NamedTuple):
    """A row for each image. No two are of one group."""

    features: Tensor
    calls: Tensor  # [images, classes]
    is_unknown: Tensor
    looks: Tensor  # [images, LOOKS], NaN where the file is gone.


class Change(NamedTuple):
    kind: str  # `features`, `classes`, `unknown`, or one of the `LOOKS`.
    text: str


def looks_of(pixels: Pixels) -> list[float]:
    """All but the first are relative, so that dimming an image changes only that."""
    values = pixels.astype(np.float32) + 1
    grey, light = values.mean(2), float(values.mean())
    edges = np.abs(np.diff(grey, 2, axis=0)).mean() + np.abs(np.diff(grey, 2, axis=1)).mean()
    colour, red = np.ptp(values, axis=2).mean(), values[..., 0].mean() / values[..., -1].mean()
    return [light, grey.std() / light, edges / (grey.std() + 1), colour / light, red / (1 + red)]


def changes_between(earlier: Sample, new: Sample, classes: Sequence[str]) -> list[Change]:
    found = [*_looks(earlier.looks, new.looks)]
    before, now = earlier.calls.double().mean(0), new.calls.double().mean(0)
    for label in _moved(earlier.calls, new.calls):
        if abs(now[label] - before[label]) >= LEAST_SHARE:
            text = f"{now[label]:.0%} are named {classes[label]}, where it was {before[label]:.0%}."
            found.append(Change("classes", text))
    were, are = (float(each.is_unknown.double().mean()) for each in (earlier, new))
    if are - were >= LEAST_SHARE and _moved(earlier.is_unknown[:, None], new.is_unknown[:, None]):
        text = f"{are:.0%} are far from every known class, where it was {were:.0%}."
        found.append(Change("unknown", text))
    if _features_differ(earlier.features, new.features):
        text = "To the model they look different, so its scores may no longer hold."
        found.append(Change("features", text))
    return found


def _looks(earlier: Tensor, new: Tensor) -> Iterator[Change]:
    both = torch.cat([earlier, new]).round(decimals=4).T.contiguous()
    ordered = both.sort().values
    ranks = (torch.searchsorted(ordered, both) + torch.searchsorted(ordered, both, right=True)).T
    old, young = ranks.double().split([len(earlier), len(new)])
    shifts = (young.mean(0) - old.mean(0)) / ranks.double().std(0).clamp(min=1e-9)
    for look in _moved(old, young):
        ratio = float(new[:, look].median() / earlier[:, look].median().clamp(min=1e-6))
        if abs(shifts[look]) >= LEAST_SHIFT and abs(ratio - 1) >= LEAST_SHARE:
            name, *words = LOOKS[look]
            size = f": their {name} is {ratio:.0%} of what it was" * (0 < ratio < 100)
            yield Change(name, f"They are {words[int(shifts[look] > 0)]}{size}.")


def _contrasts(earlier: int, new: int) -> Tensor:
    """[1 + PERMUTATIONS, images]: weights for a difference of means. The first row is true."""
    true = torch.tensor([-1 / earlier] * earlier + [1 / new] * new, dtype=torch.float64)
    random = torch.Generator().manual_seed(0)
    orders = torch.rand(PERMUTATIONS, len(true), generator=random).argsort(1)
    return torch.cat([true[None], true[orders]])


def _is_rare(observed: Tensor, shuffled: Tensor) -> Tensor:
    """There are four families of tests, and each gets a quarter of the false alarms."""
    as_large = (shuffled[:, None] >= observed - 1e-12).sum(0)
    return (1 + as_large) / (1 + len(shuffled)) <= FALSE_ALARMS / 4


def _moved(earlier: Tensor, new: Tensor) -> list[int]:
    """The columns whose mean has moved further than any column's does by chance."""
    both = torch.cat([earlier, new]).double()
    scaled = (both - both.mean(0)) / both.std(0).clamp(min=1e-9)
    moves = (_contrasts(len(earlier), len(new)) @ scaled).abs()
    return _is_rare(moves[0], moves[1:].amax(1)).nonzero().flatten().tolist()


def _features_differ(earlier: Tensor, new: Tensor) -> bool:
    """By the maximum mean discrepancy (Gretton et al. 2012), with a Gaussian kernel."""
    both = F.normalize(torch.cat([earlier, new]), dim=1)
    squares = torch.cdist(both, both).square()
    kernel = (-squares / squares.median().clamp(min=1e-9)).exp()
    contrasts = _contrasts(len(earlier), len(new)).float()
    gaps = (contrasts @ kernel * contrasts).sum(1)
    return bool(_is_rare(gaps[:1], gaps[1:]) and gaps[0] - gaps[1:].mean() >= LEAST_SEPARATION)
