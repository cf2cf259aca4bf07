"""What a site with a policy starts for each message, in place of Flower's `flwr-clientapp`.

Flower would install the server's bundle and import it. This runs the installed FedSAP instead, and
installs a bundle only if the site's owner approved it. It replaces two of Flower's private names.
"""

import os
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedsap_app.common.errors import InputError
from fedsap_app.common.files import write_atomically
from fedsap_app.deploy.bundles import Bundle
from fedsap_app.runs import audit

OTHER_PROGRAMS = (
    "flwr-agentapp",
    "flwr-serverapp",
    "flwr-simulation",
    "flwr-model",
    "flwr-connector",
)


def write_launchers(folder: Path, site: str, records: Path, approved: tuple[str, ...]) -> None:
    """Flower finds its programs on the PATH, where `folder` must come first."""
    command = shlex.join(
        [sys.executable, "-P", "-m", __name__, site, str(records), ",".join(approved)]
    )
    scripts = dict.fromkeys(OTHER_PROGRAMS, "echo This site runs only FedSAP. >&2; exit 1")
    for name, script in (scripts | {"flwr-clientapp": f'exec {command} "$@"'}).items():
        write_atomically(folder / name, f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o700)
        if not os.access(folder / name, os.X_OK):  # The PATH would pass it over.
            raise InputError(f"Programs in {folder} cannot run. Move the site's folder elsewhere.")


class Gate:
    """Stands in for the installing of a bundle, and then for the loading of its ClientApp."""

    def __init__(self, runtime: Any, site: str, records: Path, approved: list[str]) -> None:
        self.site, self.records, self.approved = site, records, approved
        self.install, self.loader = runtime.install_from_fab, runtime.get_load_client_app_fn
        self.bundle = Bundle({}, "")
        runtime.install_from_fab, runtime.get_load_client_app_fn = self.look_at, self.choose

    def look_at(self, content: bytes, **options: Any) -> None:
        with suppress(InputError):  # What cannot be read is refused like any other.
            self.bundle = Bundle.read(content)
        if not self.bundle.is_installed and self.bundle.digest in self.approved:
            self._log("Approved bundle", "")
            self.install(content, **options)
            for name in [name for name in sys.modules if name.split(".")[0] == "fedsap_app"]:
                del sys.modules[name]  # So that the bundle's own FedSAP is the one it imports.

    def choose(self, **options: Any) -> Callable[..., Any]:
        if self.bundle.is_installed:
            from fedsap_app.client.app import app

            return lambda *_: app
        if self.bundle.digest in self.approved:
            load: Callable[..., Any] = self.loader(**options)
            return load
        return lambda *_: self.refuse

    def refuse(self, message: Any, context: Any) -> Any:
        from flwr.app import ConfigRecord, Message, RecordDict

        text = (
            f"{self.site}: its policy refuses the run, by the rule bundles in its site.yaml: the "
            "server's code is not the FedSAP installed there. Install the same version on both, or "
            f"have its owner approve the bundle {self.bundle.digest}."
        )
        print(text, file=sys.stderr, flush=True)
        self._log("Refused bundle", text)
        return Message(RecordDict({"config": ConfigRecord({"refusal": text})}), reply_to=message)

    def _log(self, kind: str, text: str) -> None:
        entry = audit.Entry(experiment="unknown", code=self.bundle.digest, kind=kind, text=text)
        audit.append(self.records, entry)


def main() -> None:
    from flwr.supernode.cli.flwr_clientapp import flwr_clientapp

    site, records, approved, *rest = sys.argv[1:]
    runtime = sys.modules["flwr.supernode.runtime.run_clientapp"]
    Gate(runtime, site, Path(records), approved.split(","))
    sys.argv[1:] = [word for word in rest if word != "--allow-runtime-dependency-installation"]
    flwr_clientapp()


if __name__ == "__main__":
    main()
