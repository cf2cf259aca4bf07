"""FedSAP, FedProto and training alone on the paper's three data sets.

python benchmarks paper femnist cifar10 cifar100 variations --data FOLDER

The folder holds NAME-subset.npz. A CIFAR run leaves about a gigabyte under --work.

For each data set, trials on the first seed's validation images choose the training settings that
all methods share, and then each method's own settings. Every method gets every shared trial, and
FedSAP and FedProto get three trials of their own each.
`variations` changes FEMNIST's classes and images for each client, chooses the settings for each,
and turns FedSAP's two parts on and off. The same command continues after an interruption.
It ends by printing the tables of all recorded results, and with no names it does only that.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from parts.common import RESULTS, arguments, record

import fedsap_app
from fedsap_app.report.results import Estimate, Results, with_deviation, with_interval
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
    title: str
    size: list[str]
    seeds: int
    trial_size: list[str]
    shared_trials: list[list[str]] = field(default_factory=list)


PRETRAINED_TRIALS = [["train.lr=0.01"], [KEEP, "train.lr=0.001"], [KEEP, "train.lr=0.003"]]
PROTOCOLS = {
    "femnist": Protocol(
        title="FEMNIST",
        size=["rounds=60", "eval-every=10"],
        seeds=5,
        trial_size=["clients=10"],
        shared_trials=[["train.lr=0.003"], ["train.lr=0.01"], ["train.lr=0.03"]],
    ),
    "cifar10": Protocol(
        title="CIFAR-10",
        size=["rounds=16", "eval-every=4"],
        seeds=5,
        trial_size=["clients=8"],
        shared_trials=PRETRAINED_TRIALS,
    ),
    "cifar100": Protocol(
        title="CIFAR-100",
        size=["rounds=16", "eval-every=4", "data.shots=60"],
        seeds=3,
        trial_size=["clients=8"],
        shared_trials=PRETRAINED_TRIALS,
    ),
}
VARIATION_SEEDS = 5
VARIATION_SIZE = ["rounds=60", "eval-every=60", "train.drop-last=false"]
HOLDINGS = [(3, 5), (3, 20), (6, 5)]  # Classes for each client, and images of each.
MECHANISMS = {
    "separation and curriculum": [],
    "separation only": ["fedsap.ramp=constant"],
    "curriculum only": ["fedsap.separation=0"],
    "neither": ["fedsap.ramp=constant", "fedsap.separation=0"],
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


def data_set(name, options):
    protocol, out = PROTOCOLS[name], options.work / f"paper-{name}"
    settings = [f"data.source={options.data / f'{name}-subset.npz'}", *protocol.size]
    chosen, trials = choose_settings(name, settings, out)
    results = compared(name, [*settings, *chosen], protocol.seeds, out)
    result = {"settings": [*protocol.size, *chosen], "trials": trials}
    record(f"paper-{name}", result | {"accuracy": accuracies(results)})


def variations(options):
    """The mechanisms are tried at the first of the holdings, where images are fewest."""
    out = options.work / "paper-variations"
    common = [f"data.source={options.data / 'femnist-subset.npz'}", *VARIATION_SIZE]
    result = {"holdings": {}, "settings": {}, "trials": {}, "mechanisms": {}}
    fewest = None
    for ways, shots in HOLDINGS:
        title = f"{ways} classes of {shots}"
        settings = [*common, f"data.ways={ways}", f"data.shots={shots}"]
        chosen, result["trials"][title] = choose_settings("femnist", settings, out)
        result["settings"][title] = chosen
        settings += chosen
        fewest = fewest or settings
        result["holdings"][title] = accuracies(compared("femnist", settings, VARIATION_SEEDS, out))
        record("paper-variations", result, quiet=True)
    for title, changes in MECHANISMS.items():
        runs = compared("femnist", [*fewest, *changes], VARIATION_SEEDS, out, ["fedsap"])
        result["mechanisms"][title] = accuracies(runs)["fedsap"]
        record("paper-variations", result, quiet=True)


def stored(name):
    path = RESULTS / f"paper-{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def mean(values):
    return with_deviation(Estimate.of(values, scale=1))


def difference(ours, theirs):
    return with_interval(Estimate.of([a - b for a, b in zip(ours, theirs, strict=True)], scale=1))


def methods_table(title, results):
    rows = []
    for name, accuracy in results.items():
        for rule in RULES:
            ours, *others = (accuracy[method][rule] for method in [*METHODS, "local"])
            gains = [difference(ours, theirs) for theirs in others]
            rows.append([name, rule, *map(mean, [ours, *others]), *gains])
    header = [title, "Rule", "FedSAP", "FedProto", "Alone", "FedSAP − FedProto", "FedSAP − alone"]
    return Results(header, rows, []).markdown()


def print_tables():
    done = {
        each.title: stored(name)["accuracy"] for name, each in PROTOCOLS.items() if stored(name)
    }
    print(methods_table("Data", done))
    if varied := stored("variations"):
        print(methods_table("Each client has", varied["holdings"]))
    if "neither" in (mechanisms := varied.get("mechanisms", {})):
        rows = [[title] for title in mechanisms]
        for rule in RULES:
            for row, accuracy in zip(rows, mechanisms.values(), strict=True):
                gain = difference(accuracy[rule], mechanisms["neither"][rule])
                row += [mean(accuracy[rule]), "-" if row[0] == "neither" else gain]
        header = ["FedSAP with", "By head", "Minus neither", "By prototype", "Minus neither"]
        print(Results(header, rows, []).markdown())


def main():
    parser = arguments(__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a data set, or variations")
    parser.add_argument("--data", type=Path, default=Path())
    options = parser.parse_args()
    for name in options.names:
        if name == "variations":
            variations(options)
        elif name in PROTOCOLS:
            data_set(name, options)
        else:
            parser.error(f"{name} is none of {', '.join(PROTOCOLS)} and variations")
    print_tables()


if __name__ == "__main__":
    main()
