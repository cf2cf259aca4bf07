"""A client as a task finds it: its data in memory, and its learners as their snapshot left them."""

from collections import OrderedDict
from pathlib import Path

import torch
from torch import Tensor

from fedsap_app.common.hardware import keep_freed_memory
from fedsap_app.common.seeds import derive
from fedsap_app.common.tensors import CPU, Tensors, moved, under
from fedsap_app.config import plugins
from fedsap_app.federation.client.site import Site, reading_images
from fedsap_app.federation.client.sites import AnySite
from fedsap_app.federation.client.snapshots import Snapshots
from fedsap_app.federation.messages import Task
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.network import Network
from fedsap_app.models.planning import plan_alone
from fedsap_app.results.folder import IMAGES
from fedsap_app.training.alone import AloneLearner
from fedsap_app.training.devices import choose_device, seed_torch
from fedsap_app.training.examples import ClientData, hidden_labels
from fedsap_app.training.inputs import Patches, load_inputs
from fedsap_app.training.learner import Learner

DATA_BYTES = 500 * 10**6  # A GPU takes more, as long as half of it stays free for training.
NETWORKS = 8

# In both, the least recently used goes first.
data: OrderedDict[tuple[object, ...], tuple[ClientData, Tensor, int]] = OrderedDict()  # With bytes.
networks: OrderedDict[tuple[object, ...], dict[int, Network]] = OrderedDict()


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
        self.site, self.task, self.copy, self.snapshots = site, task, copy, Snapshots(site.state)
        self.running: Tensors = {}  # Its part in the running total of secure sums.

    def build_learners(self) -> None:
        """This loads its images or their features, unless the process still holds them."""
        site, task, settings = self.site, self.task, self.site.settings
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
        self.learner.round, self.learner.client = task.round, site.name
        # A closed form has no rounds in which to train alone. The closing makes up for them.
        self.alone = None if task.traits.closed_form else self.new_alone(fresh=not task.snapshot)

    @property
    def learners(self) -> dict[str, Learner]:
        """By their prefix in a snapshot."""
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
        data, settings = self.learner.data, self.learner.settings
        if not (settings.alone and len(data.train)):
            return None
        network = self._network("alone", plan_alone(self.blueprint, settings.model), fresh)
        alone = self.learner.alone(network) or AloneLearner(network, data, settings)
        alone.round, alone.client = self.task.round, self.site.name
        return alone

    def data(self, path: Path) -> tuple[ClientData, Tensor]:
        return client_data(self.site, self.task, path, self.blueprint, self.device)

    def seed(self, *purpose: str | int) -> None:
        seed_torch(derive(self.site.settings.seed, *purpose), self.device)

    def _network(self, role: str, blueprint: Blueprint, fresh: bool) -> Network:
        """A fresh start, or a spare network to load a snapshot into."""
        site, task = self.site, self.task
        if not fresh:
            return spare_network(site, task, role, blueprint, self.device, self.copy)
        self.seed("start", *([] if site.settings.model.common_start else [site.name]))
        return site.fresh_network(blueprint, task.outputs).to(self.device)
