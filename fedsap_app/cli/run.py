from pathlib import Path
from typing import Annotated

import typer

from fedsap_app.cli.arguments import SuperLink, Words, settings_from


def run(
    words: Words = None,
    out: Annotated[
        Path | None, typer.Option(help="A new run folder. Default: under runs/.")
    ] = None,
    superlink: SuperLink = None,
) -> None:
    """Train a federation. With no arguments: FedSAP on the built-in digits."""
    settings = settings_from(words)
    from fedsap_app.federation.engines import api

    api.run(settings, out=out, superlink=superlink)
