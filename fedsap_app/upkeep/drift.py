"""Whether new images differ from those that a model was tested on, and how."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch

from fedsap_app.common.errors import InputError
from fedsap_app.data.dataset import TEST, UNLABELLED, VALIDATION, Pixels, file_and_frame
from fedsap_app.data.groups import join_groups
from fedsap_app.data.pixels import decode_frames
from fedsap_app.data.sources.checking import Images
from fedsap_app.data.sources.entries import Entry
from fedsap_app.inference.finding import find_entries
from fedsap_app.inference.stored_model import Outputs, StoredModel
from fedsap_app.upkeep.shifts import Change, Sample, changes_between, looks_of
from fedsap_app.upkeep.site_images import SiteImages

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


def sample_of(model: StoredModel, outputs: Outputs, pixels: Sequence[Pixels]) -> Sample:
    calls = model.readout.calls(model.task.probabilities(outputs.scores))
    looks = torch.from_numpy(np.array([looks_of(each) for each in pixels]))
    limit = model.card.unknown_beyond
    return Sample(outputs.features, calls, outputs.distances > (limit or torch.inf), looks)


def _one_of_each(groups: Sequence[int] | np.ndarray, what: object) -> list[int]:
    """A patient's images are not independent, but one image of each patient is."""
    order = np.random.default_rng(0).permutation(len(groups))
    firsts = np.sort(np.unique(np.asarray(groups)[order], return_index=True)[1])[:MOST]
    if len(firsts) < FEWEST:
        raise InputError(
            f"{what}: {len(firsts)} usable images or groups are too few to compare. Collect "
            f"{FEWEST} at least, and better 100."
        )
    return sorted(order[firsts].tolist())


def held_out(site: SiteImages) -> Sample:
    images = site.images
    wanted = (VALIDATION, TEST) if images.has_labels else (UNLABELLED,)
    rows = [row for row, split in enumerate(images.splits) if split in wanted]
    chosen = _one_of_each([images.groups[row] for row in rows], "The site's held-out images")
    rows, shape = [rows[n] for n in chosen], site.model.card.blueprint.shape
    pixels = {row: each for row in rows if (each := site.pixels(row, shape)) is not None}
    if 2 * len(pixels) < len(rows) or len(pixels) < FEWEST:
        gone = next(row for row in rows if row not in pixels)
        raise InputError(
            f"The site's held-out images have moved or changed, such as {site.name(gone)}. Put "
            "them back, or add --reference FOLDER, with usual images that it did not train on."
        )
    return sample_of(site.model, site.outputs(list(pixels)), list(pixels.values()))


def _from_files(
    model: StoredModel, source: Path, known: set[str], has_groups: bool, notes: list[str]
) -> Sample:
    """Without the files that are `known`. Where the site `has_groups`, folders can be groups."""
    card = model.card
    entries = find_entries([source], True, model.readout.group_column)[0]
    if has_groups and len({entry.path.parent for entry in entries}) >= FEWEST:
        entries = [Entry(e.path, "", group=e.group or str(e.path.parent)) for e in entries]
    images = Images.of(entries, card.rendering.channels)
    names = images.group_names()[0]
    rows = [n for n, ref in enumerate(images.refs) if file_and_frame(ref)[0] not in known]
    notes += _about(source, images, len(images.refs) - len(rows), has_groups and not any(names))
    groups = (
        join_groups(names, np.full(len(names), ""), images.copies())[rows] if rows else np.zeros(0)
    )
    pixels = [
        decode_frames(
            images.entries[row].path,
            card.blueprint.shape,
            card.rendering,
            [file_and_frame(images.refs[row])[1] or 0],
        )[0][0]
        for row in (rows[n] for n in _one_of_each(groups, source))
    ]
    return sample_of(model, model.of_pixels(pixels), pixels)


def _about(source: Path, images: Images, known: int, lacks_groups: bool) -> Iterator[str]:
    if images.unreadable:
        entry, why = next(iter(images.unreadable.items()))
        yield f"Left out {len(images.unreadable)} unreadable files, such as {entry.path}: {why}."
    if known:
        yield f"Left out {known} images in {source} that the site already had."
    if lacks_groups:
        yield (
            f"The site's images come in groups, and {source} names none. A few patients can then "
            "look like a change. Put a table with a group column there, or a folder for each."
        )
