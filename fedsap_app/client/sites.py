"""Who a node is and where it keeps things: a real site, or one client of a simulation."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from fedsap_app.common.errors import InputError
from fedsap_app.common.files import write_atomically
from fedsap_app.common.names import folder_name, tidy
from fedsap_app.config.schema import PRETRAINED_PREFIXES, Settings
from fedsap_app.data.client_images import ClientImages
from fedsap_app.data.dataset import Indices
from fedsap_app.data.partitioning.census import take_census
from fedsap_app.data.partitioning.partitions import Partition, partition, whole
from fedsap_app.data.sources.opening import open_source
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.network import Network, build_network
from fedsap_app.models.weights import Weights, locate_weights
from fedsap_app.protocol.messages import Request

NodeConfig = Mapping[str, bool | float | int | str]


class UnusableImages(InputError):
    """Its text can name files, so a real site keeps it to its own log."""


@contextmanager
def reading_images() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise UnusableImages(str(error)) from None


@dataclass(frozen=True)
class Site:
    """A real site takes all of this from its node config; a simulated one, from the request."""

    name: str
    settings: Settings
    state: Path
    model_folder: Path
    model_name: str
    local_weights: str | None
    device: str
    threads: int
    common: Path | None  # The images that every client is scored on, in simulation.

    @property
    def simulated(self) -> bool:
        return self.common is not None

    @property
    def pooled(self) -> Path | None:
        """All clients' images with their labels, which the first one probes the encoder with."""
        if self.common and self.settings.info.label_free and self.state.name == "0":
            return self.common.with_name("pooled.json")
        return None

    def weights(self, blueprint: Blueprint | None = None) -> Weights | None:
        weights = locate_weights(self.model_name, self.local_weights)
        if weights and blueprint and weights.digest != blueprint.weights_digest:
            raise InputError(
                f"{weights.tensors} has changed since the run began. Restore it, or start anew."
            )
        return weights

    def fresh_network(self, blueprint: Blueprint, num_classes: int) -> Network:
        weights = None if blueprint.frozen else self.weights(blueprint)
        return build_network(blueprint, num_classes, weights)

    def images(self, path: Path | None = None) -> ClientImages:
        images = ClientImages(**json.loads(_read_pinned(path or self.state / "share.json")))
        if images.store_path and not images.store_path.exists():
            open_source(self.settings.data)  # Refills the cache, if the source is still the same.
            if not images.store_path.exists():
                raise InputError(
                    f"{self.settings.data.source} has changed since the run began. Restore it, or "
                    "start a new run."
                )
        return images

    def blueprint(self) -> Blueprint:
        return Blueprint.model_validate_json(_read_pinned(self.state / "blueprint.json"))


def is_real(node: NodeConfig) -> bool:
    return "partition-id" not in node or any(key in node for key in ("site", "data", "state"))


def real_site(node: NodeConfig, request: Request) -> Site:
    if missing := [key for key in ("site", "data", "state") if not str(node.get(key, "")).strip()]:
        raise InputError(
            f"This node's config lacks {' and '.join(missing)}. Start it with --node-config "
            """'site="NAME" data="FOLDER" state="FOLDER"'."""
        )
    settings = request.settings
    data = settings.data.model_copy(
        update={"source": str(Path(str(node["data"])).expanduser().resolve())}
    )
    state = Path(str(node["state"])).expanduser().resolve() / request.experiment
    model_name = _model_name(settings, int(node.get("number", 0)))
    bundled = Path(str(node.get("weights", ""))) / folder_name(model_name)
    wants_weights = settings.model.weights or model_name.startswith(PRETRAINED_PREFIXES)
    has_bundle = bool(wants_weights and node.get("weights")) and bundled.is_dir()
    if settings.model.weights and not has_bundle:
        raise InputError(
            f"model.weights is a path on the server. Put this site's copy in {bundled}, or bundle "
            "it with `fedsap deploy init --weights`."
        )
    return Site(
        name=tidy(str(node["site"])),
        settings=settings.model_copy(update={"data": data}),
        state=state,
        model_folder=state / "model",
        model_name=model_name,
        local_weights=str(bundled) if has_bundle else None,
        device=str(node.get("device", "auto")),
        threads=int(node.get("threads") or settings.num_threads),
        common=None,
    )


def simulated_site(number: int, name: str, request: Request) -> Site:
    settings, run = request.settings, Path(request.run_folder)
    return Site(
        name=name,
        settings=settings,
        state=run / "state" / str(number),
        model_folder=run / "clients" / folder_name(name),
        model_name=_model_name(settings, number),
        local_weights=settings.model.weights,
        device=settings.device,
        threads=settings.num_threads,
        common=run / "state" / "common.json",
    )


def enrolled_site(node: NodeConfig, request: Request) -> Site:
    if is_real(node):
        return real_site(node, request)
    number = int(node["partition-id"])
    return simulated_site(number, client_names(node, request)[number], request)


def client_names(node: NodeConfig, request: Request) -> list[str]:
    """The simulation's clients, fixed by the first node to ask."""
    path = Path(request.run_folder) / "state" / "clients.json"
    pin(path, lambda: json.dumps(_partition_for(node, request).names))
    names: list[str] = json.loads(path.read_bytes())
    return names


def pin_images(site: Site, node: NodeConfig, request: Request) -> list[str]:
    """Fix which images the site uses, so that files added later do not change a run under way.

    Returns warnings about a real site's data. They name files, so they stay at the site.
    """
    path, settings = site.state / "share.json", site.settings
    if site.common is None:
        if path.exists():
            return []
        own = whole(open_source(settings.data, one_site=True), site.name, settings)
        pin(path, ClientImages.of(own, own.rows(0)).to_json)
        return take_census(own, settings).notes()

    def listed(rows: Callable[[Partition], Indices]) -> str:
        divided = _partition_for(node, request)
        return ClientImages.of(divided, rows(divided)).to_json()

    pin(path, lambda: listed(lambda divided: divided.rows(divided.names.index(site.name))))
    per_class = settings.data.common_per_class
    pin(site.common, lambda: listed(lambda divided: divided.common_rows(per_class, settings.seed)))
    if site.pooled:
        revealed = _partition_for(node, request).revealed()
        pin(site.pooled, ClientImages.of(revealed, revealed.rows(0)).to_json)
    return []


def pin(path: Path, make: Callable[[], str]) -> None:
    if not path.exists():
        write_atomically(path, make())


def _read_pinned(path: Path) -> bytes:
    if not path.exists():
        raise InputError(f"{path} is missing. Restore that folder, or start a new run.")
    return path.read_bytes()


def _model_name(settings: Settings, number: int) -> str:
    return settings.model.name[number % len(settings.model.name)]


def _partition_for(node: NodeConfig, request: Request) -> Partition:
    return _partition(request.model_dump_json(), int(node.get("num-partitions", 1)))


@lru_cache(maxsize=1)
def _partition(request_json: str, nodes: int) -> Partition:
    settings = Request.model_validate_json(request_json).settings
    return partition(open_source(settings.data), settings, nodes)
