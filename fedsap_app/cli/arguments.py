"""Arguments that several commands share, and how `--help` shows them."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, get_type_hints

import click
import typer
from typer.core import TyperArgument, TyperCommand

if TYPE_CHECKING:
    from fedsap_app.config.schema import Settings

Words = Annotated[
    list[str] | None,
    typer.Argument(metavar="[PRESET | FILE.yaml] [KEY=VALUE]...", show_default=False),
]
SuperLink = Annotated[
    str | None,
    typer.Option(metavar="CONNECTION", help="Run on real sites, through this Flower connection."),
]
ModelFolder = Annotated[Path, typer.Argument(help="RUN/clients/ID, or a site's state/latest.")]
Rule = Annotated[
    str | None, typer.Option(help="For papers: head, prototype or all-classes instead.")
]
Classes = Annotated[
    str, typer.Option(metavar="A,B", help="Choose among these only, if no other class occurs.")
]
Trust = Annotated[
    str | None,
    typer.Option(metavar="MODULE:FUNCTION", help="Allow a model to be built by your own code."),
]


def split_words(words: list[str] | None) -> tuple[str | None, list[str]]:
    """The preset or file, if there is one, and the overrides."""
    words = words or []
    if words and ("=" not in words[0] or Path(words[0]).is_file()):
        return words[0], words[1:]
    return None, words


def settings_from(words: list[str] | None) -> "Settings":
    from fedsap_app.config.loading import load_settings

    return load_settings(*split_words(words))


class PlainHelp(TyperCommand):
    """typer escapes brackets and loses an argument's text, and click lists arguments again."""

    def format_arguments(self, *_: object) -> None:
        """typer lists them with the options."""

    def get_help(self, ctx: click.Context) -> str:
        hints = get_type_hints(self.callback, include_extras=True)
        for each in self.params:
            if isinstance(each, TyperArgument):
                each.help = next(
                    (m.help for m in getattr(hints[each.name or ""], "__metadata__", ())), None
                )
        return super().get_help(ctx).replace("\\[", "[")
