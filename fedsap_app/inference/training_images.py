"""A model's list of images, and telling from it which images the model has seen."""

import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedsap_app.common.files import write_secret
from fedsap_app.common.names import csv_text, escaped, unescaped
from fedsap_app.config.registry import METHODS, traits_of
from fedsap_app.data.client_images import ClientImages
from fedsap_app.data.dataset import SPLITS, TRAIN, UNLABELLED, file_and_frame
from fedsap_app.data.marks import COLUMN_PREFIX, NOT_KNOWN
from fedsap_app.inference.folder import ModelCard

IMAGES = "images.csv"


def write_image_list(path: Path, images: ClientImages, by_unit: bool = False) -> None:
    """A table of labels that FedSAP reads, with each file's SHA-256.

    A site without labels lists nothing, since its model has seen nothing.
    """
    numbers: dict[int, int] = {}
    groups = images.units if by_unit else images.groups
    is_bare = [split == UNLABELLED for split in images.splits]
    columns: dict[str, Sequence[object]] = {
        "row" if images.store else "path": list(map(escaped, images.origins))
    }
    if images.marks is None:
        columns["label"] = [
            SPLITS[UNLABELLED] if bare else csv_text(images.classes[key])
            for key, bare in zip(images.labels, is_bare, strict=True)
        ]
    for key, marks in (images.marks or {}).items():
        columns[COLUMN_PREFIX + images.classes[key]] = [
            "" if bare or mark == NOT_KNOWN else mark
            for mark, bare in zip(marks, is_bare, strict=True)
        ]
    columns["split"] = [SPLITS[TRAIN if split == UNLABELLED else split] for split in images.splits]
    columns["group"] = [numbers.setdefault(group, len(numbers) + 1) for group in groups]
    columns |= {} if images.store else {"sha256": [file_and_frame(ref)[0] for ref in images.refs]}
    with io.StringIO(newline="") as file:
        rows = dict.fromkeys(zip(*columns.values(), strict=True)) if images.has_labels else ()
        csv.writer(file, lineterminator="\n").writerows([columns, *rows])
        write_secret(path, file.getvalue().encode())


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
