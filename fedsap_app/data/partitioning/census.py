"""Describing a partition: who holds what, and what a user should know before training."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from fedsap_app.common.errors import listing
from fedsap_app.common.names import natural_order, printable
from fedsap_app.common.tables import table
from fedsap_app.config.registry import methods_with
from fedsap_app.config.schema import Settings
from fedsap_app.data.dataset import NO_LABEL, TEST, TRAIN, UNLABELLED, VALIDATION
from fedsap_app.data.marks import NOT_KNOWN
from fedsap_app.data.partitioning.partitions import Partition
from fedsap_app.data.partitioning.splits import copies_of_official

WIDEST_TABLE = 16
SHOWN_COPIES = 10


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

    def __str__(self) -> str:
        classes = sorted(
            {name for held in self.counts.values() for name in held}, key=natural_order
        )
        totals = {client: "/".join(map(str, cell)) for client, cell in self.totals.items()}
        images = sum(map(sum, self.totals.values())) + sum(self.unlabelled.values())
        lines = [f"{images} images, {len(classes)} classes, {len(totals)} clients."]
        lines += [printable(self.layout)] if self.layout else []
        lines += ["Counts are train/validation/test.", ""]
        cells = {
            client: {name: "/".join(map(str, cell)) for name, cell in held.items()}
            for client, held in self.counts.items()
        }
        if len(cells) <= min(len(classes), WIDEST_TABLE):
            rows = [[name, *(held.get(name, "-") for held in cells.values())] for name in classes]
            lines += table([["class", *cells], *rows, ["total", *totals.values()]])
        elif len(classes) <= WIDEST_TABLE:
            rows = [[c, *(cells[c].get(name, "-") for name in classes), totals[c]] for c in cells]
            lines += table([["client", *classes, "total"], *rows])
        else:
            for client, held in cells.items():
                each = ", ".join(f"{name} {cell}" for name, cell in held.items())
                lines.append(printable(f"{client} ({totals[client]}): {each}"))
        if self.unlabelled:
            each = ", ".join(f"{count} at {client}" for client, count in self.unlabelled.items())
            lines += ["", printable(f"Without labels: {each}.")]
        if self.unmarked:
            each = "; ".join(f"{listing(n)} at {client}" for client, n in self.unmarked.items())
            lines += ["", printable(f"Never marked, so learned from the others: {each}.")]
        if self.copies:
            lines += ["", f"Sets of copies, each of which counts as one group: {len(self.copies)}."]
            lines += [printable(f"  {' = '.join(files)}") for files in self.copies[:SHOWN_COPIES]]
        return "\n".join([*lines, *(f"\nWarning: {note}" for note in self.notes())])

    def notes(self, most_files: int | None = None) -> list[str]:
        notes = [printable(warning) for warning in self.warnings]
        return [*skipped_note(self.skipped, most_files), *notes]


def skipped_note(skipped: list[str], most: int | None = None) -> list[str]:
    if not skipped:
        return []
    lines = [f"Left out {len(skipped)} unreadable or unusable files:"]
    lines += [f"  {printable(entry)}" for entry in skipped[:most]]
    if most is not None and len(skipped) > most:
        lines.append(f"  and {len(skipped) - most} more; `fedsap inspect` names them all.")
    return ["\n".join(lines)]


def nothing_shared(minimum: int) -> str:
    return (
        f"No client has data.share-minimum={minimum} training images of any class, counting a "
        "group or copies as one, so nothing would be shared. Add images, or set "
        "data.share-minimum=1."
    )


def take_census(partition: Partition, settings: Settings, label_free: bool = False) -> Census:
    dataset, counts = partition.dataset, partition.counts
    share_minimum = 1 if settings.privacy.epsilon else settings.data.share_minimum
    classes, clients = np.array(list(dataset.classes.values())), np.array(partition.names)
    sets = _copy_sets(partition)
    warnings = [
        *dataset.notes,
        *_about_copies(partition, sets),
        *_about_labels(partition, settings),
    ]
    train, totals = partition.group_counts[..., TRAIN], counts.sum(0)
    withheld = [
        f"{classes[label]} at {clients[client]}"
        for client, label in np.argwhere((train > 0) & (train < share_minimum))
    ]
    held = totals.sum(1) > 0
    training = np.isin(partition.splits, (TRAIN, UNLABELLED) if label_free else TRAIN)
    idle = set(dataset.sites[~training]) - {"", *dataset.sites[training], *partition.names}
    bare = idle - set(dataset.sites[partition.splits != UNLABELLED])
    images = np.zeros((len(clients), UNLABELLED + 1), np.intp)
    is_used = partition.owners >= 0
    np.add.at(images, (partition.owners[is_used], partition.splits[is_used]), 1)
    only_uses = (images[:, :UNLABELLED].sum(1) == 0) & (not label_free)
    for names, text in (
        (
            withheld,
            f"Under {share_minimum} training images or groups, so statistics are not shared",
        ),
        (classes[held & (totals[:, TEST] == 0)], "Too rare to test"),
        (classes[held & (totals[:, TRAIN] == 0)], "Classes without training images"),
        (
            clients[(images[:, TEST] == 0) & ~only_uses],
            "Clients without test images, so not scored",
        ),
        (sorted(idle - bare), "Sites without training images"),
        (
            sorted(bare),
            f"Sites without labels, which only {methods_with('serves_unlabelled')} serve",
        ),
    ):
        if len(names):
            warnings.append(f"{text}: {listing(names)}.")
    by_client = {
        name: {str(classes[c]): tuple(row[c].tolist()) for c in np.flatnonzero(row.sum(1))}
        for name, row in zip(partition.names, counts, strict=True)
    }
    held_by = dict(zip(partition.names, images.tolist(), strict=True))
    return Census(
        by_client,
        list(dataset.skipped),
        warnings,
        unlabelled={name: row[UNLABELLED] for name, row in held_by.items() if row[UNLABELLED]},
        layout=dataset.description,
        copies=[dataset.origins[rows].tolist() for rows in sets],
        totals={name: (row[TRAIN], row[VALIDATION], row[TEST]) for name, row in held_by.items()},
        unmarked=_unmarked(partition),
    )


def _unmarked(partition: Partition) -> dict[str, list[str]]:
    marks, names = partition.dataset.marks, np.array(list(partition.dataset.classes.values()))
    if marks is None:
        return {}
    known = {
        n: (marks[partition.rows(i)] != NOT_KNOWN).any(0) for i, n in enumerate(partition.names)
    }
    return {n: names[~each].tolist() for n, each in known.items() if each.any() and not each.all()}


def _about_labels(partition: Partition, settings: Settings) -> list[str]:
    bare, wanted, warnings = partition.splits == UNLABELLED, settings.data.labelled, []
    if unused := int((bare & (partition.owners < 0)).sum()):
        warnings.append(
            f"{unused} unlabelled images are left out: they belong to no client's site, or to a "
            "group that is held out."
        )
    kept = int(((partition.splits == TRAIN) & (partition.owners >= 0)).sum())
    total = kept + int((bare & (partition.dataset.labels != NO_LABEL)).sum())
    if kept > 1.1 * wanted * total:
        warnings.append(
            f"data.labelled={wanted:g} leaves {kept / total:.0%} labelled, because a client keeps "
            f"data.share-minimum={settings.data.share_minimum} labels of each of its classes."
        )
    return warnings


def _copy_sets(partition: Partition) -> list[list[int]]:
    sets = defaultdict(list)
    for row in np.flatnonzero((partition.owners >= 0) & partition.dataset.has_copy).tolist():
        sets[partition.dataset.copies[row]].append(row)
    return [rows for rows in sets.values() if len(rows) > 1]


def _about_copies(partition: Partition, sets: list[list[int]]) -> list[str]:
    dataset, splits, is_used = partition.dataset, partition.splits, partition.owners >= 0
    warnings = []
    disputed = [rows for rows in sets if len(set(dataset.labels[rows]) - {NO_LABEL}) > 1]
    if disputed and dataset.digests is not None:
        named = listing((" = ".join(dataset.origins[rows]) for rows in disputed), most=10)
        warnings.append(f"Copies have different classes; keep the right one of each: {named}.")
    if left_out := dataset.origins[copies_of_official(dataset, splits)].tolist():
        warnings.append(
            f"Not trained on, as copies of validation or test images: {listing(left_out, most=10)}."
        )
    trained = dataset.groups[is_used & (splits == TRAIN)]
    if seen := int((np.isin(splits, (VALIDATION, TEST)) & np.isin(dataset.groups, trained)).sum()):
        warnings.append(
            f"Held-out images that are not scored, since their copy or group is trained on: {seen}."
        )
    return warnings
