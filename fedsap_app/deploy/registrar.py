"""Keeping the SuperLink's nodes those of the server's keys/ folder, also while it runs."""

from pathlib import Path

from fedsap_app.deploy import layout
from fedsap_app.deploy.credentials import as_flower_has_it
from fedsap_app.engines.control import Control

UNREGISTERED = "unregistered"


class Registrar:
    def __init__(self, folder: Path, control: Control) -> None:
        self.folder, self.control = folder, control
        self.told: set[tuple[Path, bytes | None]] = set()
        self.absent: set[int] = set()

    def tend(self) -> None:
        files = sorted(self.folder.glob(f"{layout.PUBLIC_KEYS}/*.pub"))
        keys = {path: as_flower_has_it(path) for path in files}
        nodes = {node.public_key: node for node in self.control.nodes()}
        for path, key in keys.items():
            if (path, key) in self.told and not (key and key not in nodes):
                continue
            text = f"Site {path.stem} may connect."
            if key is None:
                text = f"{path} is not a site's public key. Copy it again."
            elif key not in nodes:
                self.control.register(key)
                nodes = {node.public_key: node for node in self.control.nodes()}
            elif nodes[key].status == UNREGISTERED:
                text = (
                    f"{path} was withdrawn, which is final. That site needs `fedsap deploy renew`."
                )
            self.told.add((path, key))
            print(text, flush=True)
        self.told &= set(keys.items())
        # Withdrawing is final, so not for a file that is being copied, or a folder that is gone.
        is_settled = None not in keys.values() and (self.folder / layout.PUBLIC_KEYS).is_dir()
        absent = {
            node.node_id
            for key, node in nodes.items()
            if is_settled and key not in keys.values() and node.status != UNREGISTERED
        }
        for node_id in absent & self.absent:
            self.control.unregister(node_id)
            print("Withdrew a key that is no longer in keys/.", flush=True)
        self.absent = absent
