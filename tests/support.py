"""Helpers that the tests share. The images are real: scikit-learn's handwritten digits."""

import json
import re
import time
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn.datasets import load_digits

import fedsap_app
from fedsap_app.config.registry import METHODS, traits_of
from fedsap_app.federation.engines.grids import InlineGrid
from fedsap_app.federation.engines.serving import serve
from fedsap_app.federation.messages import header

ROOT = Path(__file__).parent.parent
QUICK = {"report": False, "label-free.probe-epochs": 2, "label-free.fine-tune-epochs": 1}
SMALL = {"engine": "inline", "device": "cpu", "clients": 4, "rounds": 3, "threads": 1, **QUICK}
RESNET = "timm/resnet18.a1_in1k"
FROZEN = {
    "engine": "inline",
    "device": "cpu",
    "model.name": RESNET,
    "data.image-size": 32,
    "report": False,
}
TUNED = FROZEN | {"model.name": "hf/facebook/dinov2-small", "data.image-size": 28, "model.rank": 2}
TUNED |= {"model.tuned-blocks": 1, "rounds": 5, "train.optimizer": "adamw", "train.lr": 0.003}
TUNED |= {"eval-every": 9}
LENIENT = dict.fromkeys(("weights", "feature-maps", "single-uploads", "whole-matrix"), True)
LENIENT |= {"classes": "*", "models": "*", "share-minimum": 1}
NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def blocks(page, language):
    """The code blocks of a page of the manual."""
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@cache
def digits():
    data = load_digits()
    return np.rint(data.images * 255 / 16).astype(np.uint8), data.target


def write_class(folder, digit, count, start=0):
    images, labels = digits()
    folder.mkdir(parents=True, exist_ok=True)
    for index in np.flatnonzero(labels == digit)[start : start + count]:
        Image.fromarray(images[index]).save(folder / f"{index}.png")


def write_sites(root, holdings, count=30):
    """`holdings` maps each site to its digits. No image goes to two sites."""
    for number, (site, held) in enumerate(holdings.items()):
        for digit in held:
            write_class(root / site / NAMES[digit], digit, count, start=number * count)
    return root


def small_run(out, overrides=None, preset=None):
    return fedsap_app.run(preset, SMALL | (overrides or {}), out=out, quiet=True)


def checkpoint(folder):
    return load_file(Path(folder) / "checkpoint.safetensors")


def models(folder):
    return {
        f"{path.parent.name}/{name}": tensor
        for path in sorted(Path(folder).glob("clients/*/model.safetensors"))
        for name, tensor in load_file(path).items()
    }


def same(first, second):
    assert first, "nothing to compare"
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def close(first, second, tolerance=1e-4):
    """Equal within rounding, which in a solved system grows with its usual entry."""
    assert first, "nothing to compare"

    def near(ours, theirs):
        usual = ours.abs().median().item() if ours.numel() else 0
        return torch.allclose(ours, theirs, tolerance, max(tolerance, 1e-4 * usual))

    return first.keys() == second.keys() and all(
        near(first[k].double(), second[k].double()) for k in first
    )


def wait_for(condition, seconds=240):
    give_up = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up, "timed out"
        time.sleep(0.2)


def site_node(root, name, **extra):
    paths = {"data-path": str(root / "data" / name), "state": str(root / "state" / name)}
    return {"site": name, **paths, "device": "cpu", "policy": json.dumps(LENIENT), **extra}


def told(reply):
    """All of a reply but its arrays, whether it is a result or an error."""
    return reply.error.reason if reply.has_error() else header(reply, "body")


class FaultyGrid(InlineGrid):
    """The real ClientApp behind a link that a test can make misbehave.

    `fault(grid, site, round, message)` returns the replies to deliver; enrolment is round 0.
    """

    def __init__(self, nodes, fault=None):
        super().__init__(fedsap_app.client_app, nodes)
        self.fault = fault
        self.log = []

    def pull_messages(self, message_ids):
        replies = []
        for message in [self.inbox.pop(i) for i in message_ids if i in self.inbox]:
            config = self.nodes[message.metadata.dst_node_id]
            site = config.get("site") or str(config.get("partition-id"))
            server_round = int(message.metadata.group_id or 0)
            self.log.append((site, server_round, message))
            faulty = self.fault and self.fault(self, site, server_round, message)
            replies += [self.deliver(message)] if faulty is None else faulty
        return replies

    def serve(self, out, overrides=None, resume=False):
        """Without masks unless they are asked for, so that a fault can change an upload."""
        usual = {"rounds": 3, "device": "cpu", "privacy.secure-sum": False, **QUICK}
        settings = fedsap_app.load_settings(None, usual | (overrides or {}))
        with self.running():
            serve(self, settings, out, resume)
        return out


def needs(method):
    """The settings without which a method does not run."""
    traits = traits_of(method)
    return TUNED if traits.tunes_encoder else FROZEN if traits.closed_form else {}


FROM_SCRATCH = [method for method in METHODS if not needs(method)]
