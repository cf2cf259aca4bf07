"""The `fedsap deploy` commands."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from fedsap_app.common.errors import InputError
from fedsap_app.common.names import printable

app = typer.Typer(
    help="Set up and run a real federation.", no_args_is_help=True, rich_markup_mode=None
)
SiteFolder = Annotated[Path, typer.Argument(help="A site's folder.")]
MachineFolder = Annotated[Path, typer.Argument(help="This machine's folder.")]
ServerFolder = Annotated[Path | None, typer.Argument(help="The server's folder. Default: this.")]
Data = Annotated[Path | None, typer.Option(help="A site's images or manifest.")]
State = Annotated[Path | None, typer.Option(help="Where a site keeps its models.")]
Device = Annotated[str | None, typer.Option(help="auto, cpu, cuda or cuda:N.")]
OWN_KEY = "Before its first start, a site runs: fedsap deploy make-key FOLDER"
PUBLIC_KEY = (
    "into the server's keys/ folder, where a running server picks it up, and into each other "
    "site's peers/ folder."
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
    folder: MachineFolder, data: Data = None, state: State = None, device: Device = None
) -> None:
    """Run the server or a site until stopped. This is what start.sh calls."""
    from fedsap_app.deploy import machines

    machines.start(folder.expanduser().resolve(), _changes(data, state, device))


@app.command()
def check(
    folder: MachineFolder, data: Data = None, state: State = None, device: Device = None
) -> None:
    """Check a machine, and say what to do about each fault."""
    from fedsap_app.deploy import machines

    machines.check(folder.expanduser().resolve(), _changes(data, state, device))


@app.command()
def service(
    folder: MachineFolder, data: Data = None, state: State = None, device: Device = None
) -> None:
    """Write this machine's systemd unit, and print the commands that install it."""
    from fedsap_app.deploy.folders import write_unit
    from fedsap_app.deploy.layout import read_machine

    folder = folder.expanduser().resolve()
    changes = _changes(data, state, device)
    print(write_unit(folder, getattr(read_machine(folder, changes), "site", None), changes))


@app.command()
def status(
    folder: Annotated[Path | None, typer.Argument(help="This machine's. Default: this.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="The same as JSON.")] = False,
    state: State = None,
) -> None:
    """On the server: the sites and the run. At a site: its connection, step and model."""
    from fedsap_app.deploy import layout

    found: Any
    if ((here := (folder or Path()).expanduser().resolve()) / layout.SITE_SETTINGS).is_file():
        from fedsap_app.deploy.site_status import read_site_status

        found = read_site_status(here, _changes(None, state, None))
    else:
        from fedsap_app.deploy.status import read_status

        found = read_status(layout.server_folder(folder))
    print(found.model_dump_json(indent=1) if as_json else "\n".join(found.lines()))


@app.command()
def stop(folder: ServerFolder = None) -> None:
    """On the server: end the run, so that it can be resumed."""
    from fedsap_app.deploy.layout import server_folder
    from fedsap_app.deploy.status import stop_runs

    print("\n".join(stop_runs(server_folder(folder))))


@app.command()
def remove_site(
    words: Annotated[list[str], typer.Argument(metavar="[SERVER_FOLDER] NAME")],
) -> None:
    """On the server: withdraw a site's key, and take it out of the runs."""
    from fedsap_app.deploy import status
    from fedsap_app.deploy.layout import server_folder

    if len(words) > 2:
        raise InputError("Give the server's folder and one name, in quotes if it has spaces.")
    folder = server_folder(Path(words[0]) if len(words) == 2 else None)
    print("\n".join(map(printable, status.remove_site(folder, words[-1]))))


@app.command()
def renew(
    folder: MachineFolder,
    host: Annotated[str | None, typer.Option(help="The server's new name or address.")] = None,
    new_authority: Annotated[
        bool, typer.Option("--new-authority", help="Also replace ca.crt, which the sites hold.")
    ] = False,
) -> None:
    """A new certificate for the server, or a new key for a site. All state is kept."""
    from fedsap_app.deploy import folders, layout

    folder = folder.expanduser().resolve()
    if not (folder / layout.SITE_SETTINGS).is_file():
        print(folders.renew_server(layout.server_folder(folder), host, new_authority))
    elif new_authority:
        raise InputError(f"{folder} is a site's. Give --new-authority the server's folder.")
    else:
        print(folders.move_site(folder, host) if host else folders.renew_site_key(folder))


@app.command()
def models(
    folder: SiteFolder,
    promote: Annotated[int | None, typer.Option(metavar="NUMBER", help="Put it in use.")] = None,
    roll_back: Annotated[bool, typer.Option("--roll-back", help="Use the one before.")] = False,
    state: State = None,
) -> None:
    """At a site: list its models, and choose which one state/latest is."""
    from fedsap_app.deploy.site_status import choose_model

    if roll_back and promote is not None:
        raise InputError("Give --promote or --roll-back, not both.")
    changes = _changes(None, state, None)
    print("\n".join(choose_model(folder.expanduser().resolve(), changes, promote, roll_back)))


@app.command()
def fetch(
    run: Annotated[str, typer.Argument(help="The run's folder on the server, as given to --out.")],
    superlink: Annotated[str, typer.Option(metavar="CONNECTION")] = "federation",
    out: Annotated[Path | None, typer.Option(help="A new folder. Default: the run's name.")] = None,
) -> None:
    """Copy a finished run's summary and report from the server to this machine."""
    from fedsap_app.federation.engines import submitting

    for path in submitting.fetch(run, superlink, (out or Path(Path(run).name)).expanduser()):
        print(printable(str(path)))


def _changes(data: Path | None, state: Path | None, device: str | None) -> dict[str, str]:
    given = {
        "data": data and data.absolute(),
        "state": state and state.absolute(),
        "device": device,
    }
    return {key: str(value) for key, value in given.items() if value}
