"""Describing a partition: who holds what, and what a user should know before training."""

from dataclasses import dataclass

import numpy as np

from fedsap_app.data.dataset import SPLITS, TEST, TRAIN
from fedsap_app.data.partitions import Partition
from fedsap_app.errors import listing
from fedsap_app.names import natural_order, printable
from fedsap_app.tables import table

WIDEST_TABLE = 16


@dataclass(frozen=True)
class Census:
    """What `fedsap inspect` shows."""

    counts: dict[str, dict[str, tuple[int, int, int]]]  # [client][class]: train, validation, test
    skipped: list[str]
    warnings: list[str]

    def __str__(self) -> str:
        classes = sorted(
            {name for held in self.counts.values() for name in held}, key=natural_order
        )
        totals = {
            client: "/".join(map(str, np.sum(list(held.values()), 0)))
            for client, held in self.counts.items()
        }
        images = sum(sum(cell) for held in self.counts.values() for cell in held.values())
        lines = [f"{images} images, {len(classes)} classes, {len(totals)} clients."]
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
        f"No client has data.share-minimum={minimum} training images of any class, so nothing "
        "would be shared. Add images, or set data.share-minimum=1."
    )


def take_census(partition: Partition, share_minimum: int) -> Census:
    dataset, counts = partition.dataset, partition.counts
    classes, clients = np.array(list(dataset.classes.values())), np.array(partition.names)
    warnings = [*dataset.notes, *_duplicates(partition)]
    train, totals = counts[..., TRAIN], counts.sum(0)
    withheld = [
        f"{classes[label]} at {clients[client]}"
        for client, label in np.argwhere((train > 0) & (train < share_minimum))
    ]
    held = totals.sum(1) > 0
    idle = set(dataset.sites[partition.splits != TRAIN]) - set(dataset.sites[partition.splits == 0])
    for names, text in (
        (withheld, f"Under {share_minimum} training images, so statistics are not shared"),
        (classes[held & (totals[:, TEST] == 0)], "Too rare to test"),
        (classes[held & (totals[:, TRAIN] == 0)], "Classes without training images"),
        (clients[counts[..., TEST].sum(1) == 0], "Clients without test images, so not scored"),
        (sorted(idle), "Sites without training images"),
    ):
        if len(names):
            warnings.append(f"{text}: {listing(names)}.")
    by_client = {
        name: {str(classes[c]): tuple(row[c].tolist()) for c in np.flatnonzero(row.sum(1))}
        for name, row in zip(partition.names, counts, strict=True)
    }
    return Census(by_client, list(dataset.skipped), warnings)


def _duplicates(partition: Partition) -> list[str]:
    """Identical files that cross splits, which flatters accuracy, or that cross classes."""
    dataset = partition.dataset
    if dataset.digests is None:
        return []
    copies: dict[str, list[int]] = {}
    for row in np.flatnonzero(partition.owners >= 0).tolist():
        copies.setdefault(dataset.digests[row], []).append(row)
    warnings = []
    for column, crossing in (partition.splits, "splits"), (dataset.labels, "classes"):
        sets = [
            " = ".join(f"{dataset.origins[row]} ({SPLITS[partition.splits[row]]})" for row in rows)
            for rows in copies.values()
            if len(set(column[rows])) > 1
        ]
        if sets:
            warnings.append(
                f"{len(sets)} images have duplicates across {crossing}; keep one copy of each: "
                f"{listing(sets, most=10)}."
            )
    return warnings
