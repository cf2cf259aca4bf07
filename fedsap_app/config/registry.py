"""The built-in methods: plug-ins with short names. Nothing else knows a method by its name.

Their traits stand here, and their classes take them over. Importing a class would load torch and
Flower, and delay every settings error by seconds.
"""

from dataclasses import replace
from importlib import import_module
from typing import Any

from fedsap_app.common.errors import InputError
from fedsap_app.config import plugins
from fedsap_app.config.traits import Traits

_AVERAGING = Traits(shares_weights=True, summable=True)
_LABEL_FREE = replace(_AVERAGING, label_free=True)
_PROTOTYPES = Traits(shares_class_statistics=True)
_BUILT_IN = {  # The class within `fedsap_app.methods`, and its traits.
    "fedsap": (
        "fedsap:FedSAP",
        replace(
            _PROTOTYPES,
            pseudo_labels=True,
            multi_label=True,
            summable=True,
            noisable=True,
            caveat="fedsap is a reconstruction from the paper's abstract and captions.",
        ),
    ),
    "fedsap-tuned": (
        "fedsap_tuned:FedSAPTuned",
        replace(
            _AVERAGING,
            shares_class_statistics=True,
            tunes_encoder=True,
            multi_label=True,
            serves_unlabelled=True,
            caveat="fedsap-tuned is our own extension, beyond the FedSAP paper.",
        ),
    ),
    "fedproto": (
        "fedproto:FedProto",
        replace(_PROTOTYPES, pseudo_labels=True, multi_label=True, summable=True, noisable=True),
    ),
    "local": ("local:Local", Traits(multi_label=True, trains_alone=True, summable=True)),
    "fedavg": ("fedavg:FedAvg", _AVERAGING),
    "fedlda": (
        "fedlda:FedLDA",
        replace(
            _PROTOTYPES,
            closed_form=True,
            multi_label=True,
            serves_unlabelled=True,
            summable=True,
            noisable=True,
        ),
    ),
    "fedprox": ("fedprox:FedProx", _AVERAGING),
    "fedavg-ft": ("fedavg_ft:FedAvgFT", _AVERAGING),
    "fedper": ("fedper:FedPer", _AVERAGING),
    "fedrep": ("fedrep:FedRep", _AVERAGING),
    "ditto": ("ditto:Ditto", _AVERAGING),
    "moon": ("moon:Moon", _AVERAGING),
    "fednh": ("fednh:FedNH", replace(_AVERAGING, shares_class_statistics=True, cosine_head=True)),
    "fedtgp": ("fedtgp:FedTGP", _PROTOTYPES),
    "fedpac": ("fedpac:FedPAC", replace(_PROTOTYPES, shares_weights=True, revision=2)),
    "fedmps": ("fedmps:FedMPS", replace(_PROTOTYPES, two_depths=True, replayable=False)),
    "fedcmd": ("fedcmd:FedCMD", Traits(shares_weights=True)),
    "ssd": ("ssd:SSD", _LABEL_FREE),
    "fedalignuniform": ("fedalignuniform:FedAlignUniform", _LABEL_FREE),
    "fedsimclr": ("fedsimclr:FedSimCLR", _LABEL_FREE),
    "feddecorr": ("feddecorr:FedDecorr", _LABEL_FREE),
}
METHODS = {name: f"fedsap_app.methods.{path}" for name, (path, _) in _BUILT_IN.items()}
DEFAULT, BASELINE = "fedsap", "local"
import_module("fedsap_app.methods.options")  # Its classes enter themselves in `GROUPS`.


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
    return _BUILT_IN[name][1] if name in METHODS else Traits.of(load_method(name))
