"""A model's list of images, and telling from it which images the model has seen."""

import csv
import io
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedsap_app.classifier.folder import ModelCard
from fedsap_app.common.files import write_secret
from fedsap_app.common.names import csv_text, escaped, unescaped
from fedsap_app.config.registry import METHODS, traits_of
from fedsap_app.data.marks import COLUMN_PREFIX, NOT_KNOWN
from fedsap_app.data.table import NO_LABEL, SPLITS, TRAIN, UNLABELLED, ImageTable, file_and_frame

IMAGES = "images.csv"


def write_image_list(path: Path, images: ImageTable, by_unit: bool = False) -> None:
    """A table of labels that FedSAP reads, with each file's SHA-256.

    A site without labels lists nothing, since its model has seen nothing.
    """
    numbers: dict[int, int] = {}
    groups, is_bare = images.units if by_unit else images.groups, images.splits == UNLABELLED
    columns = {"row" if images.store else "path": list(map(escaped, images.origins.tolist()))}
    columns |= _label_columns(images)
    columns["split"] = [SPLITS[split] for split in np.where(is_bare, TRAIN, images.splits)]
    columns["group"] = [str(numbers.setdefault(n, len(numbers) + 1)) for n in groups.tolist()]
    if not images.store:
        columns["sha256"] = [file_and_frame(ref)[0] for ref in images.refs.tolist()]
    with io.StringIO(newline="") as file:
        rows = dict.fromkeys(zip(*columns.values(), strict=True)) if images.has_labels else ()
        csv.writer(file, lineterminator="\n").writerows([columns, *rows])
        write_secret(path, file.getvalue().encode())


def _label_columns(images: ImageTable) -> dict[str, list[str]]:
    names, is_bare = list(images.classes.values()), images.splits == UNLABELLED
    if images.marks is None:
        cells = [*map(csv_text, names), SPLITS[UNLABELLED]]
        return {"label": [cells[label] for label in np.where(is_bare, NO_LABEL, images.labels)]}
    marks = np.where(is_bare[:, None] | (images.marks == NOT_KNOWN), "", images.marks.astype(str))
    return {COLUMN_PREFIX + name: each for name, each in zip(names, marks.T.tolist(), strict=True)}


@dataclass(frozen=True)
class TrainingImages:
    paths: list[Path]
    digests: set[str]
    undigested: set[Path]  # Those that are known only by their path.
    lacks_other_sites: bool  # Whether the model also learned from images that are not listed.

    @classmethod
    def of(cls, model: Path, card: ModelCard) -> "TrainingImages | None":
        """None without a list. In a simulation's folder, the other sites' images count too."""
        # A real site's model is STATE/EXPERIMENT/model, or a copy in STATE/models.
        home = model.resolve().parent.parent / card.experiment if card.experiment else model
        if not (home / IMAGES).is_file():
            return None
        method = card.method
        is_in_run = (
            model.parent.name == "clients" and (model.parent.parent / "config.yaml").exists()
        )
        is_federated = not (method in METHODS and traits_of(method).trains_alone)
        together = is_in_run and is_federated
        rows = list(
            _training_rows(model.parent.glob(f"*/{IMAGES}") if together else [home / IMAGES])
        )
        return cls(
            [path for path, _ in rows],
            {digest for _, digest in rows if digest},
            {path.resolve() for path, digest in rows if not digest},
            lacks_other_sites=is_federated and not is_in_run and not card.experiment,
        )

    def has(self, path: Path, ref: str) -> bool:
        return file_and_frame(ref)[0] in self.digests or bool(
            self.undigested and path.resolve() in self.undigested
        )


def _training_rows(lists: Iterable[Path]) -> Iterable[tuple[Path, str | None]]:
    for path in lists:
        with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
            for row in csv.DictReader(file):
                if row.get("split") == SPLITS[TRAIN] and row.get("path"):
                    written = Path(row["path"])
                    found = written if written.exists() else Path(unescaped(row["path"]))
                    yield found, row.get("sha256")
