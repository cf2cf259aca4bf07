"""Putting something of ours in the place of a library's own."""

from collections.abc import Callable
from typing import Any

from fedsap_app.common.errors import RunError


def patch(owner: object, name: str, make: Callable[[Any], object]) -> None:
    """`make` gets what is there now. Plain assignment would pass even after a rename."""
    if not hasattr(owner, name):
        raise RunError(
            f"{getattr(owner, '__name__', type(owner).__name__)} has no {name}, so this is not the "
            "version of Flower or Ray that FedSAP needs. Install FedSAP again."
        )
    setattr(owner, name, make(getattr(owner, name)))
