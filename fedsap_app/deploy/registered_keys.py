"""Keeping the SuperLink's nodes those of the server's keys/ folder, also while it runs."""

import time
from collections.abc import Mapping
from pathlib import Path

from fedsap_app.common.names import KEY_FILES, REMOVED_KEYS
from fedsap_app.deploy import layout
from fedsap_app.deploy.credentials import as_flower_has_it
from fedsap_app.federation.flower.control import Control, NodeInfo

UNREGISTERED = "unregistered"
MISSING_SECONDS = 60.0


class RegisteredKeys:
    def __init__(self, folder: Path, control: Control) -> None:
        self.folder, self.control = folder, control
        self.told: set[tuple[Path, bytes | None]] = set()
        self.files: dict[bytes, Path] = {}  # Where each key was last seen.
        self.missing_since: dict[bytes, float] = {}

    def tend(self) -> None:
        keys, nodes = self._keys_in(layout.PUBLIC_KEYS), self.control.nodes()
        statuses = {node.public_key: node.status for node in nodes}
        for path, key in keys.items():
            text = f"Site {path.stem} may connect."
            if key is None:
                text = f"{path} is not a site's public key. Copy it again, or delete it."
            elif key not in statuses:
                self.control.register(key)
                statuses[key] = "registered"
            elif statuses[key] == UNREGISTERED:
                text = f"{path} was withdrawn for good. That site needs `fedsap deploy renew`."
            if (path, key) not in self.told:
                self.told.add((path, key))
                print(text, flush=True)
        self.told &= set(keys.items())
        self.files |= {key: path for path, key in keys.items() if key}
        self._withdraw([node for node in nodes if node.status != UNREGISTERED], keys)

    def _withdraw(self, nodes: list[NodeInfo], keys: Mapping[Path, bytes | None]) -> None:
        """That is final. So a key that is only missing, as while a folder is copied, has time."""
        now, removed = time.monotonic(), self._keys_in(REMOVED_KEYS).values()
        absent = {node.public_key: node for node in nodes if node.public_key not in keys.values()}
        self.missing_since = {key: self.missing_since.get(key, now) for key in absent}
        has_folder = (self.folder / layout.PUBLIC_KEYS).is_dir()
        for key, node in absent.items():
            is_replaced = key in self.files and keys.get(self.files[key]) is not None
            is_gone = has_folder and now - self.missing_since[key] > MISSING_SECONDS
            if key in removed or is_replaced or is_gone:
                self.control.unregister(node.node_id)
                print("Withdrew a key that is no longer in keys/.", flush=True)

    def _keys_in(self, name: str) -> dict[Path, bytes | None]:
        return {
            path: as_flower_has_it(path) for path in sorted(self.folder.glob(f"{name}/{KEY_FILES}"))
        }
