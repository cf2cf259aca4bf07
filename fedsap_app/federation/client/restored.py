"""A client's state between messages, and the client as the next task finds it.

Snapshots are immutable files, named by round and attempt. A simulation may hold them on their
device, and write only those that a checkpoint is going to name.
"""

import secrets
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from fedsap_app.common.errors import RunError
from fedsap_app.common.machine import WORKERS_PER_GPU, count_cores, keep_freed_memory, total_memory
from fedsap_app.common.seeds import derive
from fedsap_app.common.tensors import CPU, Tensors, load_tensors, moved, save_tensors, under
from fedsap_app.config import plugins
from fedsap_app.federation.client.site import Site, reading_images
from fedsap_app.federation.client.sites import AnySite
from fedsap_app.federation.messages import Task
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.network import Network, plan_alone
from fedsap_app.results.folder import IMAGES, snapshot_path
from fedsap_app.results.migrations.early_files import state_predates_checksums
from fedsap_app.training.closed_form import AloneLearner
from fedsap_app.training.devices import choose_device, seed_torch
from fedsap_app.training.examples import ClientData, Patches, hidden_labels, load_inputs
from fedsap_app.training.learner import Learner

held: dict[Path, Tensors] = {}
DATA_BYTES = 500 * 10**6  # A GPU takes more, as long as half of it stays free for training.
NETWORKS = 8

# In both, the least recently used goes first.
data: OrderedDict[tuple[object, ...], tuple[ClientData, Tensor, int]] = OrderedDict()  # With bytes.
networks: OrderedDict[tuple[object, ...], dict[int, Network]] = OrderedDict()


@dataclass(frozen=True)
class Snapshots:
    state: Path  # The client's folder.

    def path(self, name: str) -> Path:
        return snapshot_path(self.state, name)

    def load(self, name: str) -> Tensors:
        if (path := self.path(name)) in held:
            return _copy(held[path])
        if not path.exists():
            raise RunError(
                f"The snapshot {path} is missing. Restore that folder, or start a new run."
            )
        return load_tensors(path, not state_predates_checksums(self.state))

    def save(
        self, server_round: int, tensors: Tensors, durable: bool = True, hold: bool = False
    ) -> str:
        """Save a snapshot under a name of its own, so that a repeated message replaces nothing."""
        name = f"{server_round}-{secrets.token_hex(4)}"
        if hold and _can_hold(tensors):
            held[self.path(name)] = _copy(tensors)
        else:
            save_tensors(self.path(name), tensors, durable)
        return name

    def prune(self, needed: Collection[str | None], server_round: int) -> None:
        """Remove everything from before this round that the server does not name as `needed`.

        Later rounds stay: a message that arrives late must not remove what a newer one needs.
        """
        folder = self.path("").parent
        for path in [*folder.glob("[0-9]*.safetensors"), *(p for p in held if p.parent == folder)]:
            if path.stem not in needed and _round(path.name) < server_round:
                held.pop(path, None)
                path.unlink(missing_ok=True)


def writer_of(paths: Iterable[Path]) -> Callable[[], None]:
    """Writes those that are held here. It may run in another thread, while training goes on."""
    chosen = {path: held[path] for path in paths if path in held}

    def write() -> None:
        for path, tensors in chosen.items():
            save_tensors(path, tensors, durable=False)

    return write


def _copy(tensors: Tensors) -> Tensors:
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def _can_hold(tensors: Tensors) -> bool:
    """Whether a snapshot fits in memory, of which all workers together hold at most a quarter."""
    limit = total_memory() // count_cores()
    if gpu := next((tensor.device for tensor in tensors.values() if tensor.is_cuda), None):
        limit = torch.cuda.get_device_properties(gpu).total_memory // WORKERS_PER_GPU
    return (len(held) + 1) * sum(tensor.nbytes for tensor in tensors.values()) < limit // 4


def _round(name: str) -> int:
    return int(name.partition("-")[0])


def client_data(
    site: Site, task: Task, image_list: Path, blueprint: Blueprint, device: torch.device
) -> tuple[ClientData, Tensor]:
    """The data and, apart from it, the labels that a benchmark hides."""
    key = (task.experiment, image_list, blueprint, device, tuple(task.classes))
    if key not in data:
        weights = site.weights(blueprint) if blueprint.frozen else None
        with reading_images():
            images = site.images(image_list)
            source = images, blueprint, weights, device, site.cores
            inputs, _ = load_inputs(*source, resident_gb=site.settings.data.resident_gb)
        patches = Patches(*source) if blueprint.patches else None
        loaded = ClientData.of(images, inputs, list(task.classes), site.stand_ins(images), patches)
        held = sum(size for _, _, size in data.values())
        while data and held + loaded.nbytes > DATA_BYTES and not _has_room(loaded, device):
            held -= data.popitem(last=False)[1][2]
        data[key] = loaded.to(device), hidden_labels(images, list(task.classes)), loaded.nbytes
    data.move_to_end(key)
    return data[key][:2]


def _has_room(loaded: ClientData, device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    free, total = torch.cuda.mem_get_info(device)
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free + unused - loaded.nbytes > total / 2


def spare_network(
    site: Site, task: Task, role: str, blueprint: Blueprint, device: torch.device, copy: int
) -> Network:
    """A network with some other client's weights, all of which the caller must replace.

    Clients that are at work at the same time each ask for another `copy`.
    """
    key = (task.experiment, blueprint, task.outputs, device, task.learner, role)
    copies = networks.setdefault(key, {})
    if copy not in copies:
        copies[copy] = site.fresh_network(blueprint, task.outputs).to(device)
    networks.move_to_end(key)
    while len(networks) > NETWORKS:
        networks.popitem(last=False)
    return copies[copy]


class RestoredClient:
    """Clients that are at work in one process at the same time each need another `copy`."""

    def __init__(self, site: AnySite, task: Task, copy: int) -> None:
        self.site = site
        self.task = task
        self.copy = copy
        self.snapshots = Snapshots(site.state)
        self.running: Tensors = {}  # Its part in the running total of secure sums.

    def build_learners(self) -> None:
        """Build the learners, and load their images or features unless the process holds them."""
        site = self.site
        task = self.task
        settings = self.site.settings
        torch.set_num_threads(site.threads)
        keep_freed_memory()
        self.device = choose_device(site.device)
        self.blueprint = site.blueprint().tuned_in(settings.model.tuned_blocks)
        # A plug-in's Python may do in each step what a graph would not repeat.
        graphs = not settings.plugins if settings.train.graphs is None else settings.train.graphs
        train = settings.train.model_copy(update={"graphs": graphs and task.traits.replayable})
        settings = settings.model_copy(update={"train": train})
        data, self.hidden_labels = self.data(site.state / IMAGES)
        network = self._network("own", self.blueprint, fresh=not task.snapshot)
        self.learner: Learner = plugins.load(task.learner)(network, data, settings)
        options = plugins.load(task.options)
        if options.typed_custom and issubclass(options, self.learner.Options):
            self.learner.options = settings.options(options)
        self.learner.round = task.round
        self.learner.client = site.name
        # A closed form has no rounds in which to train alone. The closing makes up for them.
        self.alone = None if task.traits.closed_form else self.new_alone(fresh=not task.snapshot)

    @property
    def learners(self) -> dict[str, Learner]:
        """The learners, by their prefix in a snapshot."""
        return {"own/": self.learner} | ({"alone/": self.alone} if self.alone else {})

    @property
    def running_prefix(self) -> str:
        return f"sum{self.task.removals or ''}/"

    def load_snapshot(self) -> None:
        if self.task.snapshot:
            saved = moved(self.snapshots.load(self.task.snapshot), self.device)
            self.running = moved(under(self.running_prefix, saved), CPU)
            for prefix, learner in self.learners.items():
                learner.restore(under(prefix, saved))

    def new_alone(self, fresh: bool) -> Learner | None:
        data = self.learner.data
        settings = self.learner.settings
        if not (settings.alone and len(data.train)):
            return None
        network = self._network("alone", plan_alone(self.blueprint, settings.model), fresh)
        alone = self.learner.alone(network) or AloneLearner(network, data, settings)
        alone.round = self.task.round
        alone.client = self.site.name
        return alone

    def data(self, path: Path) -> tuple[ClientData, Tensor]:
        return client_data(self.site, self.task, path, self.blueprint, self.device)

    def seed(self, *purpose: str | int) -> None:
        seed_torch(derive(self.site.settings.seed, *purpose), self.device)

    def _network(self, role: str, blueprint: Blueprint, fresh: bool) -> Network:
        """A fresh start, or a spare network to load a snapshot into."""
        site = self.site
        task = self.task
        if not fresh:
            return spare_network(site, task, role, blueprint, self.device, self.copy)
        self.seed("start", *([] if site.settings.model.common_start else [site.name]))
        return site.fresh_network(blueprint, task.outputs).to(self.device)
