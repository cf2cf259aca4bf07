"""Whether `review` finds wrong labels, `explain` marks what matters, and `drift` alarms rightly."""

from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from parts.common import SEEDS, arguments, record, spread, summary_of
from PIL import Image, ImageEnhance, ImageFilter
from tasks import cifar_files, write_table

from fedsap_app import review
from fedsap_app.classifier.drift import Sample, changes_between, held_out, sample_of
from fedsap_app.classifier.explain import evidence_for, log_odds
from fedsap_app.classifier.site_images import SiteImages, nearest
from fedsap_app.classifier.stored_model import StoredModel
from fedsap_app.data.pixels import conform
from fedsap_app.data.table import TEST

ENCODERS = {"vit": "hf/facebook/dinov2-small", "convolutional": "timm/resnet18.a1_in1k"}
EXPLAINED, DRAWS, NEW_IMAGES = 10, 100, 100
SHIFTS = {
    "unchanged": lambda image: image,
    "dimmed": lambda image: ImageEnhance.Brightness(image).enhance(0.6),
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(1)),
}


def photos(source):
    paths = sorted(source.glob("*/*/*"))
    return [{"path": str(p), "label": p.parent.name, "site": p.parts[-3]} for p in paths]


def trained(work, rows, seed, **further):
    settings = {"data.source": write_table(work.with_suffix(".csv"), rows), "seed": seed}
    summary_of(work, "own-images", settings | {"alone": False} | further)
    return work / "clients"


def found_in_first_tenth(work, rows, wrong, seed):
    """`wrong` maps paths to their new labels."""
    models = trained(work, [r | {"label": wrong.get(r["path"], r["label"])} for r in rows], seed)
    ranked = [review(model) for model in sorted(models.iterdir())]
    return sum(s.path in wrong for each in ranked for s in each[: len(each) // 10]) / len(wrong)


def at_random(work, rows, seed):
    random, classes = np.random.default_rng(seed), {row["label"] for row in rows}
    chosen = (rows[n] for n in random.choice(len(rows), len(rows) // 20, replace=False))
    wrong = {row["path"]: random.choice(sorted(classes - {row["label"]})) for row in chosen}
    return found_in_first_tenth(work, rows, wrong, seed)


def in_a_cluster(work, rows, seed):
    """Half of a class at one site, around one photo, gets the name of the class most like it."""
    site = SiteImages.of(StoredModel(trained(work.with_name("clean"), rows, seed) / "amazon"))
    features, labels = site.outputs(range(len(site.images))).features, site.targets()
    centre = np.random.default_rng(seed).integers(len(labels))
    is_kin = labels == labels[centre]
    cluster = nearest(features[centre, None], features, int(is_kin.sum()) // 2, ~is_kin[None])[0]
    rival = labels[nearest(features[cluster].mean(0)[None], features, 1, is_kin[None])]
    wrong = {site.images.origins[row]: site.model.card.classes[rival] for row in cluster}
    return found_in_first_tenth(work, rows, wrong, seed)


def covering(work, rows, seed, encoder):
    """The mean fall of the answer's probability and log odds, with a tenth of the image grey."""
    own = [row for row in rows if row["site"] == "caltech"]
    model = StoredModel(trained(work, own, seed, **{"model.name": encoder}) / "caltech")
    site, random, falls = SiteImages.of(model), np.random.default_rng(seed), []
    for row in random.permutation(np.flatnonzero(np.equal(site.images.splits, TEST)))[:EXPLAINED]:
        pixels = site.pixels(row, model.card.blueprint.shape)
        answer = int(model.of_pixels([pixels]).scores.argmax())
        evidence = evidence_for(model, pixels, answer)
        marked = evidence.argsort(None).argsort().reshape(evidence.shape) >= 0.9 * evidence.size
        moved = [np.roll(marked, random.integers(len(marked), size=2), (0, 1)) for _ in range(5)]
        cells = (random.permutation(196).reshape(14, 14) < 20 for _ in range(5))
        scattered = [np.kron(each, np.ones((len(marked) // 14,) * 2)) > 0 for each in cells]
        covered = [
            np.where(m[..., None], np.uint8(128), pixels) for m in (marked, *moved, *scattered)
        ]
        odds = log_odds(model, model.of_pixels([pixels, *covered]).scores, answer)
        fall = torch.stack([odds[0] - odds[1:], odds[0].sigmoid() - odds[1:].sigmoid()])
        falls.append(torch.stack([fall[:, 0], fall[:, 1:6].mean(1), fall[:, 6:].mean(1)], 1))
    return torch.stack(falls).mean(0)


def alarms(work, rows, seed):
    """The site trains on half of its photos. Draws come from 300 others, or from another site."""
    random = np.random.default_rng(seed)
    own, theirs = (
        [rows[n] for n in random.permutation(len(rows)) if rows[n]["site"] == s]
        for s in ("caltech", "amazon")
    )
    model = StoredModel(trained(work, own[: len(own) // 2], seed) / "caltech")
    earlier, found = held_out(SiteImages.of(model)), {}
    pools = {name: (own[-300:], shift) for name, shift in SHIFTS.items()}
    for name, (pool, shift) in (
        pools | {"other_source": (theirs[:300], SHIFTS["unchanged"])}
    ).items():
        images = (shift(Image.open(row["path"]).convert("RGB")) for row in pool)
        pixels = [conform(image, model.card.blueprint.shape) for image in images]
        fresh = sample_of(model, model.of_pixels(pixels), pixels)
        draws = (random.choice(len(pool), NEW_IMAGES, replace=False) for _ in range(DRAWS))
        samples = (Sample(*(column[chosen] for column in fresh)) for chosen in draws)
        found[name] = fmean(bool(changes_between(earlier, s, model.card.classes)) for s in samples)
    return found


def main():
    parser = arguments(__doc__, "office", "cifar10")
    parser.add_argument("--only", help="run this part, and record nothing")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    given = parser.parse_args()
    office, work = photos(Path(given.office).resolve()), given.work.resolve() / "upkeep"
    cases = cifar_files(given.cifar10, work / "images", np.random.default_rng(0))
    cifar = [{key: row[key] for key in ("path", "label", "site")} for row in cases]

    def each(part, name, rows, *further):
        return [part(work / str(seed) / name, rows, seed, *further) for seed in given.seeds]

    def reviews():
        cases = {
            "office": (at_random, office),
            "cifar": (at_random, cifar),
            "cluster": (in_a_cluster, office),
        }
        return {name: spread(each(part, name, rows)) for name, (part, rows) in cases.items()}

    def explanations():
        falls = {
            n: torch.stack(each(covering, n, office, e)).mean(0).tolist()
            for n, e in ENCODERS.items()
        }
        covers = ("marked", "same_shape_elsewhere", "scattered")
        return {
            f"{name}_{score}": {cover: round(v, 4) for cover, v in zip(covers, row, strict=True)}
            for name, rows in falls.items()
            for score, row in zip(("log_odds", "probability"), rows, strict=True)
        }

    def drifts():
        seeds = each(alarms, "drift", office)
        return {name: spread([seed[name] for seed in seeds]) for name in seeds[0]}

    parts, results = {"review": reviews, "explain": explanations, "drift": drifts}, {}
    for name in [given.only] if given.only else parts:
        results[name] = parts[name]()
        print(name, results[name], flush=True)
    if not given.only:
        record("upkeep", results, quiet=True)


if __name__ == "__main__":
    main()
