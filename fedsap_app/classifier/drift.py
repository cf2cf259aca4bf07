"""Whether new images differ from those that a model was tested on, and how."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.classifier.classifier import find_entries
from fedsap_app.classifier.site_images import SiteImages
from fedsap_app.classifier.stored_model import StoredModel
from fedsap_app.common.errors import InputError
from fedsap_app.common.machine import count_cores
from fedsap_app.common.tensors import load_tensors, save_tensors
from fedsap_app.config.keys import DataSettings
from fedsap_app.data.pixels import Shape, decode_rows
from fedsap_app.data.sources.entries import Entry
from fedsap_app.data.sources.tabulating import OpenedFiles, tabulate
from fedsap_app.data.table import TEST, UNLABELLED, VALIDATION, ImageTable, Pixels, file_and_frame
from fedsap_app.results.predictions import Outputs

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
REFERENCE = "held-out.safetensors"  # In a site's state.
FEWEST, ENOUGH, MOST = 10, 100, 1000  # Groups on each side. Of more, a random choice is taken.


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
    """Measure an image's `LOOKS`.

    All but the first are relative, so that dimming an image changes only that.
    """
    values = pixels.astype(np.float32) + 1
    grey = values.mean(2)
    light = float(values.mean())
    edges = np.abs(np.diff(grey, 2, axis=0)).mean() + np.abs(np.diff(grey, 2, axis=1)).mean()
    colour = np.ptp(values, axis=2).mean()
    red = values[..., 0].mean() / values[..., -1].mean()
    return [light, grey.std() / light, edges / (grey.std() + 1), colour / light, red / (1 + red)]


def changes_between(earlier: Sample, new: Sample, classes: Sequence[str]) -> list[Change]:
    found = [*_changed_looks(earlier.looks, new.looks)]
    before = earlier.calls.double().mean(0)
    now = new.calls.double().mean(0)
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


def _changed_looks(earlier: Tensor, new: Tensor) -> Iterator[Change]:
    both = torch.cat([earlier, new]).round(decimals=4).T.contiguous()
    ordered = both.sort().values
    ranks = (torch.searchsorted(ordered, both) + torch.searchsorted(ordered, both, right=True)).T
    old, young = ranks.double().split([len(earlier), len(new)])
    shifts = (young.mean(0) - old.mean(0)) / ranks.double().std(0).clamp(min=1e-9)
    for look in _moved(old, young):
        ratio = float(new[:, look].median() / earlier[:, look].median().clamp(min=1e-6))
        if abs(shifts[look]) >= LEAST_SHIFT and abs(ratio - 1) >= LEAST_SHARE:
            name, *words = LOOKS[look]
            size = f": their {name} is {ratio:.0%} of what it was" if 0 < ratio < 100 else ""
            yield Change(name, f"They are {words[int(shifts[look] > 0)]}{size}.")


def _contrasts(earlier: int, new: int) -> Tensor:
    """Return weights [1 + PERMUTATIONS, images] for a difference of means.

    The first row is true.
    """
    true = torch.tensor([-1 / earlier] * earlier + [1 / new] * new, dtype=torch.float64)
    random = torch.Generator().manual_seed(0)
    orders = torch.rand(PERMUTATIONS, len(true), generator=random).argsort(1)
    return torch.cat([true[None], true[orders]])


def _is_rare(observed: Tensor, shuffled: Tensor) -> Tensor:
    """Mark the statistics that shuffling seldom reaches.

    There are four families of tests, and each gets a quarter of the false alarms.
    """
    as_large = (shuffled[:, None] >= observed - 1e-12).sum(0)
    return (1 + as_large) / (1 + len(shuffled)) <= FALSE_ALARMS / 4


def _moved(earlier: Tensor, new: Tensor) -> list[int]:
    """The columns whose mean has moved further than any column's does by chance."""
    both = torch.cat([earlier, new]).double()
    scaled = (both - both.mean(0)) / both.std(0).clamp(min=1e-9)
    moves = (_contrasts(len(earlier), len(new)) @ scaled).abs()
    return _is_rare(moves[0], moves[1:].amax(1)).nonzero().flatten().tolist()


def _features_differ(earlier: Tensor, new: Tensor) -> bool:
    """Test by the maximum mean discrepancy (Gretton et al. 2012), with a Gaussian kernel."""
    both = F.normalize(torch.cat([earlier, new]), dim=1)
    squares = torch.cdist(both, both).square()
    kernel = (-squares / squares.median().clamp(min=1e-9)).exp()
    contrasts = _contrasts(len(earlier), len(new)).float()
    gaps = (contrasts @ kernel * contrasts).sum(1)
    return bool(_is_rare(gaps[:1], gaps[1:]) and gaps[0] - gaps[1:].mean() >= LEAST_SEPARATION)


@dataclass(frozen=True)
class Drift:
    changes: list[Change]  # Empty if the images are as they were.
    new_groups: int
    earlier_groups: int
    notes: list[str]

    def as_dict(self) -> dict[str, object]:
        changes = [change._asdict() for change in self.changes]
        return {"drifted": bool(changes)} | asdict(self) | {"changes": changes}

    def __str__(self) -> str:
        sizes = f"{self.new_groups} new and {self.earlier_groups} earlier images or groups"
        if not self.changes:
            is_few = min(self.new_groups, self.earlier_groups) < ENOUGH
            caveat = f" With under {ENOUGH} on a side, only a large change would." if is_few else ""
            return f"No change shows, in {sizes}.{caveat}"
        lines = [f"The images have changed, in {sizes}.", *(f"- {c.text}" for c in self.changes)]
        remedy = "Check the camera and the light. If the change is here to stay, label some of the"
        return "\n".join([*lines, f"{remedy} new images, and score them with `fedsap evaluate`."])


def drift(
    folder: str | Path,
    images: str | Path,
    reference: str | Path | None = None,
    device: str = "auto",
    trust: str | None = None,
) -> Drift:
    """Test the unlabelled `images`, a folder or a table, against the held-out ones of a model.

    `reference` gives other images to compare with. Raises `InputError` if either side has fewer
    than ten groups.

        print(drift("runs/first/clients/north", "this-week"))
    """
    model = StoredModel(folder, None, device, trust)
    site = SiteImages.of(model)
    notes = list[str]()
    has_groups = bool(site and 2 * len(set(site.images.units)) < len(site.images.units))
    if reference:
        earlier = _from_files(model, Path(reference), set(), has_groups, notes)
    elif site:
        earlier = held_out(site)
    else:
        raise InputError(
            f"{model.folder} is not beside its site's list of images. Add --reference FOLDER, with "
            "usual images that it did not train on."
        )
    known = {file_and_frame(ref)[0] for ref in site.images.refs} if site else set()
    new = _from_files(model, Path(images), known, has_groups, notes)
    changes = changes_between(earlier, new, model.card.classes)
    return Drift(changes, len(new.features), len(earlier.features), notes)


def sample_of(model: StoredModel, outputs: Outputs, looks: Tensor) -> Sample:
    calls = model.readout.calls(model.task.probabilities(outputs.scores))
    limit = model.card.unknown_beyond
    return Sample(outputs.features, calls, outputs.distances > (limit or torch.inf), looks)


def _looks(pixels: Iterable[Pixels]) -> Tensor:
    return torch.from_numpy(np.array([looks_of(each) for each in pixels]))


def one_of_each(groups: np.ndarray, what: object) -> list[int]:
    """Choose one image of each group. A patient's images are not independent, but these are."""
    order = np.random.default_rng(0).permutation(len(groups))
    firsts = np.sort(np.unique(groups[order], return_index=True)[1])[:MOST]
    if len(firsts) < FEWEST:
        raise InputError(
            f"{what}: {len(firsts)} usable images or groups are too few to compare. Collect "
            f"{FEWEST} at least, and better {ENOUGH}."
        )
    return sorted(order[firsts].tolist())


def keep_reference(
    state: Path, images: ImageTable, rows: np.ndarray, outputs: Outputs, shape: Shape
) -> None:
    """Store what `drift` compares new images with.

    It describes single images, so it stays out of the model's folder, which may be passed on.
    """
    (state / REFERENCE).unlink(missing_ok=True)
    with ThreadPoolExecutor(count_cores()) as threads:
        looks = _looks(threads.map(lambda row: decode_rows(images, [row], shape)[0], rows))
    save_tensors(state / REFERENCE, outputs._asdict() | {"looks": looks}, durable=False)


def held_out(site: SiteImages) -> Sample:
    """What the closing kept of the site's held-out images, or else the images themselves."""
    if (site.state / REFERENCE).exists() and site.is_latest_of_its_run:
        kept = load_tensors(site.state / REFERENCE)
        looks = kept.pop("looks")
        return sample_of(site.model, Outputs(**kept), looks)
    images = site.images
    shape = site.model.card.blueprint.shape
    rows = images.rows_in(VALIDATION, TEST) if images.has_labels else images.rows_in(UNLABELLED)
    rows = rows[one_of_each(images.groups[rows], "The site's held-out images")]
    pixels = {row: each for row in rows if (each := site.pixels(row, shape)) is not None}
    if 2 * len(pixels) < len(rows) or len(pixels) < FEWEST:
        gone = next(row for row in rows if row not in pixels)
        raise InputError(
            f"The site's held-out images have moved or changed, such as {site.name(gone)}. Put "
            "them back, or add --reference FOLDER, with usual images that it did not train on."
        )
    return sample_of(site.model, site.outputs(list(pixels)), _looks(pixels.values()))


def _from_files(
    model: StoredModel, source: Path, known: set[str], has_groups: bool, notes: list[str]
) -> Sample:
    """Sample the images in `source`, apart from those that are `known`.

    Where the site `has_groups`, folders can be groups.
    """
    card = model.card
    entries = find_entries([source], True, model.readout.group_column)[0]
    if has_groups and len({entry.path.parent for entry in entries}) >= FEWEST:
        entries = [Entry(e.path, group=e.group or str(e.path.parent)) for e in entries]
    files = OpenedFiles.of(entries, card.rendering.channels)
    images = replace(tabulate(files, DataSettings()), rendering=card.rendering)
    new = images.subset(
        [n for n, ref in enumerate(files.refs) if file_and_frame(ref)[0] not in known]
    )
    lacks_groups = has_groups and not any(images.group_names)
    notes += _about(source, files, len(images) - len(new), lacks_groups)
    pixels = decode_rows(new, one_of_each(new.groups, source), card.blueprint.shape)
    return sample_of(model, model.of_pixels(pixels), _looks(pixels))


def _about(source: Path, files: OpenedFiles, known: int, lacks_groups: bool) -> Iterator[str]:
    if files.unreadable:
        entry, why = next(iter(files.unreadable.items()))
        yield f"Left out {len(files.unreadable)} unreadable files, such as {entry.path}: {why}."
    if known:
        yield f"Left out {known} images in {source} that the site already had."
    if lacks_groups:
        yield (
            f"The site's images come in groups, and {source} names none. A few patients can then "
            "look like a change. Put a table with a group column there, or a folder for each."
        )
