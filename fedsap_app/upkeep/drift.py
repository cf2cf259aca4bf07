"""Whether new images differ from those that a model was tested on, and how."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedsap_app.common.errors import InputError
from fedsap_app.common.hardware import count_cores
from fedsap_app.common.tensors import load_tensors, save_tensors
from fedsap_app.config.schema import DataSettings
from fedsap_app.data.loading import decode_rows
from fedsap_app.data.pixels import Shape
from fedsap_app.data.sources.entries import Entry
from fedsap_app.data.sources.opened_files import OpenedFiles
from fedsap_app.data.sources.tabulating import tabulate
from fedsap_app.data.table import TEST, UNLABELLED, VALIDATION, ImageTable, Pixels, file_and_frame
from fedsap_app.evaluation.predictions import Outputs
from fedsap_app.inference.finding import find_entries
from fedsap_app.inference.stored_model import StoredModel
from fedsap_app.upkeep.shifts import Change, Sample, changes_between, looks_of
from fedsap_app.upkeep.site_images import SiteImages

REFERENCE = "held-out.safetensors"  # In a site's state.
FEWEST, MOST = 10, 1000  # Groups on each side. Of more, a random choice is taken.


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
            return f"No change shows, in {sizes}."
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
    site, notes = SiteImages.of(model), list[str]()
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
    """One image of each group. A patient's images are not independent, but these are."""
    order = np.random.default_rng(0).permutation(len(groups))
    firsts = np.sort(np.unique(groups[order], return_index=True)[1])[:MOST]
    if len(firsts) < FEWEST:
        raise InputError(
            f"{what}: {len(firsts)} usable images or groups are too few to compare. Collect "
            f"{FEWEST} at least, and better 100."
        )
    return sorted(order[firsts].tolist())


def keep_reference(
    state: Path, images: ImageTable, rows: np.ndarray, outputs: Outputs, shape: Shape
) -> None:
    """It describes single images, so it stays out of the model's folder, which may be passed on."""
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
    images, shape = site.images, site.model.card.blueprint.shape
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
    """Without the files that are `known`. Where the site `has_groups`, folders can be groups."""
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
