"""The built-in methods: plug-ins with short names. Nothing else knows a method by its name."""

import ast
from dataclasses import dataclass, fields
from functools import cache
from importlib import import_module
from typing import Any

from fedsap_app.common.errors import InputError
from fedsap_app.common.files import PACKAGE
from fedsap_app.config import plugins

METHODS = {
    "fedsap": "fedsap_app.methods.fedsap:FedSAP",
    "fedsap-tuned": "fedsap_app.methods.fedsap_tuned:FedSAPTuned",
    "fedproto": "fedsap_app.methods.fedproto:FedProto",
    "local": "fedsap_app.methods.local:Local",
    "fedavg": "fedsap_app.methods.fedavg:FedAvg",
    "fedlda": "fedsap_app.methods.fedlda:FedLDA",
    "fedprox": "fedsap_app.methods.fedprox:FedProx",
    "fedavg-ft": "fedsap_app.methods.fedavg_ft:FedAvgFT",
    "fedper": "fedsap_app.methods.fedper:FedPer",
    "fedrep": "fedsap_app.methods.fedrep:FedRep",
    "ditto": "fedsap_app.methods.ditto:Ditto",
    "moon": "fedsap_app.methods.moon:Moon",
    "fednh": "fedsap_app.methods.fednh:FedNH",
    "fedtgp": "fedsap_app.methods.fedtgp:FedTGP",
    "fedpac": "fedsap_app.methods.fedpac:FedPAC",
    "fedmps": "fedsap_app.methods.fedmps:FedMPS",
    "fedcmd": "fedsap_app.methods.fedcmd:FedCMD",
    "ssd": "fedsap_app.methods.ssd:SSD",
    "fedalignuniform": "fedsap_app.methods.fedalignuniform:FedAlignUniform",
    "fedsimclr": "fedsap_app.methods.fedsimclr:FedSimCLR",
    "feddecorr": "fedsap_app.methods.feddecorr:FedDecorr",
}
DEFAULT, BASELINE = "fedsap", "local"
import_module("fedsap_app.methods.options")  # Its classes enter themselves in `GROUPS`.


@dataclass(eq=False, repr=False)
class Traits:
    """What a method declares on its class. An instance is a copy, for code without the class."""

    shares_weights: bool = False
    shares_class_statistics: bool = False
    closed_form: bool = False  # Solved in one round on frozen features, with no adapter.
    tunes_encoder: bool = False  # Trains the adapters of `model.rank`, inside a frozen encoder.
    two_depths: bool = False  # Shares features from inside the encoder too.
    cosine_head: bool = False
    pseudo_labels: bool = False  # Learns from unlabelled images beside labelled ones.
    label_free: bool = False  # Trains on every image, and on no label.
    multi_label: bool = False  # Can do `data.task=multi-label`.
    serves_unlabelled: bool = False  # Has a classifier for a site without labels.
    trains_alone: bool = False  # So there is nothing for `alone` to add.
    summable: bool = False  # The server needs only the uploads' total, so secure sums can serve.
    noisable: bool = False  # It can work from noisy moments, for `privacy.epsilon`.
    replayable: bool = True  # A step changes only tensors, so a CUDA graph can repeat it.
    caveat: str = ""  # What a report says beside its results.

    @staticmethod
    def of(method: type) -> "Traits":
        return Traits(**{trait.name: getattr(method, trait.name) for trait in fields(Traits)})

    @property
    def needs_one_model(self) -> bool:
        return self.shares_weights or self.closed_form or self.two_depths

    @property
    def shares_classifier(self) -> bool:
        """Whether a client's head can have learned from classes that the client lacks."""
        return self.shares_weights or self.closed_form

    @property
    def shares_matrix(self) -> bool:
        """Whether it sends the features' second moments."""
        return self.closed_form or self.tunes_encoder

    @property
    def sends_nothing(self) -> bool:
        return self.trains_alone and self.summable  # A subclass with an upload is not summable.

    @property
    def shares_only_statistics(self) -> bool:
        return self.shares_class_statistics and not self.shares_weights


def load_method(name: str) -> Any:
    method = plugins.load(METHODS.get(name, name))
    if not (isinstance(method, type) and issubclass(method, Traits)):
        raise InputError(f"method={name} is not a method. Derive it from fedsap_app.Method.")
    return method


def methods_with(trait: str) -> str:
    """The built-in ones, for a message."""
    return ", ".join(name for name in METHODS if getattr(traits_of(name), trait))


def short_name(path: str) -> str:
    return next((name for name, ours in METHODS.items() if ours == path), path)


def traits_of(name: str) -> Traits:
    """A user's method is imported for this, and a built-in one is not."""
    if name not in METHODS:
        return Traits.of(load_method(name))
    return Traits(**{k: v for k, v in _declared(METHODS[name]).items() if hasattr(Traits, k)})


@cache
def _declared(path: str) -> dict[str, Any]:
    """The constants in a class's body and its bases', read from the source.

    Importing the class would load torch and Flower, and delay every settings error by seconds.
    """
    module, name = path.split(":")
    body = ast.parse((PACKAGE.parent / f"{module.replace('.', '/')}.py").read_bytes()).body
    imports = (node for node in body if isinstance(node, ast.ImportFrom))
    homes = {alias.name: node.module for node in imports for alias in node.names}
    (found,) = (node for node in body if isinstance(node, ast.ClassDef) and node.name == name)
    base = ast.unparse(found.bases[0])
    inherited = _declared(f"{homes[base]}:{base}") if ".methods." in str(homes[base]) else {}
    return inherited | {
        ast.unparse(node.targets[0]): node.value.value
        for node in found.body
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
    }
