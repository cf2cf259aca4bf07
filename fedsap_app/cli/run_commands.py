"""The commands that make runs and read them: run, resume, compare, report and inspect."""

from pathlib import Path
from typing import Annotated

import typer

from fedsap_app.cli.arguments import SuperLink, Words, settings_from, split_words
from fedsap_app.common.errors import InputError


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


def resume(
    folder: Annotated[Path, typer.Argument(help="The run folder.")],
    changes: Annotated[list[str] | None, typer.Argument(metavar="[rounds=N]...")] = None,
    superlink: SuperLink = None,
) -> None:
    """Continue a run from its checkpoint, or extend a finished one."""
    from fedsap_app.federation.engines import api

    api.resume(folder, changes or [], superlink=superlink)


def compare(
    words: Words = None,
    methods: Annotated[str, typer.Option(metavar="A,B,C", help="`local` is always added.")] = "",
    seeds: Annotated[int | None, typer.Option(min=1, help="How many. Default: 3.")] = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B", help="Report every value. The key `preset` spans presets."),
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
    from fedsap_app.cli import comparison
    from fedsap_app.cli.plan import parse_axes

    comparison.compare(
        *split_words(words),
        methods=[method.strip() for method in methods.split(",") if method.strip()],
        seeds=seeds,
        vary=parse_axes(vary or []),
        tune=parse_axes(tune or []),
        rule=rule,
        out=out,
    )


def report(
    folder: Annotated[Path, typer.Argument(help="A finished run or comparison.")],
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Write TensorBoard's event files instead.")
    ] = False,
    columns: Annotated[
        str, typer.Option(metavar="A,B", help="The columns of table.tex, such as accuracy,seeds.")
    ] = "",
    name: Annotated[
        list[str] | None, typer.Option(metavar="METHOD=TEXT", help="A name to show for a method.")
    ] = None,
    mistakes: Annotated[
        bool, typer.Option("--mistakes", help="Add the most confident ones, with their images.")
    ] = False,
    rounds: Annotated[
        str, typer.Option(metavar="A,B", help="The rounds that the t-SNE figure shows.")
    ] = "",
) -> None:
    """Write report.html, with its tables and figures."""
    if tensorboard:
        from fedsap_app.report.board import write_tensorboard

        print(f"Wrote {write_tensorboard(folder)}")
    else:
        from fedsap_app.report.page import write_report

        names = {method: text for method, _, text in (each.partition("=") for each in name or [])}
        if not all(names.values()):
            raise InputError("Write each --name as METHOD=TEXT, such as --name fedsap=FedSAP.")
        chosen = [column for column in columns.split(",") if column.strip()]
        try:
            numbers = [int(each) for each in rounds.split(",") if each.strip()]
        except ValueError:
            raise InputError("Write --rounds as whole numbers, such as --rounds 1,10,20.") from None
        page = write_report(folder, columns=chosen, names=names, mistakes=mistakes, rounds=numbers)
        print(f"Wrote {page}")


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
