from pathlib import Path
from typing import Annotated

import typer

from fedsap_app.cli.arguments import Words, settings_from, split_words


def compare(
    words: Words = None,
    methods: Annotated[str, typer.Option(metavar="A,B,C", help="`local` is always added.")] = "",
    seeds: Annotated[int | None, typer.Option(min=1, help="How many. Default: 3.")] = None,
    vary: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="Report every value.")
    ] = None,
    tune: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B", help="Choose a value per method, on validation data."),
    ] = None,
    rule: Annotated[
        str | None, typer.Option(help="head (the default), prototype, all-classes or linear-probe.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A new folder, or one to continue.")] = None,
) -> None:
    """Run several methods on identical partitions, and tabulate the differences.

    The study-* presets bring their own methods and axes.
    """
    settings_from(words)  # A mistake is reported before the slow imports.
    from fedsap_app.study import comparison
    from fedsap_app.study.plan import parse_axes

    comparison.compare(
        *split_words(words),
        methods=[method.strip() for method in methods.split(",") if method.strip()],
        seeds=seeds,
        vary=parse_axes(vary or []),
        tune=parse_axes(tune or []),
        rule=rule,
        out=out,
    )
