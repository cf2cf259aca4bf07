"""A user's own method or model, named by import path: `package.module:name`."""

import os
import pkgutil
import re
import sys
import sysconfig
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fedsap_app.common.errors import InputError

_held: dict[str, Any] = {}  # What was given as an object, and no import would find.


def is_import_path(name: str) -> bool:
    return re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", name) is not None


def path_of(part: Any) -> str:
    return re.sub(r"<locals>\.|[^\w.:]", "", f"{part.__module__}:{part.__qualname__}")


def register(part: Any) -> str:
    """A name by which `load` finds a class or function in this process, wherever it was defined."""
    if not hasattr(part, "__qualname__"):
        raise InputError(f"Cannot name {part!r}. Give a class or a plain function.")
    name = path_of(part)
    _held.pop(name, None)
    if not refers_to(name, part):
        _held[name] = part
    return name


def refers_to(name: str, part: Any) -> bool:
    with suppress(InputError):
        return is_import_path(name) and load(name) is part
    return False


def only_in_this_process(name: str) -> bool:
    return name in _held or name.startswith("__main__:")


def look_in_working_directory(name: str) -> None:
    """Let `name` be found beside the user, after everything installed, and check that it is."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    if not only_in_this_process(name) and find_spec(top := re.split("[.:]", name)[0]) is None:
        raise InputError(
            f"Cannot import {name}: install {top}, or run from the folder that holds it."
        )


def search_path() -> dict[str, str]:
    """The variable with which another process finds the plug-ins that this one does."""
    folders = (str(Path(folder).absolute()) for folder in sys.path)
    installed = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib"))
    own = [folder for folder in folders if not folder.startswith(installed)]
    return {"PYTHONPATH": os.pathsep.join(own)}


def load(name: str) -> Any:
    try:
        return _held.get(name) or pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        remedy = (
            "It was defined in a script or notebook: call fedsap_app from there, after defining it."
            if name.startswith("__main__:")
            else "Check the name, or put its module on PYTHONPATH."
        )
        raise InputError(f"Cannot import {name}: {error}. {remedy}") from None
