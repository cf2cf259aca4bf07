"""FedLDA's accuracy against ε, and how well one site's noisy upload tells its images.

The features and splits are those of a run with seed 0. The sites' noises add up to one Gaussian, so
each draw releases their pooled images once: at σ√sites, or at σ if the sites share the noise. One
whole run at ε = 4 checks that against the product's own path.
"""

from statistics import fmean

import torch
from membership import membership_aucs
from parts.common import arguments, record, spread, summary_of
from parts.features import joined, sites_of

from fedsap_app.privacy.noise import denoised, noise_scale, release
from fedsap_app.prototypes.discriminant import fit_discriminants
from fedsap_app.prototypes.metrics import balanced_accuracy

EPSILONS, DELTA, DRAWS = (8, 4, 2, 1), 1e-5, 3
PLAIN = {"fedlda.trust": "pooled", "alone": False, "data.common-per-class": 1000}
PLAIN |= {"rounds": 1}  # The class token alone, as under noise.
CIFAR = {"data.partition": "n-way", "clients": 20, "data.shots": 100, "data.image-size": 112}


def study(sites):
    train, _, test = map(joined, zip(*sites, strict=True))
    members, _, others = min(sites, key=lambda site: len(site[0].labels))

    def accuracy(moments):
        (matrix,) = fit_discriminants(moments, [None])
        weight, bias = matrix[:, :-1], matrix[:, -1]
        return balanced_accuracy((test.features @ weight.T + bias).argmax(1), test.labels)

    def draws(part, sigma):
        images = part.features, part.labels, torch.arange(len(part.labels))
        return [denoised(release(*images, 10, True, sigma)) for _ in range(DRAWS)]

    rows = {}
    for epsilon in EPSILONS:
        sigma = noise_scale(epsilon, DELTA)
        aucs = [membership_aucs(seen, members, others) for seen in draws(members, sigma)]
        rows[epsilon] = {
            "accuracy": spread(map(accuracy, draws(train, sigma * len(sites) ** 0.5))),
            "accuracy_shared": spread(map(accuracy, draws(train, sigma))),
            "auc_one_site": round(max(fmean(each[name] for each in aucs) for name in aucs[0]), 3),
        }
    return rows | {"training_images": [len(train.labels), len(members.labels)]}


def main():
    options, results = arguments(__doc__, "office-caltech", "cifar10").parse_args(), {}
    for name, overrides in (
        ("office-caltech", PLAIN | {"data.source": options.office_caltech}),
        ("cifar10", PLAIN | CIFAR | {"data.source": options.cifar10}),
    ):
        results[name], work = {}, options.work / "privacy" / name
        for kind, changes in {
            "default": {},
            "whole_matrix": {"privacy.whole-matrix": True},
            "whole_run_at_4": {"privacy.epsilon": 4, "privacy.secure-sum": True},
        }.items():
            summary = summary_of(work / kind, "own-images", overrides | changes)
            results[name][kind] = round(100 * summary["accuracy"]["all_classes"], 2)
        results[name] |= study(list(sites_of(work / "default")))
    record("privacy", results)


if __name__ == "__main__":
    main()
