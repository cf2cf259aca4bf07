"""The `fedsap` command. Each command imports what it needs only when it runs."""

import io
import signal
import sys

import typer

from fedsap_app.cli import cache, deploy, model_commands, run_commands
from fedsap_app.cli.arguments import PlainHelp
from fedsap_app.common.errors import FedSAPError
from fedsap_app.common.machine import collect_garbage_rarely
from fedsap_app.common.names import printable

app = typer.Typer(
    help="Federated learning on images with shared class prototypes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    run_commands.run,
    run_commands.resume,
    run_commands.compare,
    run_commands.report,
    run_commands.inspect,
    model_commands.predict,
    model_commands.evaluate,
    model_commands.review,
    model_commands.explain,
    model_commands.drift,
    model_commands.export,
):
    app.command()(command)
app.add_typer(cache.app, name="cache")
app.add_typer(deploy.app, name="deploy")


for each in (
    *app.registered_commands,
    *cache.app.registered_commands,
    *deploy.app.registered_commands,
):
    each.cls = PlainHelp


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # For names that the locale cannot spell.
        sys.stdout.reconfigure(errors="backslashreplace")
    collect_garbage_rarely()
    interruptions = []

    def interrupt(*_: object) -> None:
        interruptions.append(True)
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
    try:
        app()
    except (Exception, KeyboardInterrupt) as error:
        if interruptions:  # Libraries such as pydantic turn it into an error of their own.
            sys.exit(128 + signal.SIGINT)
        _exit_with(error)


def _exit_with(error: BaseException) -> None:
    if isinstance(error, FedSAPError):
        print("Error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        sys.exit(error.exit_status)
    if isinstance(error, OSError):
        print(f"Error: {error}. Check the path, its permissions and free space.", file=sys.stderr)
        sys.exit(1)
    raise error
