from pathlib import Path
from typing import Annotated

import typer

from fedsap_app.cli.arguments import Words, settings_from


def inspect(
    words: Words = None,
    preview: Annotated[
        Path | None,
        typer.Option(metavar="FILE.png", help="Draw some images as the model will see them."),
    ] = None,
) -> None:
    """Show what the data holds and who gets what, without training."""
    settings = settings_from(words)
    from fedsap_app.federation.engines import api

    print(api.inspect(settings, preview=preview))
    if preview:
        print(f"\nPreview: {preview.absolute()}")
