"""The `fedsap cache` commands."""

from datetime import datetime
from typing import Annotated

import typer

app = typer.Typer(help="Show or prune the cache of images and features.", rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def by_default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        show()


@app.command()
def show() -> None:
    """List what the cache holds."""
    from fedsap_app.common.names import table
    from fedsap_app.data.cache import cache_entries, cache_limit_gb, cache_root

    entries = cache_entries()
    total = sum(entry.size for entry in entries)
    print(f"{cache_root()} holds {total / 1e9:.2f} GB. Its limit is {cache_limit_gb():g} GB.")
    rows = [
        [e.files[0].stem[:30], f"{e.size / 1e6:.1f}", f"{datetime.fromtimestamp(e.used):%F %R}"]
        for e in entries
    ]
    if rows:
        print("", *table([["entry", "MB", "last used"], *rows]), sep="\n")


@app.command()
def prune(
    keep_gb: Annotated[float, typer.Option(min=0, help="Keep this much of the newest.")] = 0,
) -> None:
    """Empty the cache. Do so between runs; it costs only time."""
    from fedsap_app.data.cache import cache_root, prune_cache

    print(f"Freed {prune_cache(keep_gb) / 1e9:.2f} GB in {cache_root()}.")
