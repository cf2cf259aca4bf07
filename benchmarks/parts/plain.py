"""What an ordinary PyTorch program would take for the work that `gpu.py` gives FedSAP."""

import time

import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms.functional import to_tensor

from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.network import build_encoder, build_front, build_network


def _blueprint(run):
    return Blueprint.model_validate_json((run / "state/0/blueprint.json").read_bytes())


def training_round(run, summary, settings, weights, device):
    """Seconds for an epoch of cross-entropy at each client, on as many inputs of the same shape.

    It neither evaluates nor saves, and has none of a method's further work.
    """
    blueprint = _blueprint(run).tuned_in(settings.model.tuned_blocks)
    height, width, channels = blueprint.shape
    network = build_network(blueprint, 10, weights)
    front = build_front(blueprint, weights).to(device)
    network = network.to(device, memory_format=torch.contiguous_format).train()
    optimiser = torch.optim.SGD(network.parameters(), 1e-3, settings.train.momentum)
    sizes = [client["train_images"] for client in summary["per_client"].values()]

    def epoch(size):
        data = TensorDataset(torch.rand(size, channels, height, width), torch.randint(10, (size,)))
        started = time.perf_counter()
        for images, labels in DataLoader(
            data,
            settings.train.batch_size,
            True,
            drop_last=size > 1 and size % settings.train.batch_size == 1,
        ):
            loss = F.cross_entropy(network(front(images.to(device)))[1], labels.to(device))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            loss.item()
        return time.perf_counter() - started

    epoch(sizes[0])
    return sum(map(epoch, sizes))


@torch.no_grad()
def encoding(run, files, weights, device):
    """Seconds to decode and encode the files, a batch after another."""
    blueprint = _blueprint(run)
    encoder: nn.Module = build_encoder(blueprint, weights).to(device).eval()
    started = time.perf_counter()
    for start in range(0, len(files), 32):
        images = [
            Image.open(path).convert("RGB").resize(blueprint.shape[:2])
            for path in files[start : start + 32]
        ]
        encoder(torch.stack(list(map(to_tensor, images))).to(device)).cpu()
    return time.perf_counter() - started
