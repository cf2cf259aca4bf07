"""Mending `--help`. The typer that Flower allows escapes brackets, and loses an argument's text."""

from typing import get_type_hints

import click
from typer.core import TyperArgument, TyperCommand


class PlainHelp(TyperCommand):
    def get_help(self, ctx: click.Context) -> str:
        hints = get_type_hints(self.callback, include_extras=True)
        for each in self.params:
            if isinstance(each, TyperArgument):
                each.help = next(
                    (m.help for m in getattr(hints[each.name or ""], "__metadata__", ())), None
                )
        return super().get_help(ctx).replace("\\[", "[")
