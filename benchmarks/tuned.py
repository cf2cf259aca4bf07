"""`own-images-tuned` on CIFAR-10, with clients of three classes and DINOv2-small at 112 pixels.

`headline` sets it beside tuning alone, and the same tuning on the pooled images.
`ablation` gives each loss the same rounds and images.
"""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import fmean

import numpy as np
import torch
from common import SEEDS, arguments, record, spread, summary_of

from fedsap_app import Classifier
from fedsap_app.common.hardware import count_cores
from fedsap_app.data.loading import load_pixels
from fedsap_app.data.table import TEST
from fedsap_app.models.embedding import embed
from fedsap_app.models.weights import locate_weights
from fedsap_app.results.migrations.images import read_images
from fedsap_app.training.inputs import load_inputs

PROTOCOL = {"data.partition": "n-way", "data.ways": 3, "data.image-size": 112, "alone": False}
PROTOCOL |= {"eval-every": 99, "data.common-per-class": 1000, "device": "cpu"}
PROTOCOL |= {"privacy.whole-matrix": True}
HEADLINE = {"clients": 20, "data.shots": 100, "rounds": 7}
ABLATION = {"clients": 10, "data.shots": 20, "rounds": 7}
ALONE_CLIENTS = 5  # Clients that train alone are independent, so a quarter of them will do.
FEW_COMMON = {"data.common-per-class": 10}  # Where no figure is taken from that set.
LOSSES = {  # Separation, alignment, and its ramp.
    "cross-entropy": (0, 0, "constant"),
    "fedproto": (0, 1, "constant"),
    "curriculum": (0, 1, "linear"),
    "separation": (1, 0, "constant"),
    "both": (1, 1, "linear"),
}


def finished(runs):
    return [run.result() for run in runs]


def figures(runs):
    summaries = finished(runs)
    return {
        f"{measure}/{rule}": spread(summary[measure][rule] for summary in summaries)
        for measure in ("accuracy", "validation")
        for rule in ("head", "all_classes")
    } | {"classifier": [summary["findings"].get("classifier") for summary in summaries]}


def clients_of(run):
    paths = sorted(run.glob("state/*/share.json"), key=lambda path: int(path.parent.name))
    return [read_images(path) for path in paths]


def images_of(run, path, apart=0):
    """The images of the run's clients in their splits: all at one site, or the first few apart."""
    arrays, clients = {}, clients_of(run)[: apart or None]
    pixels = np.concatenate([load_pixels(images, tuple(images.native_shape)) for images in clients])
    labels = np.concatenate([images.labels for images in clients])
    splits = np.concatenate([images.splits for images in clients])
    sites = np.repeat(range(len(clients)), [len(images.labels) for images in clients]) * bool(apart)
    for split, word in enumerate(("train", "val", "test")):
        for name, column in ("x", pixels), ("y", labels), ("site", sites):
            arrays[f"{name}_{word}"] = column[splits == split]
    np.savez(path, **arrays)
    return FEW_COMMON | {"data.source": path, "data.partition": "natural", "clients": None}


def first_clients(summary):
    return fmean(summary["per_client"][str(n)]["accuracy"]["head"] for n in range(ALONE_CLIENTS))


def among_own_classes(model, run):
    """The pooled model's accuracy at each of the run's clients, choosing among its classes."""
    classifier, each = Classifier(model), []
    network = classifier._model.pipeline.network
    weights = locate_weights(network.blueprint.name)
    for images in clients_of(run):
        test = np.equal(images.splits, TEST)
        inputs, _ = load_inputs(images, network.blueprint, weights, torch.device("cpu"))
        scores = embed(network, inputs[test])[1].numpy()
        scores[:, ~np.isin(classifier.classes, images.labels)] = -np.inf
        each.append(
            np.mean(np.array(classifier.classes)[scores.argmax(1)] == np.array(images.labels)[test])
        )
    return fmean(each)


def main():
    parser = arguments(__doc__, "cifar10")
    parser.add_argument("part", choices=["headline", "ablation"])
    options = parser.parse_args()
    work = options.work / "tuned"
    work.mkdir(parents=True, exist_ok=True)
    pool = ProcessPoolExecutor(count_cores(), get_context("spawn"), max_tasks_per_child=1)

    def runs(name, overrides):
        started = []
        for seed in SEEDS:
            own = overrides(seed) if callable(overrides) else overrides
            settings = PROTOCOL | {"data.source": options.cifar10, "seed": seed} | own
            started.append(
                pool.submit(summary_of, work / f"{name}-{seed}", "own-images-tuned", settings)
            )
        return started

    if options.part == "ablation":
        keys = [f"fedsap-tuned.{key}" for key in ("separation", "alignment", "ramp")]
        results = {
            name: runs(name, ABLATION | dict(zip(keys, values, strict=True)))
            for name, values in LOSSES.items()
        }
        return record("tuned-ablation", {name: figures(each) for name, each in results.items()})
    tuned = runs("tuned", HEADLINE)
    results = {"tuned": figures(tuned)}

    def same_images(name, overrides, apart):
        def of(seed):
            images = images_of(work / f"tuned-{seed}", work / f"{name}-{seed}.npz", apart)
            return HEADLINE | images | overrides

        return runs(name, of)

    central, alone = (
        same_images("pooled", {}, 0),
        same_images("alone", {"method": "local"}, ALONE_CLIENTS),
    )
    on_all = [s["per_client"]["0"]["rules"]["all_classes"] for s in finished(central)]
    results["pooled"] = {
        "accuracy/head": spread(
            among_own_classes(work / f"pooled-{seed}/clients/0", work / f"tuned-{seed}")
            for seed in SEEDS
        ),
        "accuracy/all_classes": spread(each["balanced_accuracy"] for each in on_all),
    }
    results["first clients"] = {
        name: spread(map(first_clients, finished(each)))
        for name, each in (("tuned", tuned), ("alone", alone))
    }
    return record("tuned-headline", results)


if __name__ == "__main__":
    main()
