"""What a process keeps between messages, so that it need not load or build it again.

Nothing here is state: a new process computes the same.
"""

from collections import OrderedDict
from pathlib import Path

import torch
from torch import Tensor

from fedsap_app.federation.client.site import Site, reading_images
from fedsap_app.federation.messages import Task
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.network import Network
from fedsap_app.training.examples import ClientData, hidden_labels
from fedsap_app.training.inputs import Patches, load_inputs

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
