"""Finding an encoder's weights: on the Hub, on disk, or from one of our runs."""

import contextlib
import json
import os
import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from fedsap_app.common.errors import InputError, suggest
from fedsap_app.common.files import check_tensor_file, file_digest
from fedsap_app.common.machine import hub_remedy
from fedsap_app.config.keys import PRETRAINED_PREFIXES
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.results.migrations.early_files import encoder_predates_checksums

FILE = "encoder.safetensors"
TENSORS = "model.safetensors"
HF_FILES = (TENSORS, "config.json", "preprocessor_config.json")


def describe_trained(path: Path, name: str) -> Blueprint:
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


@dataclass(frozen=True)
class Weights:
    files: dict[str, Path]  # By the name that each has on the Hub.
    from_hub: bool = False

    def __hash__(self) -> int:
        return hash(self.tensors)

    @property
    def tensors(self) -> Path:
        return self.files[TENSORS]

    @property
    def digest(self) -> str:
        return file_digest(self.tensors, self.from_hub)

    @property
    def family(self) -> str | None:
        return self.read("config.json").get("model_type") if "config.json" in self.files else None

    @property
    def needs_transformers(self) -> bool:
        if "config.json" not in self.files:
            return False
        config = self.read("config.json")
        return bool(config.get("model_type") != "dinov2" or config.get("use_swiglu_ffn"))

    def read(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.files[name].read_bytes()))
        except (ValueError, TypeError):
            raise InputError(f"{self.files[name]} is damaged. Copy it again.") from None

    def copy_to(self, folder: Path) -> None:
        """The Hub's cached files never change, so they are hard-linked where that is possible."""
        folder.mkdir(parents=True, exist_ok=True)
        for name, path in self.files.items():
            if self.from_hub:
                with contextlib.suppress(OSError):
                    os.link(path.resolve(), folder / name)
            if not (folder / name).exists():
                shutil.copyfile(path, folder / name)


def locate_weights(name: str, local: str | Path | None = None) -> Weights | None:
    """The files of a pretrained model, downloaded if need be; None for a fresh start."""
    if not name.startswith(PRETRAINED_PREFIXES):
        return None if local is None else _locate_trained(name, Path(local))
    weights = _locate(name, local)
    if weights.needs_transformers and find_spec("transformers") is None:
        raise InputError(f"model.name={name} needs transformers: pip install '.[hf]'.")
    return weights


def _locate_trained(name: str, path: Path) -> Weights:
    """A run's or a client's folder, a copy made by `copy_to`, or the file itself."""
    path = path.expanduser().absolute()
    if path.is_dir():
        is_copy = (path / TENSORS).exists() and not (path / FILE).exists()
        path /= TENSORS if is_copy else FILE
    describe_trained(path, name)
    return Weights({TENSORS: path})


def _locate(name: str, local: str | Path | None) -> Weights:
    wanted = HF_FILES if name.startswith("hf/") else (TENSORS,)
    if local is None:
        return Weights({file: _download(name, file) for file in wanted}, from_hub=True)
    path = Path(local).expanduser().absolute()
    folder = path if path.is_dir() else path.parent
    files = {file: folder / file for file in wanted} | ({} if path.is_dir() else {TENSORS: path})
    for file in files.values():
        if not file.is_file():
            raise InputError(
                f"model.weights: there is no {file}. {name} needs {', '.join(wanted)}."
            )
    try:
        with safe_open(files[TENSORS], "numpy"):
            return Weights(files)
    except SafetensorError:
        raise InputError(
            f"model.weights: {files[TENSORS]} is not a safetensors file. Pickled checkpoints are "
            "never opened; convert yours with safetensors.torch.save_file."
        ) from None


def _download(name: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository = name.removeprefix("hf/")
    try:
        cached = try_to_load_from_cache(repository, file)
        if name.startswith("timm/") and not isinstance(cached, str):  # Some live elsewhere.
            repository = _timm_repository(name)
            cached = try_to_load_from_cache(repository, file)
        return Path(cached if isinstance(cached, str) else hf_hub_download(repository, file))
    except InputError:
        raise
    except Exception as error:  # The Hub's client raises many unrelated types.
        remedy = hub_remedy(error, "set model.weights to a local copy")
        raise InputError(f"Cannot get {file} for model.name={name}. {remedy}") from None


def _timm_repository(name: str) -> str:
    import timm

    known = timm.list_pretrained()
    wanted = name.removeprefix("timm/")
    if wanted not in known and wanted not in timm.list_models(pretrained=False):
        raise InputError(f"timm has no model {wanted!r}. {suggest(wanted, known)}")
    config = timm.get_pretrained_cfg(wanted)
    if config is None or not config.hf_hub_id:
        raise InputError(f"timm has no pretrained weights for {wanted}. Set model.weights=FILE.")
    return str(config.hf_hub_id).partition("@")[0]
