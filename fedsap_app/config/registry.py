"""The built-in methods by name, and the traits that any method declares of itself."""

import ast
import inspect
from dataclasses import dataclass, fields
from functools import cache
from importlib import import_module
from typing import Any

from fedsap_app.common.errors import InputError
from fedsap_app.common.files import PACKAGE
from fedsap_app.config import plugins

ABOUT_THE_TOTAL = ("summable", "noisable")
ABOUT_THE_LEARNER = ("stackable", "multi_label", "serves_unlabelled")
# The server hooks whose result cannot depend on who sent which part of a total.
BLIND_TO_SENDERS = {
    *("__init__", "start", "summary", "cohort"),
    *("initial_state", "loss_weights", "check_upload", "conclude"),
}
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


@dataclass(eq=False, repr=False)
class Traits:
    """What a method declares on its class. An instance is a copy, for code without the class."""

    shares_weights: bool = False
    """It sends weights, so all clients need one model."""
    shares_class_statistics: bool = False
    """It sends statistics for each class, subject to `data.share-minimum`."""
    closed_form: bool = False
    """It is solved in one round behind a frozen encoder, with no adapter."""
    tunes_encoder: bool = False
    """It trains the adapters of `model.rank`, inside a frozen encoder."""
    two_depths: bool = False
    """It shares features from inside the encoder too."""
    cosine_head: bool = False
    """It needs a head of cosines with a learned scale."""
    pseudo_labels: bool = False
    """It learns from unlabelled images beside labelled ones, on the `semi` schedule."""
    label_free: bool = False
    """It trains on every image, and on no label."""
    multi_label: bool = False
    """It can do `data.task=multi-label`, through the losses and sums of `self.task`."""
    serves_unlabelled: bool = False
    """It has a classifier for a site without labels, from the learner's `others()`."""
    trains_alone: bool = False
    """It trains each client by itself, so `alone` has nothing to add."""
    summable: bool = False
    """It needs only the total of the uploads, and so works with secure sums."""
    noisable: bool = False
    """It can work from the noisy moments of `privacy.epsilon`."""
    stackable: bool = False
    """It keeps `train` and has the same `losses` at every client, so clients can train together."""
    replayable: bool = True
    """Its steps change only tensors, so a CUDA graph can repeat them."""
    revision: int = 1
    """A number to raise when its results change, so that a resume can say so."""
    caveat: str = ""
    """What a report says beside its results."""

    @staticmethod
    def of(method: type) -> "Traits":
        """What a class declares or inherits, without the promises that it may have broken."""
        traits = Traits(**{trait.name: getattr(method, trait.name) for trait in fields(Traits)})
        for promise in ABOUT_THE_TOTAL + ABOUT_THE_LEARNER:
            if getattr(traits, promise) and not _still_holds(promise, method):
                setattr(traits, promise, False)
        return traits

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


def _still_holds(promise: str, method: Any) -> bool:
    """Whether a method has left alone all that a promise of one of its bases rests on."""
    promiser: Any = next(base for base in method.__mro__ if promise in vars(base))
    overridden = {
        name
        for name, hook in inspect.getmembers(promiser, inspect.isfunction)
        if getattr(method, name) is not hook
    }
    if promise in ABOUT_THE_TOTAL:
        return overridden <= BLIND_TO_SENDERS and method.learner.upload is promiser.learner.upload
    if promise == "stackable" and "personal" in overridden:
        return False
    return method.learner is promiser.learner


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
