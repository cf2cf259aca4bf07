"""Which parts of an image spoke for a model's answer.

A model with part prototypes says how well each patch matches them. Any other is shown the image
through random masks. These are those of RISE (Petsiuk et al. 2018), and a ridge regression reads
the result. Covering one small part at a time shows little, since a transformer hardly notices it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.classifier.site_images import SiteImages, labels_text, nearest
from fedsap_app.classifier.stored_model import BATCH, StoredModel
from fedsap_app.common.errors import InputError
from fedsap_app.data.pixels import decode_frames
from fedsap_app.data.table import TRAIN, Pixels
from fedsap_app.models.network import as_input
from fedsap_app.prototypes.parts import USUAL_MATCH

MASKS, SHOWN_SHARE = 256, 0.35
MASK_CELLS, MAP_CELLS = 6, 12  # Across the image.
NEIGHBOURS, SHOWN_SIDE = 4, 336


@dataclass(frozen=True)
class Neighbour:
    path: str
    label: str
    pixels: Pixels


@dataclass(frozen=True)
class Explanation:
    """Why a model gave an image its answer.

    `evidence` [height, width] is above 0 where the image speaks for `label`.
    """

    path: Path
    frame: int | None  # From 1, in a file with several: the one that speaks most for the label.
    label: str
    confidence: float
    is_named: bool  # Whether the model gives the image that label.
    pixels: Pixels
    evidence: np.ndarray
    neighbours: list[Neighbour]  # The most similar training images, if they are at hand.

    @property
    def verdict(self) -> str:
        answer = "the answer" if self.is_named else "not the answer"
        return f"{answer}, {self.confidence:.0%} likely"


def explain(
    folder: str | Path,
    image: str | Path,
    label: str | None = None,
    device: str = "auto",
    trust: str | None = None,
) -> Explanation:
    """Why the model in `folder` gives `image` its answer, or the class `label`.

    Raises `InputError` if the image cannot be read, or the model has no such class.

        explain("runs/first/clients/north", "new-photos/17.jpg").evidence
    """
    return explain_with(StoredModel(folder, None, device, trust), Path(image).expanduser(), label)


def explain_with(model: StoredModel, path: Path, label: str | None) -> Explanation:
    card = model.card
    asked = None if label is None else card.number_of(label)
    frames = [pixels for pixels, _ in decode_frames(path, card.blueprint.shape, card.rendering)]
    outputs = model.of_pixels(frames)
    shares = model.task.probabilities(outputs.scores)
    leading = (shares + model.readout.calls(shares)).amax(0).argmax()
    number = int(leading) if asked is None else asked
    frame = int(shares[:, number].argmax())
    ((shown, _),) = decode_frames(path, (SHOWN_SIDE, SHOWN_SIDE, 3), card.rendering, [frame])
    return Explanation(
        path=path,
        frame=frame + 1 if len(frames) > 1 else None,
        label=card.classes[number],
        confidence=float(shares[frame, number]),
        is_named=bool(model.readout.calls(shares)[frame, number]),
        pixels=shown,
        evidence=evidence_for(model, frames[frame], number),
        neighbours=_neighbours(model, outputs.features[frame]),
    )


def log_odds(model: StoredModel, scores: Tensor, number: int) -> Tensor:
    """Return one class's log odds [images].

    Unlike a probability near 1, they still show what an image loses.
    """
    own, rivals = _own_and_rivals(model, scores, number)
    return own - rivals.logsumexp(1)


def _own_and_rivals(model: StoredModel, scores: Tensor, number: int) -> tuple[Tensor, Tensor]:
    """Split scores [rows, outputs] into one class's and those of its rivals."""
    task = model.task
    output = int(task.of_classes(torch.arange(scores.shape[1]))[number])
    question, option = divmod(output, task.options(scores).shape[2])
    options = task.options(scores)[:, question].clamp(min=-1e4)
    rest = options.index_fill(1, torch.tensor(option, device=scores.device), -torch.inf)
    return options[:, option], rest


@torch.no_grad()
def evidence_for(model: StoredModel, pixels: Pixels, number: int) -> np.ndarray:
    """Return a map [height, width] of evidence, from the parts' matches or else from masks."""
    image = as_input(torch.from_numpy(pixels[None].copy()).to(model.device))
    parts = model.pipeline.parts
    if parts and parts.counts.numel():
        cells = _by_parts(model, parts.matches(model.pipeline.tokens(image))[0].cpu(), number)
    else:
        cells = _by_masks(model, image, number)
    side = math.isqrt(len(cells))
    grid = cells.view(1, 1, side, side)
    return F.interpolate(grid, pixels.shape[:2], mode="bilinear")[0, 0].numpy()


def _by_parts(model: StoredModel, matches: Tensor, number: int) -> Tensor:
    """Return each patch's match to the class's part, less that to another's.

    Weak matches count as 0.
    """
    strong = (matches - USUAL_MATCH / 2).clamp(min=0)
    own, rivals = _own_and_rivals(model, strong, number)
    return own - rivals.amax(1).clamp(min=0)


def _by_masks(model: StoredModel, image: Tensor, number: int) -> Tensor:
    """Estimate each cell's evidence from random masks.

    It only runs the model forwards, so it holds for any architecture.
    """
    plain = image.mean((2, 3), keepdim=True)
    odds = []
    cells = []
    for masks in _masks(*image.shape[2:]):
        scores = model.classifier(*model.pipeline.embed(plain.lerp(image, masks.to(image))))
        odds.append(log_odds(model, scores, number).cpu())
        cells.append(F.adaptive_avg_pool2d(masks, MAP_CELLS).flatten(1))
    shown, found = (each - each.mean(0) for each in (torch.cat(cells), torch.cat(odds)))
    ridge = shown.square().sum(1).mean() * torch.eye(MAP_CELLS**2)
    weights: Tensor = torch.linalg.solve(shown.T @ shown + ridge, shown.T @ found)
    return weights


def _masks(height: int, width: int) -> Iterator[Tensor]:
    """Batches [masks, 1, height, width] of soft patches, the same at every call."""
    random = torch.Generator().manual_seed(0)
    steps = [n // MASK_CELLS + 1 for n in (height, width)]
    for _ in range(MASKS // BATCH):
        coarse = (
            torch.rand(BATCH, 1, MASK_CELLS + 1, MASK_CELLS + 1, generator=random) < SHOWN_SHARE
        )
        fine = F.interpolate(coarse.float(), (height + steps[0], width + steps[1]), mode="bilinear")
        tops, lefts = (torch.randint(step, (BATCH,), generator=random) for step in steps)
        pairs = zip(fine, tops, lefts, strict=True)
        yield torch.stack([each[:, y : y + height, x : x + width] for each, y, x in pairs])


def _neighbours(model: StoredModel, features: Tensor) -> list[Neighbour]:
    if not (site := SiteImages.of(model)):
        return []
    rows = site.images.rows_in(TRAIN).tolist()
    try:
        places = nearest(features[None], site.outputs(rows).features, NEIGHBOURS)[0]
    except InputError:  # Neither the files nor their features are left.
        return []
    marks = model.task.marks(site.targets(), len(model.card.classes))
    return [
        Neighbour(site.name(row), labels_text(model, marks[row]), pixels)
        for row in (rows[place] for place in places)
        if (pixels := site.pixels(row, (SHOWN_SIDE // 2, SHOWN_SIDE // 2, 3))) is not None
    ]
