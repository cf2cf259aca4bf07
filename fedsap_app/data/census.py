"""Describing a partition: who holds what, and what a user should know before training."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fedsap_app.common.errors import listing
from fedsap_app.common.names import natural_order, printable, table
from fedsap_app.config.registry import methods_with
from fedsap_app.config.schema import Settings
from fedsap_app.data.cache import cache_problem, keep_list
from fedsap_app.data.partitions import Partition
from fedsap_app.data.splits import copies_of_official
from fedsap_app.data.table import (
    NO_LABEL,
    NOT_KNOWN,
    TEST,
    TRAIN,
    UNLABELLED,
    VALIDATION,
    ImageTable,
)

WIDEST_TABLE = 16
NO_GROUPS = (
    "There are no named groups, so each image counts as a case of its own. If several show one "
    "patient, part or scene, name their group in a table or a pattern."
)
SHOWN, LONGEST_LINE = 5, 300


@dataclass(frozen=True)
class Census:
    """What `fedsap inspect` shows."""

    counts: dict[str, dict[str, tuple[int, int, int]]]  # [client][class]: train, validation, test
    skipped: list[str]
    warnings: list[str]
    unlabelled: dict[str, int] = field(default_factory=dict)  # For the clients that have any.
    layout: str = ""  # How the source was read.
    copies: list[list[str]] = field(default_factory=list)  # Each set's files, or rows of an array.
    totals: dict[str, tuple[int, int, int]] = field(default_factory=dict)  # Labelled images.
    unmarked: dict[str, list[str]] = field(default_factory=dict)  # Of several labels, by client.
    folder: str = ""  # What the paths in messages are relative to.

    def __str__(self) -> str:
        classes = {name for held in self.counts.values() for name in held}
        images = sum(map(sum, self.totals.values())) + sum(self.unlabelled.values())
        lines = [f"{images} images, {len(classes)} classes, {len(self.totals)} clients."]
        lines += filter(None, [printable(self.layout), "Counts are train/validation/test."])
        lines += ["", *self._table(sorted(classes, key=natural_order))]
        if self.unlabelled:
            each = ", ".join(f"{count} at {client}" for client, count in self.unlabelled.items())
            lines += ["", printable(f"Without labels: {each}.")]
        if self.unmarked:
            each = "; ".join(f"{listing(n)} at {client}" for client, n in self.unmarked.items())
            lines += ["", printable(f"Never marked, so learned from the others: {each}.")]
        if self.copies:
            lines += ["", f"Sets of copies, each of which counts as one group: {len(self.copies)}."]
            lines += _a_few([" = ".join(files) for files in self.copies], self.folder)
        return "\n".join([*lines, *(f"\nWarning: {note}" for note in self.notes())])

    def _table(self, classes: list[str]) -> list[str]:
        """A column for each client, or for each class, or else a line for each client."""
        totals = {client: _cell(counts) for client, counts in self.totals.items()}
        cells = {
            client: {name: _cell(counts) for name, counts in held.items()}
            for client, held in self.counts.items()
        }
        if len(cells) <= min(len(classes), WIDEST_TABLE):
            rows = [[name, *(held.get(name, "-") for held in cells.values())] for name in classes]
            return table([["class", *cells], *rows, ["total", *totals.values()]])
        if len(classes) <= WIDEST_TABLE:
            rows = [[c, *(cells[c].get(name, "-") for name in classes), totals[c]] for c in cells]
            return table([["client", *classes, "total"], *rows])
        lines = []
        for client, held in cells.items():
            each = ", ".join(f"{name} {cell}" for name, cell in held.items())
            lines.append(printable(f"{client} ({totals[client]}): {each}"))
        return lines

    def notes(self) -> list[str]:
        notes = [printable(_short(warning, self.folder)) for warning in self.warnings]
        return [*skipped_note(self.skipped, self.folder), *notes]


def _cell(counts: tuple[int, int, int]) -> str:
    return "/".join(map(str, counts))


def _short(text: str, folder: str) -> str:
    """The text with each path in `folder` made relative to it."""
    return text.replace(f"{folder}/", "") if len(folder) > 1 else text


def _a_few(lines: Sequence[str], folder: str = "") -> list[str]:
    """The first lines of a list, and the file that holds the rest."""
    short = [printable(_short(line, folder)) for line in lines]
    shown = [
        f"  {textwrap.shorten(line, LONGEST_LINE) if len(line) > LONGEST_LINE else line}"
        for line in short[:SHOWN]
    ]
    if len(lines) <= SHOWN and max(map(len, short)) <= LONGEST_LINE:
        return shown
    if path := keep_list(lines):
        return [*shown, f"  The whole list is in {path}"]
    return [f"  {line}" for line in short]


def skipped_note(skipped: Sequence[str], folder: str = "") -> list[str]:
    if not skipped:
        return []
    title = f"Left out {len(skipped)} unreadable or unusable files:"
    return ["\n".join([title, *_a_few(skipped, folder)])]


def nothing_shared(minimum: int) -> str:
    return (
        f"No client has data.share-minimum={minimum} training images of any class, counting a "
        "group or copies as one, so nothing would be shared. Add images, or set "
        "data.share-minimum=1."
    )


def take_census(partition: Partition, settings: Settings, label_free: bool = False) -> Census:
    images = partition.images
    sets = _copy_sets(partition)
    classes = list(images.classes.values())
    source = Path(settings.data.source).expanduser().resolve()
    sizes = np.zeros((len(partition.names), UNLABELLED + 1), np.intp)
    is_used = partition.owners >= 0
    np.add.at(sizes, (partition.owners[is_used], partition.splits[is_used]), 1)
    held_by = dict(zip(partition.names, sizes.tolist(), strict=True))
    return Census(
        counts={
            name: {classes[c]: tuple(row[c].tolist()) for c in np.flatnonzero(row.sum(1))}
            for name, row in zip(partition.names, partition.counts, strict=True)
        },
        skipped=list(images.skipped),
        warnings=[
            *filter(None, [cache_problem()]),
            *images.notes,
            *_about_copies(partition, sets),
            *_about_labels(partition, settings),
            *_about_gaps(partition, settings, sizes, label_free),
        ],
        unlabelled={name: row[UNLABELLED] for name, row in held_by.items() if row[UNLABELLED]},
        layout=f"{images.description} {'' if images.grouping else NO_GROUPS}".strip(),
        copies=[images.origins[rows].tolist() for rows in sets],
        totals={name: (row[TRAIN], row[VALIDATION], row[TEST]) for name, row in held_by.items()},
        unmarked=_unmarked(partition),
        folder=str(source.parent if source.is_file() else source),
    )


def _about_gaps(
    partition: Partition, settings: Settings, sizes: np.ndarray, label_free: bool
) -> list[str]:
    """Warnings about classes and clients that have too few images. `sizes` is [client, split]."""
    images = partition.images
    totals = partition.counts.sum(0)
    minimum = settings.share_minimum
    classes = np.array(list(images.classes.values()))
    clients = np.array(partition.names)
    groups = partition.group_counts[..., TRAIN]
    held = totals.sum(1) > 0
    withheld = np.argwhere((groups > 0) & (groups < minimum))
    training = np.isin(partition.splits, (TRAIN, UNLABELLED) if label_free else TRAIN)
    idle = set(images.sites[~training]) - {"", *images.sites[training], *partition.names}
    bare = idle - set(images.sites[partition.splits != UNLABELLED])
    only_uses = (sizes[:, :UNLABELLED].sum(1) == 0) & (not label_free)
    gaps = {
        f"Under {minimum} training images or groups, so statistics are not shared": [
            f"{classes[label]} at {clients[client]}" for client, label in withheld
        ],
        "Too rare to test": classes[held & (totals[:, TEST] == 0)],
        "Classes without training images": classes[held & (totals[:, TRAIN] == 0)],
        "Clients without test images, so not scored": clients[(sizes[:, TEST] == 0) & ~only_uses],
        "Sites without training images": sorted(idle - bare),
        f"Sites without labels, which only {methods_with('serves_unlabelled')} serve": sorted(bare),
    }
    return [f"{text}: {listing(names)}." for text, names in gaps.items() if len(names)]


def _unmarked(partition: Partition) -> dict[str, list[str]]:
    marks = partition.images.marks
    names = np.array(list(partition.images.classes.values()))
    if marks is None:
        return {}
    known = {
        n: (marks[partition.rows(i)] != NOT_KNOWN).any(0) for i, n in enumerate(partition.names)
    }
    return {n: names[~each].tolist() for n, each in known.items() if each.any() and not each.all()}


def _about_labels(partition: Partition, settings: Settings) -> list[str]:
    bare = partition.splits == UNLABELLED
    wanted = settings.data.labelled
    warnings = []
    if unused := int((bare & (partition.owners < 0)).sum()):
        warnings.append(
            f"{unused} unlabelled images are left out: they belong to no client's site, or to a "
            "group that is held out."
        )
    kept = int(((partition.splits == TRAIN) & (partition.owners >= 0)).sum())
    total = kept + int((bare & (partition.images.labels != NO_LABEL)).sum())
    if kept > 1.1 * wanted * total:
        warnings.append(
            f"data.labelled={wanted:g} leaves {kept / total:.0%} labelled, because a client keeps "
            f"data.share-minimum={settings.data.share_minimum} labels of each of its classes."
        )
    return warnings


def _copy_sets(partition: Partition) -> list[list[int]]:
    sets = defaultdict(list)
    for row in np.flatnonzero((partition.owners >= 0) & partition.has_copy).tolist():
        sets[partition.images.copies[row]].append(row)
    return [rows for rows in sets.values() if len(rows) > 1]


def _at_odds(images: ImageTable, rows: list[int]) -> str:
    """Name two of these copies whose classes differ."""
    by_label = {images.labels[row]: row for row in rows if images.labels[row] != NO_LABEL}
    return " = ".join(images.origins[list(by_label.values())[:2]])


def _about_copies(partition: Partition, sets: list[list[int]]) -> list[str]:
    images = partition.images
    splits = partition.splits
    is_used = partition.owners >= 0
    warnings = []
    disputed = [rows for rows in sets if len(set(images.labels[rows]) - {NO_LABEL}) > 1]
    if disputed and images.store is None:
        named = listing((_at_odds(images, rows) for rows in disputed), most=2)
        warnings.append(f"Copies have different classes; keep the right one of each: {named}.")
    if left_out := images.origins[copies_of_official(images, splits)].tolist():
        warnings.append(
            f"Not trained on, as copies of validation or test images: {listing(left_out, most=3)}."
        )
    trained = images.groups[is_used & (splits == TRAIN)]
    if seen := int((np.isin(splits, (VALIDATION, TEST)) & np.isin(images.groups, trained)).sum()):
        warnings.append(
            f"Held-out images that are not scored, since their copy or group is trained on: {seen}."
        )
    return warnings
