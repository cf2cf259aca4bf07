"""What a Flower user would write instead: FedAvg on an ImageNet ResNet-18, in plain PyTorch.

It gets the like sites of `hard_images.py`, trains for ten rounds at 128 pixels on one core, and
keeps the round of the last five that validates best.
"""

import copy
import json
import math
import time
from pathlib import Path
from statistics import fmean

import numpy as np
import timm
import torch
import torch.nn.functional as F
from hard_images import SETS, dealt
from parts.common import SEEDS, arguments, record, spread
from PIL import Image

PIXELS, ROUNDS, BATCH, RATE = 128, 10, 16, 3e-4


def loaded(images, classes):
    pixels = [Image.open(i.path).convert("RGB").resize((PIXELS, PIXELS)) for i in images]
    labels = torch.tensor([classes.index(image.label) for image in images])
    return torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2), labels


def scaled(pixels):
    return (pixels / 255 - 0.45) / 0.225


@torch.no_grad()
def accuracies(model, pixels, labels):
    """Plain and balanced."""
    named = torch.cat([model.eval()(scaled(batch)) for batch in pixels.split(64)]).argmax(1)
    right = (named == labels).float()
    return float(right.mean()), fmean(right[labels == each].mean() for each in labels.unique())


def trained(shared, pixels, labels, rate):
    model = copy.deepcopy(shared).train()
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    for rows in torch.randperm(len(labels)).tensor_split(max(1, len(labels) // BATCH)):
        is_kept = torch.rand(len(rows), 1, 1, 1) < 0.5
        batch = torch.where(is_kept, pixels[rows], pixels[rows].flip(3))
        optimizer.zero_grad()
        F.cross_entropy(model(scaled(batch)), labels[rows]).backward()
        optimizer.step()
    return model.state_dict()


def federate(rows):
    classes, sites = (
        sorted(set(each)) for each in zip(*((i.label, s) for i, s, _ in rows), strict=True)
    )
    training, validation = (
        [loaded([i for i, *place in rows if place == [site, split]], classes) for site in sites]
        for split in ("train", "val")
    )
    torch.manual_seed(0)
    shared = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=len(classes))
    shared, sizes = shared.to(memory_format=torch.channels_last), [len(y) for _, y in training]
    best = -1, None
    for number in range(ROUNDS):
        rate = RATE * (1 + math.cos(math.pi * number / ROUNDS)) / 2
        states = list(zip((trained(shared, *site, rate) for site in training), sizes, strict=True))
        shared.load_state_dict(
            {k: sum(state[k] * n for state, n in states) / sum(sizes) for k in shared.state_dict()}
        )
        if number >= ROUNDS // 2:
            validated = np.mean([accuracies(shared, *site) for site in validation])
            if validated >= best[0]:
                best = validated, copy.deepcopy(shared.state_dict())
    shared.load_state_dict(best[1])
    return accuracies(shared, *loaded([i for i, _, split in rows if split == "test"], classes))[1]


def main():
    parser = arguments(__doc__)
    parser.add_argument("--data", type=Path, required=True, help=f"holds {', '.join(SETS)}")
    options, results = parser.parse_args(), []
    (work := options.work / "plain-fedavg").mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for name, (read, only, others) in SETS.items():
        for seed in SEEDS:
            if not (path := work / f"{name}-{seed}.json").exists():
                rows = list(dealt(read(options.data / name), "like", only, others, seed))
                started = time.process_time()
                path.write_text(json.dumps([federate(rows), time.process_time() - started]))
        runs = [json.loads((work / f"{name}-{seed}.json").read_text()) for seed in SEEDS]
        balanced, seconds = zip(*runs, strict=True)
        results.append({"set": name, **spread(balanced), "cpu_seconds": round(fmean(seconds))})
        record("plain-fedavg", results, quiet=True)
        print(results[-1], flush=True)


if __name__ == "__main__":
    main()
