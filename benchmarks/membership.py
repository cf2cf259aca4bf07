"""How well the server or another site can tell whether an image took part, and what that costs.

Each test scores a site's training images and its test images against what was sent. The server has
the total. Another site has the total less its own part. A server that runs again without a site has
that site's upload. Every figure is the best test's AUC, as the mean over sites and seeds.
"""

import csv
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from parts.common import SEEDS, arguments, record, spread, summary_of
from parts.features import joined, parts_of, sites_of
from PIL import Image
from sklearn.metrics import roc_auc_score

from fedsap_app.common.tensors import load_tensors, total
from fedsap_app.privacy.low_rank import low_rank, low_rank_patches
from fedsap_app.prototypes.discriminant import Moments
from fedsap_app.prototypes.metrics import group_counts
from fedsap_app.prototypes.parts import BEST_PATCHES, SUMMARIES, Parts, PartSums, TokenSums
from fedsap_app.training.patches import over_folds
from fedsap_app.training.tasks import SingleLabel

IMAGES, TESTED = 60, 180  # At each of two small sites.
RIDGES = (1e-6, 0.1, 10)
TASK = SingleLabel()


def squared_length(vectors, matrix, ridge=1e-6):
    values, directions = torch.linalg.eigh(matrix)
    return ((vectors @ directions).square() / (values.clamp(min=0) + ridge)).sum(1)


def membership_aucs(seen, members, others, reference=None):
    """By test. A member lies further inside the moments' ellipsoids than another image does.

    With a `reference`, made alike from other images of the site, a test allows for odd images.
    """
    images = joined([members, others])
    features, truth = (
        images.features.double(),
        torch.arange(len(images.labels)) < len(members.labels),
    )
    apart = features - seen.means[images.labels]
    within = squared_length(apart, seen.within())
    scores = {f"scatter {r}": squared_length(features, seen.full_scatter(), r) for r in RIDGES}
    scores |= {"mean": apart.norm(dim=1), "within": within, "angle": within / apart.square().sum(1)}
    if reference:
        usual = squared_length(features - reference.means[images.labels], reference.within())
        scores = {"reference": within / usual}
    return {name: roc_auc_score(truth, -score) for name, score in scores.items()}


class Sent(NamedTuple):
    """What a site sent in the first round, in the last round of parts, and at the end."""

    tokens: TokenSums
    patches: PartSums
    moments: Moments


def patch_aucs(seen, members, others, reference=None):
    """By test. A member's patches are whitened better, and match its class's part better."""
    images = joined([members, others])
    truth = torch.arange(len(images.labels)) < len(members.labels)

    def scores(sent):
        parts = Parts.start(sent.tokens, sent.patches)
        whitened = (images.features[:, SUMMARIES:] - parts.centre) @ parts.whitening
        best = parts.matches(images.features).topk(BEST_PATCHES, 1).values.mean(1)
        own = best.gather(1, images.labels[:, None]).flatten()
        return torch.stack([-whitened.square().mean((1, 2)).log(), own])

    found = scores(seen) - scores(reference) if reference else scores(seen)
    return dict(zip(("patches", "parts"), (roc_auc_score(truth, f) for f in found), strict=True))


def attacked(run, is_whole):
    """Yields who attacks, and the AUCs on one site's images."""
    pooled = Moments.read(load_tensors(run / "checkpoint.safetensors"))
    (parts, fold_sums), classes = parts_of(run), len(pooled.counts)

    def sent(images, features, patches):
        tokens, groups = TokenSums.of(images.features), len(images.groups.unique())
        moments = Moments.of(features, images.labels, classes)
        if is_whole:
            return Sent(tokens, patches, moments)
        tokens = low_rank_patches(tokens, TokenSums.of_means(images.features), groups)
        return Sent(tokens, patches, low_rank(moments, groups))

    def read(images):
        return images._replace(features=parts.features(images.features))

    def aucs(seen, members, others, reference=None):
        theirs = reference and reference.moments
        found = membership_aucs(seen.moments, read(members), read(others), theirs)
        return found | patch_aucs(seen, members, others, reference)

    def added(uploads):
        return Sent(*map(total, zip(*uploads, strict=True)))

    sites, uploads = [], []
    for (train, _, test), own in zip(sites_of(run), fold_sums, strict=True):
        folds = TASK.folds(train.labels, train.groups)
        features = parts.without(PartSums(own.counts[folds], own.sums[folds])).features(
            train.features
        )
        is_shared = group_counts(train.labels, train.groups, classes) >= 3
        rows = is_shared[train.labels]
        sites.append((train.rows(rows), test.rows(is_shared[test.labels])))
        uploads.append(sent(train.rows(rows), features[rows], over_folds(own)))
    assert torch.allclose(added(uploads).moments.sums, pooled.sums, atol=1e-3)
    for upload, (train, test) in zip(uploads, sites, strict=True):
        largest = max((u for u in uploads if u is not upload), key=lambda u: u.moments.size)
        rest = [each for each in uploads if each is not largest]
        views = {"server": added(uploads), "another site": added(rest), "one upload": upload}
        for who, seen in views.items():
            yield who, aucs(seen, train, test)
        if len(test.labels) >= 2 * len(train.labels):
            is_known = torch.arange(len(test.labels)) % 3 == 0
            known = test.rows(is_known)
            best = PartSums.of(
                parts.best_patches(known.features), TASK.sides(known.labels, classes)
            )
            reference = sent(known, read(known).features, best)
            yield (
                "one upload, with a reference",
                aucs(upload, train, test.rows(~is_known), reference),
            )


def small_sites(folders, path, seed):
    """`folders` has the class folders of each site."""
    random, rows = np.random.default_rng(seed), [["path", "label", "site", "split"]]
    for site, classes in enumerate(folders):
        for folder in classes:
            files = random.permutation(sorted(folder.iterdir()))[
                : (IMAGES + TESTED) // len(classes)
            ]
            splits = ["train"] * (IMAGES // len(classes)) + ["test"] * TESTED
            rows += [
                [file, folder.name, site, split] for file, split in zip(files, splits, strict=False)
            ]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def cifar_folders(source, root):
    stored = np.load(source)
    pixels, labels, names = stored["x_train"], stored["y_train"], list(stored["class_names"])
    for name in "cat", "deer", "dog":
        for number, image in enumerate(pixels[labels == names.index(name)][:200]):
            (folder := root / str(number % 2) / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{number}.png")
    return [sorted((root / site).iterdir()) for site in "01"]


def study(work, name, source_of, settings):
    results = {}
    for is_whole in False, True:
        aucs, summaries = defaultdict(lambda: defaultdict(list)), []
        for seed in SEEDS:
            run, own = (
                work / f"{name}-{is_whole}-{seed}",
                {"data.source": source_of(seed), "seed": seed},
            )
            own |= {"privacy.whole-matrix": is_whole, "alone": False}
            summaries.append(summary_of(run, "own-images", settings | own))
            for who, found in attacked(run, is_whole):
                for test, auc in found.items():
                    aucs[who][test].append(auc)
        row = {who: round(max(map(fmean, tests.values())), 3) for who, tests in aucs.items()}
        row["server, by test"] = {k: round(fmean(v), 3) for k, v in aucs["server"].items()}
        row["worst upload"] = round(max(map(max, aucs["one upload"].values())), 3)
        for measure in "accuracy", "all_classes":
            row[measure] = spread(summary["model"][measure] for summary in summaries)
        results["whole matrix" if is_whole else "default"] = row
    return results


def main():
    options = arguments(__doc__, "office-caltech", "cifar10").parse_args()
    office, work = Path(options.office_caltech).absolute(), (options.work / "membership").absolute()
    work.mkdir(parents=True, exist_ok=True)
    photos = [sorted((office / site).iterdir()) for site in ("amazon", "caltech")]
    animals = cifar_folders(options.cifar10, work / "animals")
    cases = {
        "two sites of photos": (lambda seed: small_sites(photos, work / "photos.csv", seed), {}),
        "two sites of animals": (
            lambda seed: small_sites(animals, work / "animals.csv", seed),
            {"data.image-size": 112},
        ),
        "office-caltech": (lambda _: office, {}),
    }
    record("membership", {name: study(work, name, *case) for name, case in cases.items()})


if __name__ == "__main__":
    main()
