"""What a model says of one image file, or of one group of them."""

from dataclasses import dataclass
from pathlib import Path

from fedsap_app.geometry.novelty import KEPT


@dataclass(frozen=True)
class Prediction:
    """For a file that cannot be read, `label` and `confidence` are None and `problem` says why.

    `distance` is to the nearest known class, and `unknown` says that it is past the model's
    threshold. `ranking` holds the `top` likeliest classes, each with its confidence.
    `outside_window` marks an image of over 8 bits on another scale than the training images.

    With several labels, `labels` are those that are present, `label` joins them with `|`, and
    `confidence` is that of the least certain label. For a `group`, `path` is the one of its
    `images` that decided.
    """

    path: Path
    label: str | None
    confidence: float | None
    problem: str | None = None
    distance: float | None = None
    unknown: bool = False
    ranking: tuple[tuple[str, float], ...] = ()
    outside_window: bool = False
    probabilities: tuple[float, ...] = ()  # In the order of the classifier's `classes`.
    labels: tuple[str, ...] = ()
    group: str | None = None
    images: int = 1
    frame: int | None = None  # From 1, in a file with several.


def unknown_note(unknown: int, total: int) -> str:
    """The threshold is itself an estimate, so a share must be clearly above what it allows."""
    from scipy.stats import binom

    text, usual = f"{unknown} of {total} images are far from every known class", 1 - KEPT
    if unknown > 1.5 * usual * total and binom.sf(unknown - 1, total, usual) < 0.01:
        return (
            f"{text}. That is {unknown / total:.0%}, where about {usual:.0%} is usual, so the "
            "images may have changed, and `fedsap drift` says how. --reject leaves labels empty."
        )
    return f"{text}, as about 1 in 20 known images is. --reject leaves their labels empty."
