"""FedSAP's own code: telling one copy from another, and loading its two entry files."""

import hashlib
from collections.abc import Mapping
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any

from fedsap_app.common.files import PACKAGE, shipped

SERVER_APP, CLIENT_APP = ENTRY_FILES = "server_app.py", "client_app.py"


def installed_code() -> dict[str, bytes]:
    """The package's Python files, without the entry files that a wheel puts in it."""
    paths = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    return {name: path.read_bytes() for name, path in paths.items() if name not in ENTRY_FILES}


def digest_of(files: Mapping[str, bytes]) -> str:
    """SHA-256, whatever line endings the checkout gave the files."""
    digest = hashlib.sha256()
    for name in sorted(files):
        for part in name.encode(), files[name].replace(b"\r\n", b"\n"):
            digest.update(hashlib.sha256(part).digest())
    return digest.hexdigest()


@cache
def code_hash() -> str:
    """Identifies this copy of the app in messages and logs."""
    return digest_of(installed_code())[:16]


def version() -> str:
    """Return a short name for this code. The server and the sites need the same."""
    return code_hash()[:8]


@cache
def load_app(name: str) -> Any:
    """The `app` of that file. It is found by its path, since any project may have such a module."""
    spec = spec_from_file_location(name.removesuffix(".py"), shipped(name))
    assert spec and spec.loader
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.app
