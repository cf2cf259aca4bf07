"""A client's model folder, which can be copied anywhere, and the list of its images."""

import csv
import hashlib
import io
import json
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field

from fedsap_app.common.errors import InputError, listing, suggest
from fedsap_app.common.files import (
    FORMAT,
    damaged,
    file_digest,
    private_folder,
    read_stored,
    scratch_folder,
    write_secret,
)
from fedsap_app.common.names import MODEL, csv_text, escaped, fold, tidy, unescaped
from fedsap_app.common.tensors import CPU, Tensors, load_tensors, moved, save_tensors, under
from fedsap_app.config.registry import METHODS, traits_of
from fedsap_app.data.table import (
    COLUMN_PREFIX,
    NO_LABEL,
    NOT_KNOWN,
    SPLITS,
    TRAIN,
    UNLABELLED,
    ImageTable,
    file_and_frame,
)
from fedsap_app.data.window import Rendering
from fedsap_app.models import weights
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.weights import Weights
from fedsap_app.prototypes.rules import Rules
from fedsap_app.results.measures import Scores
from fedsap_app.results.migrations.classifiers import read_rules
from fedsap_app.results.migrations.early_files import model_predates_checksums
from fedsap_app.results.migrations.images import with_rendering
from fedsap_app.results.migrations.runs import with_model
from fedsap_app.training.site_classifier import Readout

CARD, TENSORS, ENCODER = "model.json", "model.safetensors", "encoder"
COPY_AGAIN = "Copy the model folder again, or write it anew with `fedsap resume RUN`."
IMAGES = "images.csv"


class ModelCard(BaseModel):
    format: int = FORMAT
    method: str
    site: str
    experiment: str | None = None  # At a real site, the folder that lists its images.
    round: int
    classes: list[str]
    aliases: dict[str, str]
    match_case: bool
    blueprint: Blueprint
    rendering: Rendering
    checksums: dict[str, str] = Field(default_factory=dict)  # SHA-256, by file.
    default_rule: str
    temperatures: dict[str, float | None]  # By rule; None without validation images.
    unknown_beyond: float | None = None  # The distance past which an image is of no known class.
    readout: Readout = Readout()
    scores: Scores

    def number_of(self, name: str) -> int:
        """Return a class's number.

        Raises `InputError` unless the model has a class of that name.
        """
        spell = tidy if self.match_case else fold
        numbers = {spell(each): number for number, each in enumerate(self.classes)}
        if spell(name) not in numbers:
            raise InputError(f"This model has no class {name!r}. {suggest(name, self.classes)}")
        return numbers[spell(name)]

    def keys_of(self, own: Mapping[str, str]) -> list[str]:
        """Return each class's key among a site's `own`, or else one that the site lacks."""
        spell = tidy if self.match_case else fold
        keys = {spell(name): key for key, spelling in own.items() for name in (key, spelling)}
        return [keys.get(spell(name), f"\n{name}") for name in self.classes]


def write_model_folder(
    folder: Path, card: ModelCard, tensors: Tensors, encoder: Weights | None
) -> None:
    """Write a model's files. An earlier model there is removed only once the new one is whole."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(folder) as scratch:
        new = scratch / "new"
        private_folder(new)
        save_tensors(new / TENSORS, tensors, seal=False)
        checksums = {TENSORS: file_digest(new / TENSORS)}
        if encoder:
            encoder.copy_to(new / ENCODER)
            for name, path in encoder.files.items():
                checksums[f"{ENCODER}/{name}"] = file_digest(path, encoder.from_hub)
        checksums[CARD] = _digest(json.loads(card.model_dump_json()))
        card = card.model_copy(update={"checksums": checksums})
        write_secret(new / CARD, card.model_dump_json(indent=1).encode())
        if folder.exists():
            shutil.move(folder, Path(scratch) / "old")
        new.rename(folder)


def save_encoder(folder: Path, blueprint: Blueprint, dim: int, tensors: Tensors) -> None:
    """Let `model.weights=FOLDER` start another run from this encoder."""
    described = blueprint.model_copy(update={"features": dim}).model_dump_json()
    save_tensors(folder / weights.FILE, tensors, blueprint=described)


def read_card(folder: Path) -> ModelCard:
    path = folder / CARD
    if not path.is_file():
        below = [str(card.parent) for p in ("*", "*/*") for card in folder.glob(f"{p}/{CARD}")]
        if (folder / weights.FILE).is_file() and not below:
            raise InputError(
                f"{folder} holds an encoder but no classifier, for lack of labelled images. "
                f"Train one with: fedsap run model.weights={folder}"
            )
        remedy = f"Choose from: {listing(sorted(below), 4)}." if below else "Give RUN/clients/ID."
        raise InputError(f"{folder} is not a client's model folder: it has no {CARD}. {remedy}")
    card = read_stored(path, ModelCard, COPY_AGAIN, with_rendering)
    stored = json.loads(path.read_bytes())
    if card.checksums.get(CARD) != _digest(stored) and not model_predates_checksums(stored):
        raise InputError(f"{path} is damaged, or was edited. {COPY_AGAIN}")
    card.scores = with_model(card.scores, card.classes, card.default_rule)
    return card


def nameable_classes(folder: Path) -> list[str]:
    """Return the classes that the model can give as an answer. Its card lists the federation's."""
    card = read_card(folder)
    return nameable_in(read_tensors(folder, card), card, card.default_rule)


def nameable_in(tensors: Tensors, card: ModelCard, rule: str) -> list[str]:
    tensors = moved(tensors, CPU)
    is_shared = card.method not in METHODS or traits_of(card.method).shares_classifier
    rules = rules_in(tensors, card)
    bias = tensors.get("network/head.bias")
    nameable = rules.nameable(rule, bias, is_shared)
    return list(compress(card.classes, card.readout.learning_task.of_classes(nameable).tolist()))


def rules_in(tensors: Tensors, card: ModelCard) -> Rules:
    return read_rules(under("rules/", tensors), MODEL in card.temperatures)


def _digest(card: dict[str, object]) -> str:
    return hashlib.sha256(
        json.dumps(card | {"checksums": None}, sort_keys=True).encode()
    ).hexdigest()


def read_tensors(folder: Path, card: ModelCard) -> Tensors:
    check_files(folder, card)
    return load_tensors(folder / TENSORS, needs_checksum=False)


def check_files(folder: Path, card: ModelCard) -> None:
    for name in sorted(card.checksums.keys() - {CARD}):
        if not (path := folder / name).is_file():
            raise damaged(path, COPY_AGAIN)
        if file_digest(path) != card.checksums[name]:
            raise InputError(f"{path} has changed: it is damaged, or another run's. {COPY_AGAIN}")


def write_image_list(path: Path, images: ImageTable, by_unit: bool = False) -> None:
    """A table of labels that FedSAP reads, with each file's SHA-256.

    A site without labels lists nothing, since its model has seen nothing.
    """
    numbers: dict[int, int] = {}
    groups = images.units if by_unit else images.groups
    is_bare = images.splits == UNLABELLED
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
    names = list(images.classes.values())
    is_bare = images.splits == UNLABELLED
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
        """Read a model's list of images, or return None if it has none.

        In a simulation's folder, the other sites' images count too.
        """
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
