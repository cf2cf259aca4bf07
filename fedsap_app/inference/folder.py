"""A client's model folder, which is complete by itself and can be copied anywhere."""

import csv
import json
import shutil
import tempfile
from pathlib import Path

from pydantic import BaseModel

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.files import FORMAT, check_format, write_atomically
from fedsap_app.common.names import csv_text
from fedsap_app.common.tensors import Tensors, save_tensors
from fedsap_app.config.schema import DataSettings
from fedsap_app.data.client_images import ClientImages
from fedsap_app.data.dataset import SPLITS, TRAIN, UNLABELLED
from fedsap_app.evaluation.scores import Scores
from fedsap_app.models import trained
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.weights import Weights

CARD, TENSORS, ENCODER, IMAGES = "model.json", "model.safetensors", "encoder", "images.csv"


class ModelCard(BaseModel):
    format: int = FORMAT
    method: str
    site: str
    round: int
    classes: list[str]
    aliases: dict[str, str]
    match_case: bool
    blueprint: Blueprint
    white_level: int | None
    default_rule: str
    temperatures: dict[str, float | None]  # By rule; None without validation images.
    unknown_beyond: float | None = None  # The distance past which an image is of no known class.
    scores: Scores

    @property
    def naming(self) -> DataSettings:
        """How this model's run matched class names."""
        return DataSettings(aliases=self.aliases, match_case=self.match_case)


def write_model_folder(
    folder: Path, card: ModelCard, tensors: Tensors, encoder: Weights | None, images: ClientImages
) -> None:
    """An earlier model at `folder` is removed only once the new one is whole."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
        new = Path(scratch) / "new"
        write_atomically(new / CARD, card.model_dump_json(indent=1))
        save_tensors(new / TENSORS, tensors)
        if encoder:
            encoder.copy_to(new / ENCODER)
        _write_image_list(new / IMAGES, images)
        if folder.exists():
            shutil.move(folder, Path(scratch) / "old")
        new.rename(folder)


def _write_image_list(path: Path, images: ClientImages) -> None:
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["row" if images.store else "path", "label", "split"])
        for origin, key, split in zip(images.origins, images.labels, images.splits, strict=True):
            if split == UNLABELLED:  # As a manifest spells it.
                writer.writerow([origin, SPLITS[UNLABELLED], SPLITS[TRAIN]])
            else:
                writer.writerow([origin, csv_text(images.classes[key]), SPLITS[split]])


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
    try:
        content = json.loads(path.read_bytes())
        check_format(path, {"format": content["format"]})
        return ModelCard.model_validate(content)
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged. Copy the model folder again.") from None
