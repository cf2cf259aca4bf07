"""A client in a simulation, and telling whether a node is one or is a real site."""

import json
from functools import lru_cache
from pathlib import Path

from filelock import FileLock

from fedsap_app.classifier.folder import IMAGES as IMAGE_LIST
from fedsap_app.common.errors import InputError
from fedsap_app.common.files import RESTORE, private_folder, read_stored, write_atomically
from fedsap_app.common.names import folder_name
from fedsap_app.data.census import skipped_note
from fedsap_app.data.partitions import partition
from fedsap_app.data.sources.opening import open_source
from fedsap_app.federation.client.owner import NodeConfig
from fedsap_app.federation.client.real_site import RealSite
from fedsap_app.federation.client.site import Site, describe
from fedsap_app.federation.messages import Enrolment, Problem, Request
from fedsap_app.results.folder import IMAGES, PINNING, RunFolder

CLIENTS, CLASSES = "clients.json", "classes.json"
COMMON, POOLED = "common.json", "pooled.json"


class SimulatedSite(Site):
    """One part of the run's data, with its state in the run folder. It has no secrets."""

    is_simulated = True

    @classmethod
    def of(cls, node: NodeConfig, request: Request) -> "SimulatedSite":
        settings = request.settings
        run = RunFolder(Path(request.run_folder))
        number = int(node["partition-id"])
        name = _client_names(node, request)[number]
        state = run.client_state(number)
        probes = request.traits.label_free and number == 0
        return cls(
            name=name,
            settings=settings.with_secure_sum(False),
            traits=request.traits,
            state=state,
            model_folder=run.path / "clients" / folder_name(name),
            model_name=settings.model.name_of(number),
            local_weights=settings.model.weights,
            device=settings.device,
            threads=settings.num_threads,
            common=state.with_name(COMMON),
            pooled=state.with_name(POOLED) if probes else None,
        )

    @staticmethod
    def headcount(node: NodeConfig, request: Request) -> Enrolment:
        clients = len(_client_names(node, request))
        nodes = int(node.get("num-partitions", 1))
        spare = int(node["partition-id"]) >= clients
        return Enrolment(profile=None, clients=clients, nodes=nodes, spare=spare)

    @staticmethod
    def explain(error: Exception, node: NodeConfig, enrolling: bool, is_noisy: bool) -> Problem:
        if problem := describe(error):
            return problem
        raise error  # With its traceback, for whoever is debugging.

    def pin_images(self, node: NodeConfig, request: Request) -> list[str]:
        number = int(node["partition-id"])
        return [] if number else skipped_note(self.images().skipped, self.settings.data.source)

    @property
    def image_list(self) -> Path:
        return self.model_folder / IMAGE_LIST


def class_names(request: Request) -> dict[str, str]:
    """Return all of the data's classes, by key."""
    return read_stored(Path(request.run_folder, "state", CLASSES), dict[str, str], RESTORE)


def _client_names(node: NodeConfig, request: Request) -> list[str]:
    path = Path(request.run_folder, "state", CLIENTS)
    if not _is_pinned(RunFolder(Path(request.run_folder))):
        _pin_all_clients(node, request)
    if not path.exists():
        raise InputError(f"{path} is missing. {RESTORE}")
    return _read_names(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=1)
def _read_names(path: Path, modified: int) -> list[str]:
    return read_stored(path, list[str], RESTORE)


def _pin_all_clients(node: NodeConfig, request: Request) -> None:
    """The first node to ask reads the data, and fixes every client's images from that one reading.

    Reading it again for some clients only could give one client another's images.
    """
    settings = request.settings
    run = RunFolder(Path(request.run_folder))
    private_folder(run.path)
    with FileLock(run.path / PINNING):
        if _is_pinned(run):
            return
        state = run.path / "state"
        nodes = int(node.get("num-partitions", 1))
        label_free = request.traits.label_free
        divided = partition(open_source(settings.data), settings, label_free, nodes)
        for number in range(len(divided.names)):
            images = divided.table_of(divided.rows(number))
            write_atomically(run.client_state(number) / IMAGES, images.to_json(), durable=False)
        rows = divided.common_rows(settings.data.common_per_class, settings.seed)
        write_atomically(state / COMMON, divided.table_of(rows).to_json())
        if label_free:
            everything = divided.revealed()
            images = everything.table_of(everything.rows(0))
            write_atomically(state / POOLED, images.to_json())
        write_atomically(state / CLIENTS, json.dumps(divided.names))
        write_atomically(state / CLASSES, json.dumps(divided.images.classes))


def _is_pinned(run: RunFolder) -> bool:
    """Whether the clients' images are fixed.

    The classes are written last, so a reading that was cut short is done again as a whole.
    """
    return (run.path / "state" / CLASSES).exists() or run.checkpoint.exists()


AnySite = RealSite | SimulatedSite


def kind_of(node: NodeConfig) -> type[AnySite]:
    is_real = "partition-id" not in node or node.keys() & {"site", "data-path", "state"}
    return RealSite if is_real else SimulatedSite
