"""A user's own method or model, named by import path: `package.module:name`."""

import pkgutil
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fedsap_app.common.errors import InputError


def is_import_path(name: str) -> bool:
    return re.fullmatch(r"\w+(\.\w+)*:\w+", name) is not None


def look_in_working_directory(name: str) -> None:
    """Let `name` be found beside the user, after everything installed, and check that it is."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    if find_spec(top := re.split("[.:]", name)[0]) is None:
        raise InputError(
            f"Cannot import {name}: install {top}, or run from the folder that holds it."
        )


def load(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"Cannot import {name}: {error}. Check the name, or put its module on PYTHONPATH."
        ) from None
