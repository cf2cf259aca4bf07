"""How much of the gap to all labels pseudo-labels recover, with a pretrained ResNet-18."""

from common import SEEDS, arguments, record, spread, summary_of

SMALLER = {"clients": 10, "data.common-per-class": 1, "alone": False, "checkpoint-seconds": 300}
USES = {
    "labelled-alone": {"semi.weight": 0},
    "pseudo-labels": {},
    "all-labels": {"data.labelled": 1, "train.epochs": 1},
}


def main():
    options = arguments(__doc__, "cifar10").parse_args()
    summaries = {use: [] for use in USES}
    for seed in SEEDS:
        for use, overrides in USES.items():
            settings = SMALLER | overrides | {"data.source": options.cifar10, "seed": seed}
            folder = options.work / f"few-labels-{use}-{seed}"
            summaries[use].append(summary_of(folder, "cifar10-few-labels", settings))
    results = {}
    for rule in "head", "prototype":
        row = {use: spread(s["accuracy"][rule] for s in each) for use, each in summaries.items()}
        few, guessed, every = (row[use]["mean"] for use in USES)
        results[rule] = row | {"recovered": round((guessed - few) / (every - few), 2)}
    record("few-labels", results)


if __name__ == "__main__":
    main()
