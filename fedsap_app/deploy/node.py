"""Usage: node.py SITE_FOLDER DEVICE FLOWER_OPTIONS...

A site's SuperNode. It tells the gateway what it runs on, and how far it is with its images.
"""

import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedsap_app.common.code import version
from fedsap_app.common.files import write_atomically
from fedsap_app.deploy import layout
from fedsap_app.deploy.activity import Activity, log_line
from fedsap_app.federation.flower.supernode import run_supernode


@dataclass
class SiteNode:
    folder: Path
    device: str
    was_up: bool | None = None

    @property
    def node_id(self) -> int | None:
        with suppress(FileNotFoundError, ValueError):
            return int((self.folder / layout.NODE_ID).read_text())
        return None

    @node_id.setter
    def node_id(self, number: int | None) -> None:
        with suppress(OSError):
            write_atomically(self.folder / layout.NODE_ID, str(number), durable=False)

    def headers(self) -> dict[str, str]:
        encoded = Activity.read(self.folder).encoded
        return {
            layout.SITE_HEADER: f"{self.device} {version()}",
            layout.PROGRESS_HEADER: "-" if encoded is None else str(encoded),
        }

    def note_link(self, is_up: bool) -> None:
        """Log one line when the server is lost and one when it is back, not one for each try."""
        if self.was_up != is_up:
            self.was_up = is_up
            log_line(
                "Connected to the server." if is_up else "The server does not answer. Trying on."
            )


if __name__ == "__main__":
    run_supernode(SiteNode(Path(sys.argv.pop(1)), sys.argv.pop(1)))
