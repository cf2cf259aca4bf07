"""Accuracy against ε for FedLDA, and how well the server can tell whether an image took part.

The features and splits are those of a run with seed 0. The sites' noises add up to one Gaussian, so
each draw releases their pooled images once: at σ with secure sums, and at σ√sites without. One
whole run at ε = 4 checks that against the product's own path.
"""

from statistics import fmean

import numpy as np
import torch
from common import arguments, record, spread, summary_of
from sklearn.metrics import roc_auc_score

from fedsap_app.data.client_images import ClientImages
from fedsap_app.data.dataset import TEST, TRAIN
from fedsap_app.geometry.discriminant import Moments, fit_discriminant
from fedsap_app.geometry.metrics import balanced_accuracy
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.weights import locate_weights
from fedsap_app.privacy.noise import denoised, noise_scale, release
from fedsap_app.training.inputs import load_inputs

EPSILONS, DELTA, DRAWS = (8, 4, 2, 1), 1e-5, 3
PLAIN = {"fedlda.trust": "pooled", "alone": False, "data.common-per-class": 1000}
CIFAR = {"data.partition": "n-way", "clients": 20, "data.shots": 100, "data.image-size": 112}


def sites_of(run):
    """Each site's features and labels, by split."""
    for path in sorted(run.glob("state/*/share.json"), key=lambda path: int(path.parent.name)):
        images = ClientImages.read(path)
        blueprint = Blueprint.model_validate_json(path.with_name("blueprint.json").read_text())
        weights = locate_weights(blueprint.name)
        features = load_inputs(images, blueprint, weights, torch.device("cpu"))[0]
        labels = torch.tensor([sorted(images.classes).index(label) for label in images.labels])
        rows = {split: np.equal(images.splits, split) for split in (TRAIN, TEST)}
        yield {split: (features[own], labels[own]) for split, own in rows.items()}


def membership_auc(moments, site):
    """A training image lies further inside the matrix's ellipsoid than a test image does.

    The attacker gets the best of several ridges, which favours it a little even at chance.
    """
    values, vectors = torch.linalg.eigh(moments.full_scatter())
    along = (torch.cat([site[TRAIN][0], site[TEST][0]]).double() @ vectors).square()
    truth = [1] * len(site[TRAIN][0]) + [0] * len(site[TEST][0])
    scores = (-(along / (values.clamp(min=0) + ridge)).sum(1) for ridge in (1e-6, 0.1, 10, 1000))
    return max(roc_auc_score(truth, score) for score in scores)


def study(sites):
    pooled = {
        s: tuple(map(torch.cat, zip(*(site[s] for site in sites), strict=True)))
        for s in (TRAIN, TEST)
    }
    smallest = min(sites, key=lambda site: len(site[TRAIN][0]))

    def accuracy(moments):
        weight, bias = fit_discriminant(moments, None)
        return balanced_accuracy((pooled[TEST][0] @ weight.T + bias).argmax(1), pooled[TEST][1])

    exact = Moments.of(*pooled[TRAIN], 10)
    rows = {
        "none": {
            "accuracy": round(100 * accuracy(exact), 2),
            "auc_total": round(membership_auc(exact, pooled), 3),
            "auc_one_site": round(membership_auc(Moments.of(*smallest[TRAIN], 10), smallest), 3),
        }
    }
    for epsilon in EPSILONS:

        def draws(images, share=1.0, epsilon=epsilon):
            sigma = noise_scale(epsilon, DELTA) * share
            return [release(*images[TRAIN], 10, True, sigma) for _ in range(DRAWS)]

        shared, each = draws(pooled), draws(pooled, len(sites) ** 0.5)
        rows[epsilon] = {
            "accuracy_shared": spread(accuracy(denoised(noisy)) for noisy in shared),
            "accuracy_each": spread(accuracy(denoised(noisy)) for noisy in each),
            "auc_total": round(fmean(membership_auc(noisy, pooled) for noisy in shared), 3),
            "auc_one_site": round(fmean(membership_auc(n, smallest) for n in draws(smallest)), 3),
        }
    return rows | {"training_images": [len(each[TRAIN][0]) for each in (pooled, smallest)]}


def main():
    options, results = arguments(__doc__, "office-caltech", "cifar10").parse_args(), {}
    for name, overrides in (
        ("office-caltech", PLAIN | {"data.source": options.office_caltech}),
        ("cifar10", PLAIN | CIFAR | {"data.source": options.cifar10}),
    ):
        run = options.work / "privacy" / name
        summary_of(run, "own-images", overrides)
        noisy = overrides | {"privacy.epsilon": 4, "privacy.secure-sum": True}
        whole = summary_of(run.with_name(f"{name}-4"), "own-images", noisy)["accuracy"][
            "all_classes"
        ]
        results[name] = study(list(sites_of(run))) | {"whole_run_at_4": round(100 * whole, 2)}
    record("privacy", results)


if __name__ == "__main__":
    main()
