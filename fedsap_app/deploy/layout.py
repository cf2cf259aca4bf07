"""The files in a server's or a site's folder, and the settings among them."""

import os
import re
from pathlib import Path
from typing import TypeVar

import yaml
from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError, field_validator

from fedsap_app.common.errors import InputError, suggest
from fedsap_app.common.files import read_stored
from fedsap_app.config.keys import OwnData
from fedsap_app.config.loading import read_yaml
from fedsap_app.config.section import Section, explain
from fedsap_app.privacy.policy import Policy
from fedsap_app.results.migrations.early_files import stored_policy

AUTHORITY = "ca.crt"
SERVER_CERTIFICATE, SERVER_KEY, SERVER_SETTINGS = "server.crt", "server.key", "server.yaml"
SITE_KEY, SITE_SETTINGS = "site.key", "site.yaml"
PUBLIC_KEYS, WEIGHTS, OPERATOR, WORK = "keys", "weights", "operator", "work"
PEERS, RECORDS = "peers", "audit"
AUTHORITY_KEY = "ca.key"
NEXT_KEY = "next.key"  # A site's renewed key, until the server knows it.
ARRIVALS = f"{WORK}/sites.log"  # What each node said of itself when it connected.
ENCODING = f"{WORK}/encoding.log"  # How far nodes have said that they are with their images.
ACTIVITY = f"{WORK}/activity.json"  # What a site is doing, or did last.
PLACES = f"{WORK}/places.json"  # The --state that a site was started with.
ATTEMPTS = f"{WORK}/attempts.json"  # Flower's runs that the server still looks after.
NODE_ID = f"{WORK}/node-id"  # That of the node which this start.sh ran last.
WORKER_SECRET = f"{WORK}/worker.secret"  # Without it, the node's own port gives out no task.
HEARTBEAT = f"{WORK}/pulse"  # Touched by the worker for as long as it is getting on.
PROXY_VARIABLES = "proxy.env"
SITE_HEADER, PROGRESS_HEADER = "fedsap-site", "fedsap-progress"
CONNECTION = "federation"


class ServerSettings(Section):
    host: str
    port: int = Field(ge=1, le=65535)
    listen: str = Field(pattern=r"^[0-9a-fA-F.:]+$")
    control_port: int = Field(ge=1, le=65535)

    @property
    def address(self) -> str:
        return address(self.host, self.port)


class SiteSettings(OwnData):
    site: str
    """The site's name."""
    server: str
    """The gateway's address, as `HOST:PORT`."""
    data: str = "data"
    """The site's images, relative to its folder. `--data` replaces it."""
    state: str = "state"
    """The folder of its snapshots, models and cache. `--state` replaces it."""
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:[0-9]+)?)$")
    """`auto`, `cpu`, `cuda` or `cuda:N`. `--device` replaces it."""
    threads: PositiveInt | None = None
    """The cores to train on. At a site without a GPU, set it to all of them."""
    number: NonNegativeInt = 0
    """Which model the site gets if `model.name` lists several, counting from 0."""
    proxy: str | None = Field(None, pattern=r"^https?://\S+$")
    """A proxy as `http://HOST:PORT`, which must pass TLS through unopened. The default is
    `https_proxy` from the environment. Loopback never uses one, and SOCKS needs `socksio`."""
    policy: Policy = Policy()

    @field_validator("policy", mode="before")
    @classmethod
    def _as_today(cls, policy: object) -> object:
        return stored_policy(policy)

    @field_validator("server")
    @classmethod
    def _has_a_port(cls, server: str) -> str:
        if not re.fullmatch(r"[^\s/]+:[0-9]{1,5}", server):
            raise ValueError(f"server={server} is not HOST:PORT. Write it as fl.example.org:8443")
        return server

    def paths(self, folder: Path) -> tuple[Path, Path]:
        """Return the folders of its images and of its state."""
        return folder / Path(self.data).expanduser(), folder / Path(self.state).expanduser()


Machine = TypeVar("Machine", ServerSettings, SiteSettings)


def server_folder(given: Path | None) -> Path:
    """Find the server's folder, in or below `given`, or else here or above FLWR_HOME."""
    places = [given] if given else [Path(), Path(os.environ.get("FLWR_HOME") or ".").parent]
    for place in (place.expanduser().resolve() for place in places):
        for folder in place, place / "server":
            if (folder / SERVER_SETTINGS).is_file():
                return folder
    raise InputError(
        f"{places[0].absolute()} has no {SERVER_SETTINGS}. Give the server/ folder that `fedsap "
        "deploy init` wrote."
    )


def read_machine(folder: Path, changes: dict[str, str]) -> ServerSettings | SiteSettings:
    """Read the server's or a site's settings, with `changes` in place of the file's own."""
    if (folder / SITE_SETTINGS).is_file():
        return read_settings(folder / SITE_SETTINGS, SiteSettings, changes)
    if (folder / SERVER_SETTINGS).is_file():
        return read_settings(folder / SERVER_SETTINGS, ServerSettings, changes)
    raise InputError(
        f"{folder} has no {SITE_SETTINGS} or {SERVER_SETTINGS}. Give the server/ or sites/NAME/ "
        "folder that `fedsap deploy init` wrote."
    )


def started_with(folder: Path) -> dict[str, str]:
    """The state folder that `start.sh` last used, which its options may have moved."""
    path = folder / PLACES
    return read_stored(path, dict[str, str], "Delete it.") if path.exists() else {}


def read_site(folder: Path, changes: dict[str, str] | None = None) -> SiteSettings:
    if not (folder / SITE_SETTINGS).is_file():
        raise InputError(f"{folder} has no {SITE_SETTINGS}. Give a site's folder.")
    return read_settings(folder / SITE_SETTINGS, SiteSettings, changes)


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def to_yaml(settings: Section) -> str:
    values = settings.model_dump(mode="json", exclude=set(OwnData.model_fields))
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def read_settings(
    path: Path, kind: type[Machine], changes: dict[str, str] | None = None
) -> Machine:
    values = read_yaml(path) | (changes or {})
    known = [str(field.alias) for field in kind.model_fields.values()]
    for key in values:
        if key not in known:
            raise InputError(f"{path}: unknown setting {key!r}. {suggest(str(key), known)}")
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}") from None
