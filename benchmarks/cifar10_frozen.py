"""CIFAR-10, 20 clients, 3-way 100-shot, behind the frozen default encoder.

Each trained method gets four trials on seed 0's validation images, and the best is then scored.
"""

from itertools import product

from common import SEEDS, arguments, record, spread, summary_of

PROTOCOL = {
    "clients": 20,
    "data.partition": "n-way",
    "data.ways": 3,
    "data.shots": 100,
    "data.image-size": 112,
    "eval-every": 20,
}
TRIALS = {
    "fedlda": [{"fedlda.trust": "pooled", "privacy.whole-matrix": True, "rounds": 1}],
    **{
        method: [
            {"train.lr": lr, f"{method}.alignment": weight, "alone": False}
            for lr, weight in product((0.003, 0.01), (1, 10))
        ]
        for method in ("fedsap", "fedproto")
    },
}


def main():
    options = arguments(__doc__, "cifar10").parse_args()

    def summary(method, trial, seed):
        folder = options.work / "cifar10-frozen" / f"{method}-{trial}-{seed}"
        settings = {"data.source": options.cifar10, "method": method, "seed": seed}
        return summary_of(folder, "own-images", PROTOCOL | settings | TRIALS[method][trial])

    results = {}
    for method, trials in TRIALS.items():
        validation = [summary(method, trial, 0)["validation"] for trial in range(len(trials))]
        merit = [scores["head"] + scores["all_classes"] for scores in validation]
        best = merit.index(max(merit))
        summaries = [summary(method, best, seed) for seed in SEEDS]
        results[method] = {
            "chosen": trials[best],
            "validation_of_trials": validation,
            "rounds": summaries[0]["rounds"],
            "bytes_total": summaries[0]["bytes_total"],
            **{
                rule: spread(each["accuracy"][rule] for each in summaries)
                for rule, value in summaries[0]["accuracy"].items()
                if value is not None
            },
        }
        record("cifar10-frozen", results)


if __name__ == "__main__":
    main()
