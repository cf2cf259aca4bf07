from pathlib import Path
from typing import Annotated

import typer

from fedsap_app.common.errors import InputError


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
        print(f"Wrote {write_report(folder, columns=chosen, names=names, mistakes=mistakes)}")
