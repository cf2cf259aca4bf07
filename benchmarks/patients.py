"""Sites of 12 patients with 20 images each: do verdicts hold, and do like sites pool?

A patient is one CIFAR-10 photograph of a cat or a dog, and its images are 20 random crops of it.
The verdicts are those of two made-up classifiers, each right on three images in four.
"""

import csv
from pathlib import Path

import numpy as np
import torch
from common import SEEDS, arguments, record, spread, summary_of
from PIL import Image

from fedsap_app.results.measuring import measure_gain

PATIENTS, IMAGES, SITES, TRIALS = 12, 20, 3, 200
TEST_PATIENTS = 50  # At each site beside the 12, so that the comparison is not itself noise.


def verdict_share(tested, likeness):
    """`likeness` is the share of a classifier's luck that all of a patient's images have."""
    groups, verdicts = torch.arange(tested * IMAGES) // IMAGES, []
    for seed in range(TRIALS):
        random = np.random.default_rng(seed)
        luck = likeness**0.5 * random.normal(size=(2, tested)).repeat(IMAGES, 1)
        luck += (1 - likeness) ** 0.5 * random.normal(size=luck.shape)
        verdicts.append(measure_gain(*torch.from_numpy(luck > -0.674), groups).verdict)
    return 100 * sum(verdict in ("gains", "loses") for verdict in verdicts) / TRIALS


def write_sites(cifar10, folder, seed):
    stored, random = np.load(cifar10), np.random.default_rng(seed)
    pixels, labels, names = stored["x_train"], stored["y_train"], list(stored["class_names"])
    drawn = [random.permutation(np.flatnonzero(labels == names.index(n))) for n in ("cat", "dog")]
    folder.mkdir(parents=True, exist_ok=True)
    rows = [["path", "label", "site", "patient_id", "split"]]
    for patient in range(SITES * (PATIENTS + TEST_PATIENTS)):
        site, place = divmod(patient, PATIENTS + TEST_PATIENTS)
        row, is_tested = drawn[patient % 2][patient // 2], place >= PATIENTS
        photo = Image.fromarray(pixels[row]).resize((128, 128), Image.BICUBIC)
        for number in range(2 if is_tested else IMAGES):
            left, top = random.integers(0, 33, 2)
            photo.crop((left, top, left + 96, top + 96)).save(folder / f"{patient}_{number}.png")
            split = "test" if is_tested else "train"
            rows.append([f"{patient}_{number}.png", names[labels[row]], site, patient, split])
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder / "labels.csv"


def main():
    options = arguments(__doc__, "cifar10").parse_args()
    work, runs = Path(options.work / "patients").absolute(), {"auto": [], "pooled": []}
    for seed in SEEDS:
        table = write_sites(options.cifar10, work / f"data-{seed}", seed)
        for trust, summaries in runs.items():
            settings = {"data.source": table, "data.image-size": 112, "fedlda.trust": trust}
            summaries.append(
                summary_of(work / f"{trust}-{seed}", "own-images", settings | {"seed": seed})
            )
    runs["alone"] = [summary["alone"] for summary in runs["auto"]]
    accuracy = {name: spread(s["model"]["accuracy"] for s in each) for name, each in runs.items()}
    verdicts = {
        f"{tested} tested, likeness {likeness}": verdict_share(tested, likeness)
        for tested in (3, PATIENTS)
        for likeness in (0.5, 0.9, 1.0)
    }
    record("patients", {"accuracy": accuracy, "percent_with_a_verdict": verdicts})


if __name__ == "__main__":
    main()
