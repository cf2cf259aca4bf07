from pathlib import Path
from typing import Annotated

import typer

from fedsap_app.cli.arguments import Words, settings_from


def compare(
    methods: Annotated[str, typer.Option(metavar="A,B,C", help="`local` is always added.")],
    words: Words = None,
    seeds: Annotated[int, typer.Option(min=1, help="How many seeds.")] = 3,
    vary: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="Report every value.")
    ] = None,
    tune: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B", help="Choose a value per method, on validation data."),
    ] = None,
    rule: Annotated[str, typer.Option(help="head, prototype or all-classes.")] = "head",
    out: Annotated[Path | None, typer.Option(help="A new folder, or one to continue.")] = None,
) -> None:
    """Run several methods on identical partitions, and tabulate the differences."""
    settings = settings_from(words)
    from fedsap_app.study import comparison
    from fedsap_app.study.plan import parse_axes

    comparison.compare(
        settings,
        methods=[method.strip() for method in methods.split(",")],
        seeds=seeds,
        vary=parse_axes(vary or []),
        tune=parse_axes(tune or []),
        rule=rule,
        out=out,
    )
