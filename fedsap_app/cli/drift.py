import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from fedsap_app.cli.arguments import ModelFolder, Trust
from fedsap_app.common.names import printable

CHANGED = 3


def drift(
    model: ModelFolder,
    images: Annotated[Path, typer.Argument(help="A folder of new images. They need no labels.")],
    reference: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Compare with these, not the held-out ones."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    trust: Trust = None,
) -> None:
    """Say whether new images differ from the held-out ones. If so, exit with status 3."""
    from fedsap_app.upkeep import drift as drifting

    found = drifting.drift(model, images, reference, trust=trust)
    if as_json:
        print(json.dumps(found.as_dict(), indent=2))
    else:
        print("\n".join(map(printable, str(found).split("\n"))))
    for note in found.notes:
        print(f"Warning: {printable(note)}", file=sys.stderr)
    if found.changes:
        raise typer.Exit(CHANGED)
