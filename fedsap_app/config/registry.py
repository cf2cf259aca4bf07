"""The built-in methods, which are plug-ins with short names."""

import ast
from dataclasses import fields
from functools import cache
from importlib import import_module
from typing import Any

from fedsap_app.common.errors import InputError
from fedsap_app.common.files import PACKAGE
from fedsap_app.config import plugins
from fedsap_app.config.traits import Traits

_CLASSES = {
    "fedsap": "fedsap:FedSAP",
    "fedsap-tuned": "fedsap_tuned:FedSAPTuned",
    "fedproto": "fedproto:FedProto",
    "local": "local:Local",
    "fedavg": "fedavg:FedAvg",
    "fedlda": "fedlda:FedLDA",
    "fedprox": "fedprox:FedProx",
    "fedavg-ft": "fedavg_ft:FedAvgFT",
    "fedper": "fedper:FedPer",
    "fedrep": "fedrep:FedRep",
    "ditto": "ditto:Ditto",
    "moon": "moon:Moon",
    "fednh": "fednh:FedNH",
    "fedtgp": "fedtgp:FedTGP",
    "fedpac": "fedpac:FedPAC",
    "fedmps": "fedmps:FedMPS",
    "fedcmd": "fedcmd:FedCMD",
    "ssd": "ssd:SSD",
    "fedalignuniform": "fedalignuniform:FedAlignUniform",
    "fedsimclr": "fedsimclr:FedSimCLR",
    "feddecorr": "feddecorr:FedDecorr",
}
METHODS = {name: f"fedsap_app.methods.{path}" for name, path in _CLASSES.items()}
DEFAULT, BASELINE = "fedsap", "local"
import_module("fedsap_app.methods.options")  # Its classes enter themselves in `GROUPS`.


def load_method(name: str) -> Any:
    """The class of a built-in method, or the one that an import path names."""
    method = plugins.load(METHODS.get(name, name))
    if not (isinstance(method, type) and issubclass(method, Traits)):
        raise InputError(f"method={name} is not a method. Derive it from fedsap_app.Method.")
    return method


def methods_with(trait: str) -> str:
    """The built-in methods that have a trait, as a list for a message."""
    return ", ".join(name for name in METHODS if getattr(traits_of(name), trait))


def short_name(path: str) -> str:
    return next((name for name, ours in METHODS.items() if ours == path), path)


def traits_of(name: str) -> Traits:
    return _read_traits(name) if name in METHODS else Traits.of(load_method(name))


@cache
def _read_traits(name: str) -> Traits:
    """The traits that a built-in class lists in its body, read from its source.

    Importing it would load torch and Flower, and so delay `inspect` and every settings error by
    two seconds.
    """
    module, class_name = _CLASSES[name].split(":")
    source = ast.parse((PACKAGE / "methods" / f"{module}.py").read_bytes())
    classes = {node.name: node for node in source.body if isinstance(node, ast.ClassDef)}
    known = {trait.name for trait in fields(Traits)}
    listed = {}
    for line in classes[class_name].body:
        if isinstance(line, ast.Assign) and (trait := ast.unparse(line.targets[0])) in known:
            listed[trait] = ast.literal_eval(line.value)
    return Traits(**listed)
