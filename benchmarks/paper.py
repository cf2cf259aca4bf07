"""FedSAP, FedProto and training alone on the paper's three data sets.

python benchmarks/paper.py femnist cifar10 cifar100 --data FOLDER

The folder holds NAME-subset.npz. For each data set, trials on the first seed's validation images
choose the training settings that all methods share, and then each method's own settings. Every
method gets every shared trial, and FedSAP and FedProto get three trials of their own each.
The same command continues after an interruption.
"""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from common import arguments, record

import fedsap_app
from fedsap_app.report.subject import Subject, figure, rule_for

METHODS = ["fedsap", "fedproto"]
RULES = ["head", "prototype"]
KEEP = "train.batch-norm=keep"
OWN_TRIALS = [
    ["fedsap.alignment=1", "fedsap.separation=1", "fedsap.scale=16", "fedproto.alignment=0.1"],
    ["fedsap.alignment=0.1", "fedsap.separation=1", "fedsap.scale=8", "fedproto.alignment=1"],
    ["fedsap.alignment=0.1", "fedsap.separation=0.1", "fedsap.scale=32", "fedproto.alignment=0.01"],
]


@dataclass(frozen=True)
class Protocol:
    size: list[str]
    seeds: int
    trial_size: list[str]
    shared_trials: list[list[str]] = field(default_factory=list)


PRETRAINED_TRIALS = [["train.lr=0.01"], [KEEP, "train.lr=0.001"], [KEEP, "train.lr=0.003"]]
PROTOCOLS = {
    "femnist": Protocol(
        size=["rounds=60", "eval-every=10"],
        seeds=5,
        trial_size=["clients=10"],
        shared_trials=[["train.lr=0.003"], ["train.lr=0.01"], ["train.lr=0.03"]],
    ),
    "cifar10": Protocol(
        size=["rounds=16", "eval-every=4"],
        seeds=5,
        trial_size=["clients=8"],
        shared_trials=PRETRAINED_TRIALS,
    ),
    "cifar100": Protocol(
        size=["rounds=16", "eval-every=4", "data.shots=60"],
        seeds=3,
        trial_size=["clients=8"],
        shared_trials=PRETRAINED_TRIALS,
    ),
}


def compared(preset, settings, seeds, out, methods=METHODS):
    """Each method's summaries, one for each seed."""
    settings = [*settings, "data.common-per-class=1", "checkpoint-seconds=120"]
    fedsap_app.compare(preset, settings, methods=methods, seeds=seeds, out=out, quiet=True)
    groups = Subject.open(out).groups
    return {group.entry.method: list(group.summaries.values()) for group in groups}


def percentages(summaries, rule, measure="accuracy"):
    """`local` has no prototypes, so it is scored by its head under both rules."""
    return [round(100 * figure(each, rule_for(each, rule), measure), 2) for each in summaries]


def validation(preset, settings, out):
    """Each method's accuracy on validation images, averaged over the two rules."""
    return {
        method: round(fmean(percentages(summaries, rule, "validation")[0] for rule in RULES), 2)
        for method, summaries in compared(preset, settings, 1, out).items()
    }


def choose_settings(name, settings, out):
    """The best settings, and every trial's figures."""
    protocol = PROTOCOLS[name]
    small = [*settings, *protocol.trial_size]
    shared = [
        {"settings": trial, **validation(name, [*small, *trial, *OWN_TRIALS[0]], out)}
        for trial in protocol.shared_trials
    ]
    best = max(shared, key=lambda row: sum(row[method] for method in [*METHODS, "local"]))
    chosen = list(best["settings"])
    own = [
        {"settings": trial, **validation(name, [*small, *chosen, *trial], out)}
        for trial in OWN_TRIALS
    ]
    for method in METHODS:
        best = max(own, key=lambda row: row[method])
        chosen += [each for each in best["settings"] if each.startswith(f"{method}.")]
    return chosen, {"shared": shared, "own": own}


def accuracies(results):
    return {
        method: {rule: percentages(summaries, rule) for rule in RULES}
        for method, summaries in results.items()
    }


def main():
    parser = arguments(__doc__)
    parser.add_argument("names", nargs="+", choices=PROTOCOLS)
    parser.add_argument("--data", type=Path, required=True)
    options = parser.parse_args()
    for name in options.names:
        protocol, out = PROTOCOLS[name], options.work / f"paper-{name}"
        settings = [f"data.source={options.data / f'{name}-subset.npz'}", *protocol.size]
        chosen, trials = choose_settings(name, settings, out)
        result = {"settings": [*protocol.size, *chosen], "trials": trials}
        record(f"paper-{name}", result)
        result["accuracy"] = accuracies(compared(name, [*settings, *chosen], protocol.seeds, out))
        record(f"paper-{name}", result)


if __name__ == "__main__":
    main()
