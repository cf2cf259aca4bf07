from pathlib import Path
from typing import Annotated

import typer

from fedsap_app.cli.arguments import SuperLink


def resume(
    folder: Annotated[Path, typer.Argument(help="The run folder.")],
    changes: Annotated[list[str] | None, typer.Argument(metavar="[rounds=N]...")] = None,
    superlink: SuperLink = None,
) -> None:
    """Continue a run from its checkpoint, or extend a finished one."""
    from fedsap_app.federation.engines import api

    api.resume(folder, changes or [], superlink=superlink)
