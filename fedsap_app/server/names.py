"""A site's name belongs to its key: the one in the server's `keys/NAME.pub`."""

import os
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_public_key, load_ssh_public_key
from flwr.serverapp import Grid

from fedsap_app.common.names import KEY_FILES, KEYS_VARIABLE, REMOVED_KEYS, tidy


def server_folder() -> Path | None:
    """None unless `fedsap deploy start` runs this server."""
    return Path(keys).parent if (keys := os.environ.get(KEYS_VARIABLE)) else None


def admitted_names() -> set[str]:
    return _names_in("keys")


def admitted_keys() -> dict[str, bytes]:
    keys, server = {}, server_folder()
    for path in server.glob(f"keys/{KEY_FILES}") if server else ():
        with suppress(OSError):
            keys[tidy(path.stem)] = path.read_bytes()
    return keys


def removed_names() -> set[str]:
    """`deploy remove-site` moves a key to `removed/`. A new key admits the name again."""
    return _names_in(REMOVED_KEYS) - admitted_names()


def _names_in(folder: str) -> set[str]:
    server = server_folder()
    return {tidy(path.stem) for path in server.glob(f"{folder}/{KEY_FILES}")} if server else set()


def check_name(grid: Grid, node: int, name: str) -> str | None:
    """Why the node may not have that name, if so. Flower has checked that it holds its key."""
    if not (folder := os.environ.get(KEYS_VARIABLE)):
        return None
    own = [info.public_key for info in grid.get_nodes() if info.node_id == node]
    names = []
    for path in Path(folder).glob(KEY_FILES):
        with suppress(ValueError, UnsupportedAlgorithm):
            if own and load_ssh_public_key(path.read_bytes()) == load_pem_public_key(own[0]):
                names.append(tidy(path.stem))
    if name in names:
        return None
    whose = f"belongs to {names[0]}" if names else "is not in the server's keys/ folder"
    return (
        f"it claims the name {name}, but its key {whose}. A site's name is that of its .pub file."
    )
