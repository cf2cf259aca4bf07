import shlex
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(
    help="Set up and run a real federation.", no_args_is_help=True, rich_markup_mode=None
)


@app.command()
def init(
    host: Annotated[str, typer.Option(help="The name or address at which sites reach the server.")],
    sites: Annotated[str, typer.Option(metavar="A,B,C", help="The sites' names.")],
    out: Annotated[Path, typer.Option(help="A new folder.")],
    port: Annotated[int, typer.Option(min=1, max=65535, help="The gateway's port.")] = 8443,
    control_port: Annotated[
        int, typer.Option(min=1, max=65535, help="The SuperLink's port, on loopback.")
    ] = 9093,
    weights: Annotated[
        list[str] | None,
        typer.Option(metavar="MODEL[=PATH]", help="Bundle an encoder, for sites without internet."),
    ] = None,
) -> None:
    """Write one folder per machine, with its keys, settings and start script."""
    from fedsap_app.deploy import folders

    out = out.expanduser().resolve()
    folders.init(host, sites.split(","), out, port, control_port, weights or [])
    print(
        f"Wrote {out}. Copy each folder to its own machine only, since each holds a private key.\n"
        f"  server/        on {host}, with port {port} open: ./start.sh\n"
        "  sites/NAME/    at that site: ./start.sh --data IMAGE_FOLDER\n"
        f"To add a site later: fedsap deploy add-site {shlex.quote(str(out))} NAME"
    )


@app.command()
def add_site(
    folder: Annotated[Path, typer.Argument(help="The --out of `deploy init`.")], name: str
) -> None:
    """Write one more site's folder. The other sites need no change."""
    from fedsap_app.deploy import folders

    root = folder.expanduser().resolve()
    site = folders.add_site(root, name)
    print(
        f"Copy {site} to that site, and {root / 'server' / 'keys' / site.name}.pub into the "
        "server's keys/ folder. A running server picks it up."
    )


@app.command()
def start(
    folder: Annotated[Path, typer.Argument(help="This machine's folder.")],
    data: Annotated[Path | None, typer.Option(help="A site's images or manifest.")] = None,
    state: Annotated[Path | None, typer.Option(help="Where a site keeps its models.")] = None,
    device: Annotated[str | None, typer.Option(help="auto, cpu, cuda or cuda:N.")] = None,
) -> None:
    """Run the server or a site until stopped. This is what start.sh calls."""
    from fedsap_app.deploy import machines

    given = {
        "data": data and data.absolute(),
        "state": state and state.absolute(),
        "device": device,
    }
    machines.start(folder.resolve(), {key: str(value) for key, value in given.items() if value})
