from pathlib import Path
from typing import Annotated

import typer


def report(
    folder: Annotated[Path, typer.Argument(help="A finished run or comparison.")],
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Write TensorBoard's event files instead.")
    ] = False,
) -> None:
    """Write report.html, with its tables and figures."""
    if tensorboard:
        from fedsap_app.report.board import write_tensorboard

        print(f"Wrote {write_tensorboard(folder)}")
    else:
        from fedsap_app.report.page import write_report

        print(f"Wrote {write_report(folder)}")
