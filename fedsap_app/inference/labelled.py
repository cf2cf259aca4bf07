"""The labelled images to score a model on: reading them, grouping them, and leaving some out."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedsap_app.common.errors import InputError, listing, suggest
from fedsap_app.common.names import csv_text, natural_order
from fedsap_app.config.loading import Overrides, load_settings, override
from fedsap_app.data.dataset import SPLIT_WORDS, Indices
from fedsap_app.data.groups import join_groups
from fedsap_app.data.sources.advice import list_files
from fedsap_app.data.sources.catalogue import class_key, marks_of, spelling
from fedsap_app.data.sources.checking import Images
from fedsap_app.data.sources.corrections import corrected
from fedsap_app.data.sources.entries import Entry
from fedsap_app.data.sources.folders import read_tree
from fedsap_app.data.sources.listings import Reading
from fedsap_app.inference.folder import ModelCard
from fedsap_app.inference.training_images import TrainingImages


@dataclass(frozen=True)
class Labelled:
    paths: list[Path]
    classes: list[str]  # The model's, and then any others.
    targets: np.ndarray
    groups: Indices
    units: Indices  # The groups as the source names them, which copies do not join.
    trained_on: np.ndarray  # The image itself, a copy of it, or another image of its group.
    skipped: list[str]
    notes: tuple[str, ...]  # On how the source was read.


def read_labelled(
    card: ModelCard,
    source: Path,
    split: str | None,
    overrides: Overrides,
    seen: TrainingImages | None,
) -> Labelled:
    source = source.expanduser().absolute()
    if not source.exists():
        raise InputError(f"There is no {source}. Give a class/image folder or a CSV manifest.")
    if split is not None and split not in SPLIT_WORDS:
        raise InputError(f"Unknown split {split!r}. {suggest(split, SPLIT_WORDS)}")
    stored: dict[str, object] = {"data.aliases": card.aliases, "data.match-case": card.match_case}
    stored |= {"data.task": card.readout.task, "data.source": str(source)}
    stored |= {"data.channels": card.rendering.channels}
    stored |= {"data.unit": "group"} if card.readout.pooling else {}
    naming = override(load_settings(None, stored | {"data.classes": card.classes}), overrides).data
    known = {
        class_key(written, naming): name
        for name in card.classes
        for written in (csv_text(name), name)  # The first is how images.csv spells it.
    }
    reading = Reading.of(source, naming)
    found, by_group = list_files(reading), bool(card.readout.pooling)
    if found.is_of_folders and naming.layout == "auto":
        found = max(  # The model's class names settle which level of folders holds them.
            (
                read_tree(reading.locator.tree, layout, by_group=by_group)
                for layout in ("class", "site-class")
            ),
            key=lambda each: sum(class_key(e.label, naming) in known for e in each.entries),
        )
        found = reading.with_groups(reading.with_splits(found, []))
    found = corrected(found, naming, reading.locator.root)
    entries, skipped = [entry for entry in found.entries if entry.is_labelled], list(found.skipped)
    wanted = {e for e in entries if split is None or e.split == SPLIT_WORDS[split]}
    written = {name for entry in wanted for name in entry.class_names}
    if wanted and not any(class_key(name, naming) in known for name in written):
        raise InputError(
            f"No class in {source} is one of the model's: {listing(card.classes)}. "
            "Name each folder after its class."
        )
    readable, groups, units, trained_on, unreadable = _grouped(entries, seen, naming.channels)
    skipped += [f"{entry.path}: {why}" for entry, why in unreadable.items() if entry in wanted]
    # The first frame stands for its file. Files come in the order in which they were listed.
    firsts = {entry: row for row, entry in reversed(list(enumerate(readable)))}
    if not (rows := [firsts[entry] for entry in entries if entry in wanted and entry in firsts]):
        raise InputError(
            f"{source} holds no readable, labelled {split + ' ' if split else ''}image. Arrange "
            f"them as class/image. {listing(skipped, most=3)}"
        )
    scored = [readable[row] for row in rows]
    spelt = {
        name: known.get(class_key(name, naming), spelling(name, naming))
        for name in {name for entry in scored for name in entry.class_names}
    }
    classes = [*card.classes, *sorted(set(spelt.values()) - {*card.classes}, key=natural_order)]
    position = {name: classes.index(ours) for name, ours in spelt.items()}
    if naming.is_multi_label:
        targets = marks_of(scored, position, len(classes)).astype(np.int64)
    else:
        targets = np.array([position[entry.label] for entry in scored])
    if by_group:
        _check_groups(source, units[rows], targets, len(firsts) < len(readable))
    paths = [entry.path for entry in scored]
    return Labelled(
        paths, classes, targets, groups[rows], units[rows], trained_on[rows], skipped, found.notes
    )


def _check_groups(source: Path, units: Indices, targets: np.ndarray, has_frames: bool) -> None:
    if len(units) == len(np.unique(units)) > 1 and not has_frames:
        raise InputError(
            f"This model answers groups, and {source} names none with two images. Give a table "
            "with a group column, or a folder for each group inside its class's."
        )
    pairs = np.unique(np.column_stack([units, targets]), axis=0)
    if targets.ndim == 1 and len(pairs) > len(np.unique(units)):
        raise InputError(
            f"This model answers groups, and some in {source} have several labels. Give every "
            "image its group's label, or choose a finer column with data.columns.group."
        )


def _grouped(
    entries: list[Entry], seen: TrainingImages | None, channels: tuple[int, ...]
) -> tuple[list[Entry], Indices, Indices, np.ndarray, dict[Entry, str]]:
    """The readable entries, their groups and units, which were trained on, and the rest's faults.

    Training images that are still in their place join the search for copies.
    """
    trained = [Entry(path, "") for path in seen.paths if path.is_file()] if seen else []
    images = Images.of([*entries, *trained], channels)
    if not (readable := images.entries):
        return [], np.zeros(0, np.intp), np.zeros(0, np.intp), np.zeros(0, bool), images.unreadable
    names, sites = images.group_names()[0], np.array([entry.site for entry in readable])
    groups, units = (join_groups(names, sites, n) for n in (images.copies(), np.arange(len(names))))
    pairs = zip(readable, images.refs, strict=True)
    is_trained = np.array([bool(seen and seen.has(entry.path, ref)) for entry, ref in pairs])
    return readable, groups, units, np.isin(groups, groups[is_trained]), images.unreadable
