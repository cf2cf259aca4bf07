"""An encoder that one of our runs trained from scratch, as the start of another."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from fedsap_app.common.errors import InputError
from fedsap_app.common.stored import check_tensor_file
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.results.migrations.checksums import encoder_predates_checksums

FILE = "encoder.safetensors"


def describe(path: Path, name: str) -> Blueprint:
    """How the encoder in a file was built, which must be as the architecture `name`."""
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
        blueprint = Blueprint.model_validate_json(metadata["blueprint"])
    except (OSError, SafetensorError, KeyError, ValueError):
        raise InputError(
            f"model.weights: {path} is missing, or is not an encoder that FedSAP saved. Give the "
            "folder of a finished run of a method without labels, such as ssd, or set "
            "model.name=timm/NAME or hf/NAME."
        ) from None
    check_tensor_file(path, metadata, not encoder_predates_checksums(metadata["blueprint"]))
    if blueprint.name != name:
        raise InputError(f"{path} is not a {name} encoder. Set model.name={blueprint.name}.")
    return blueprint


def check_fit(source: Blueprint, image_size: int | None, features: int | None) -> None:
    for key, wanted, fixed in (
        ("data.image-size", image_size, source.shape[0]),
        ("model.features", features, source.features),
    ):
        if wanted not in (None, fixed):
            raise InputError(
                f"{key}={wanted}, but the encoder in model.weights has {fixed}. Set {key}=null."
            )
