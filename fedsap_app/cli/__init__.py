"""The `fedsap` command. Each command imports what it needs only when it runs."""

import io
import sys

import typer

from fedsap_app.cli import (
    cache,
    compare,
    deploy,
    evaluate,
    export,
    inspect,
    predict,
    report,
    resume,
    run,
)
from fedsap_app.common.errors import FedSAPError
from fedsap_app.common.names import printable

app = typer.Typer(
    help="Federated learning on images with shared class prototypes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    run.run,
    resume.resume,
    compare.compare,
    report.report,
    inspect.inspect,
    predict.predict,
    evaluate.evaluate,
    export.export,
):
    app.command()(command)
app.add_typer(cache.app, name="cache")
app.add_typer(deploy.app, name="deploy")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # For names that the locale cannot spell.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except FedSAPError as error:
        print("Error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        sys.exit(error.exit_status)
    except OSError as error:
        print(f"Error: {error}. Check the path, its permissions and free space.", file=sys.stderr)
        sys.exit(1)
