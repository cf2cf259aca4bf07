"""A client's model folder, which is complete by itself and can be copied anywhere."""

import hashlib
import json
import shutil
from collections.abc import Mapping
from itertools import compress
from pathlib import Path

from pydantic import BaseModel, Field

from fedsap_app.common.errors import InputError, listing, suggest
from fedsap_app.common.files import (
    FORMAT,
    file_digest,
    private_folder,
    scratch_folder,
    write_secret,
)
from fedsap_app.common.names import MODEL, fold, tidy
from fedsap_app.common.stored import damaged, read_stored
from fedsap_app.common.tensors import CPU, Tensors, load_tensors, moved, save_tensors, under
from fedsap_app.config.registry import METHODS, traits_of
from fedsap_app.data.window import Rendering
from fedsap_app.models import trained
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.weights import Weights
from fedsap_app.prototypes.rules import Rules
from fedsap_app.results.migrations.checksums import model_predates_checksums
from fedsap_app.results.migrations.classifiers import read_rules
from fedsap_app.results.migrations.images import with_rendering
from fedsap_app.results.migrations.scores import with_model
from fedsap_app.results.scores import Scores
from fedsap_app.training.tasks.readout import Readout

CARD, TENSORS, ENCODER = "model.json", "model.safetensors", "encoder"
COPY_AGAIN = "Copy the model folder again, or write it anew with `fedsap resume RUN`."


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
        """Raises `InputError` unless the model has a class of that name."""
        spell = tidy if self.match_case else fold
        numbers = {spell(each): number for number, each in enumerate(self.classes)}
        if spell(name) not in numbers:
            raise InputError(f"This model has no class {name!r}. {suggest(name, self.classes)}")
        return numbers[spell(name)]

    def keys_of(self, own: Mapping[str, str]) -> list[str]:
        """For each class, its key among a site's `own`, or else one that the site does not have."""
        spell = tidy if self.match_case else fold
        keys = {spell(name): key for key, spelling in own.items() for name in (key, spelling)}
        return [keys.get(spell(name), f"\n{name}") for name in self.classes]


def write_model_folder(
    folder: Path, card: ModelCard, tensors: Tensors, encoder: Weights | None
) -> None:
    """An earlier model at `folder` is removed only once the new one is whole."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(folder) as scratch:
        new = scratch / "new"
        private_folder(new)
        save_tensors(new / TENSORS, tensors, seal=False)
        checksums = {TENSORS: file_digest(new / TENSORS)}
        if encoder:
            encoder.copy_to(new / ENCODER)
            checksums |= {f"{ENCODER}/{k}": file_digest(path) for k, path in encoder.files.items()}
        checksums[CARD] = _digest(json.loads(card.model_dump_json()))
        card = card.model_copy(update={"checksums": checksums})
        write_secret(new / CARD, card.model_dump_json(indent=1).encode())
        if folder.exists():
            shutil.move(folder, Path(scratch) / "old")
        new.rename(folder)


def save_encoder(folder: Path, blueprint: Blueprint, dim: int, tensors: Tensors) -> None:
    """Let `model.weights=FOLDER` start another run from this encoder."""
    described = blueprint.model_copy(update={"features": dim}).model_dump_json()
    save_tensors(folder / trained.FILE, tensors, blueprint=described)


def read_card(folder: Path) -> ModelCard:
    path = folder / CARD
    if not path.is_file():
        below = [str(card.parent) for p in ("*", "*/*") for card in folder.glob(f"{p}/{CARD}")]
        if (folder / trained.FILE).is_file() and not below:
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
    """Those that the model can give as an answer. It lists the whole federation's."""
    card = read_card(folder)
    return nameable_in(read_tensors(folder, card), card, card.default_rule)


def nameable_in(tensors: Tensors, card: ModelCard, rule: str) -> list[str]:
    tensors = moved(tensors, CPU)
    is_shared = card.method not in METHODS or traits_of(card.method).shares_classifier
    rules, bias = rules_in(tensors, card), tensors.get("network/head.bias")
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
