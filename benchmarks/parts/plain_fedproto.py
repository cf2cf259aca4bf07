"""The stated baseline: FedProto as an ordinary serial PyTorch program, with a DataLoader.

It uses PyTorch's defaults, and so every core. It reads the same partition as FedSAP, trains the
same network on the same batches, and evaluates each round; it saves nothing.
"""

import argparse
import json
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedsap_app import load_settings
from fedsap_app.data.partitions import partition
from fedsap_app.data.sources.opening import open_source
from fedsap_app.data.table import TEST, TRAIN


class Client:
    def __init__(self, images, labels, splits, settings, device):
        self.train, self.test = (
            DataLoader(TensorDataset(images[splits == s], labels[splits == s]), size, s == TRAIN)
            for s, size in ((TRAIN, settings.train.batch_size), (TEST, 256))
        )
        self.encoder = nn.Sequential(
            *(nn.Conv2d(1, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(32, 64, 5), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(1024, 512), nn.ReLU()),
        ).to(device)
        self.head, self.device = nn.Linear(512, 10).to(device), device
        parameters = [*self.encoder.parameters(), *self.head.parameters()]
        self.optimiser = torch.optim.SGD(parameters, settings.train.lr, settings.train.momentum)

    def fit(self, bank):
        sums, counts = torch.zeros(10, 512, device=self.device), torch.zeros(10, device=self.device)
        for images, labels in self.train:
            images, labels = images.to(self.device), labels.to(self.device)
            features = self.encoder(images)
            loss = F.cross_entropy(self.head(features), labels)
            if bank is not None:
                loss = loss + F.mse_loss(features, bank[labels])
            self.optimiser.zero_grad()
            loss.backward()
            self.optimiser.step()
            sums.index_add_(0, labels, features.detach())
            counts.index_add_(0, labels, torch.ones(len(labels), device=self.device))
        return sums / counts.clamp(min=1)[:, None], counts > 0

    @torch.no_grad()
    def accuracy(self):
        right = 0
        for images, labels in self.test:
            predictions = self.head(self.encoder(images.to(self.device))).argmax(1)
            right += (predictions.cpu() == labels).sum().item()
        return right / len(self.test.dataset)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    settings = load_settings("yardstick", parser.parse_args().overrides)
    divided = partition(open_source(settings.data), settings)
    pixels, clients = np.load(divided.images.store, mmap_mode="r"), []
    torch.manual_seed(settings.seed)
    for rows in map(divided.rows, range(len(divided.names))):
        images = torch.tensor(pixels[rows]).squeeze(3)[:, None].contiguous() / 127.5 - 1
        labels, splits = (torch.tensor(c[rows]) for c in (divided.images.labels, divided.splits))
        clients.append(Client(images, labels, splits, settings, settings.device))
    bank = None
    for number in range(1, settings.rounds + 1):
        started = time.perf_counter()
        means, held = map(torch.stack, zip(*(client.fit(bank) for client in clients), strict=True))
        bank = means.sum(0) / held.sum(0).clamp(min=1)[:, None]
        accuracy = np.mean([client.accuracy() for client in clients])
        row = {"round": number, "seconds": time.perf_counter() - started, "accuracy": accuracy}
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
