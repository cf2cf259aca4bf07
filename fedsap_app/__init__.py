"""Federated representation learning on images with shared class prototypes.

The names in `__all__` are the public Python interface. They load on first use, so that importing
the package costs neither torch nor Flower.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "run": "federation.engines.api",
    "resume": "federation.engines.api",
    "inspect": "federation.engines.api",
    "compare": "cli.comparison",
    "write_report": "report.page",
    "open_run": "federation.engines.serving",
    "load_method": "config.registry",
    "initial_arrays": "federation.client.stock",
    "FedSAPStrategy": "methods.plain_strategy",
    "save_datasets": "data.torch_datasets",
    "Method": "methods.method",
    "Learner": "training.learner",
    "Rejected": "federation.messages",
    "PseudoLabels": "training.loop",
    "Examples": "training.examples",
    "Bank": "prototypes.bank",
    "class_prototypes": "prototypes.bank",
    "pool": "prototypes.bank",
    "alignment_loss": "prototypes.losses",
    "separation_loss": "prototypes.losses",
    "ramp": "prototypes.curriculum",
    "load_settings": "config.loading",
    "Classifier": "classifier.classifier",
    "review": "classifier.review",
    "explain": "classifier.explain",
    "drift": "classifier.drift",
    "FedSAP": "methods.fedsap",
    "FedProto": "methods.fedproto",
    "FedAvg": "methods.fedavg",
    "FedLDA": "methods.fedlda",
    "Local": "methods.local",
    "InputError": "common.errors",
    "RunError": "common.errors",
}
__all__ = [*_HOMES, "client_app"]


def __getattr__(name: str) -> Any:
    if name == "client_app":
        from fedsap_app.common.code import CLIENT_APP, load_app

        return load_app(CLIENT_APP)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
