import shlex
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(
    help="Set up and run a real federation.", no_args_is_help=True, rich_markup_mode=None
)
SiteFolder = Annotated[Path, typer.Argument(help="A site's folder.")]
OWN_KEY = "Before its first start, a site runs: fedsap deploy make-key FOLDER"
PUBLIC_KEY = (
    "into the server's keys/ folder, where a running server picks it up. For secure sums, each "
    "other site needs it in peers/."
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
    own_keys: Annotated[
        bool, typer.Option("--own-keys", help="Write no site's key: each makes its own.")
    ] = False,
) -> None:
    """Write one folder per machine, with its keys, settings and start script."""
    from fedsap_app.deploy import folders

    out = out.expanduser().resolve()
    folders.init(host, sites.split(","), out, port, control_port, weights or [], own_keys)
    print(
        f"Wrote {out}. Copy each folder to its own machine only, since each holds a private key.\n"
        f"  server/        on {host}, with port {port} open: ./start.sh\n"
        "  sites/NAME/    at that site: ./start.sh --data IMAGE_FOLDER\n"
        f"To add a site later: fedsap deploy add-site {shlex.quote(str(out))} NAME"
    )
    if own_keys:
        print(OWN_KEY)


@app.command()
def add_site(
    folder: Annotated[Path, typer.Argument(help="The --out of `deploy init`.")],
    name: str,
    own_key: Annotated[
        bool, typer.Option("--own-key", help="Write no key: the site makes its own.")
    ] = False,
) -> None:
    """Write one more site's folder."""
    from fedsap_app.deploy import folders

    root = folder.expanduser().resolve()
    site = folders.add_site(root, name, own_key)
    key = f"Copy {root / 'server' / 'keys' / site.name}.pub {PUBLIC_KEY}"
    print(f"Copy {site} to that site. {OWN_KEY if own_key else key}")


@app.command()
def make_key(
    folder: SiteFolder,
    replace: Annotated[bool, typer.Option("--replace", help="Discard the present key.")] = False,
) -> None:
    """At a site: make its private key, so that the operator never holds it."""
    from fedsap_app.deploy import folders

    print(f"Have {folders.make_key(folder.expanduser().resolve(), replace)} copied {PUBLIC_KEY}")


@app.command()
def audit(
    folder: SiteFolder,
    as_json: Annotated[bool, typer.Option("--json", help="A line of JSON for each reply.")] = False,
) -> None:
    """Show all that has left a site."""
    from fedsap_app.deploy.records import audit_lines

    for line in audit_lines(folder.expanduser().resolve(), as_json):
        print(line)


@app.command("hash")
def hash_bundle(
    bundle: Annotated[Path, typer.Argument(help="A .fab file from `flwr build`.")],
) -> None:
    """Print the hash by which a site's policy approves a bundle."""
    from fedsap_app.deploy.bundles import Bundle

    print(Bundle.read(bundle.read_bytes()).digest)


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
