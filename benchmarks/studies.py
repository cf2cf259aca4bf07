"""The accuracy studies. Each is one `fedsap compare`; they share the runs that they have in common.

python benchmarks/studies.py maturity tuning --cifar10 FILE.npz
"""

import json
import shutil

from common import arguments, record

import fedsap_app
from fedsap_app.report.subject import Subject

PAIR = {"methods": ["fedsap", "fedproto"]}
ONCE = PAIR | {"seeds": 1, "rule": "prototype"}
SEMI = PAIR | {"vary": {"semi.weight": ["0", "1"]}}
ALL_LABELS = ["data.labelled=1", "train.epochs=1"]
FROZEN = ["model.name=hf/facebook/dinov2-small", "data.image-size=112", "eval-every=10"]
# Behind the frozen encoder, each use of the labels gets six trials.
RATES = PAIR | {"tune": {"train.lr": ["0.001", "0.003", "0.01", "0.03", "0.06", "0.1"]}}
GUESSES = PAIR | {"tune": {"semi.scale": ["32", "64", "128"], "semi.weight": ["1", "3"]}}
SMALLER = ["clients=10", "rounds=12", "eval-every=2", "data.common-per-class=1"]
RAMPS = "linear", "cosine", "constant"


def varied(key, *values):
    return ONCE | {"methods": ["fedsap"], "vary": {key: values}}


def only(ramp, separation):
    return {"vary": {"fedsap.ramp": [ramp], "fedsap.separation": [separation]}}


# The data set, the preset, its overrides, and the options of `compare`.
STUDIES = {
    "paper": ("cifar10", "study-paper", ["data.common-per-class=50"], {}),
    "paper-tuning": ("cifar10", "study-paper-tuning", [], {}),
    "paper-ramps": ("cifar10", "cifar10", SMALLER, varied("fedsap.ramp", *RAMPS)),
    "paper-scale": ("cifar10", "cifar10", SMALLER, varied("fedsap.scale", "4", "16", "64")),
    "maturity": ("cifar10", "study-maturity", [], {}),
    "tuning": ("cifar10", "study-tuning", [], {}),
    # The ablation's other two cells, with both mechanisms and with neither, are in `maturity`.
    "curriculum-alone": ("cifar10", "study-ablation", [], only("linear", "0")),
    "separation-alone": ("cifar10", "study-ablation", [], only("constant", "0.1")),
    "ways": ("cifar10", "study-ways-small", [], {"vary": {"data.ways": ["3", "5"]}}),
    "femnist": ("femnist", "femnist-small", ["data.shots=50"], ONCE),
    "cifar100": ("cifar100", "cifar100-small", ["data.shots=60"], ONCE),
    "fashion": ("fashion", "study-fashion", [], {}),
    "semi-mnist": ("mnist", "mnist-semi", [], SEMI),
    "all-mnist": ("mnist", "mnist-semi", ALL_LABELS, PAIR),
    "semi-cifar10": ("cifar10", "study-semi", [], {}),
    "all-cifar10": ("cifar10", "cifar10-semi", ALL_LABELS, PAIR),
    "few-frozen": ("cifar10", "cifar10-semi", [*FROZEN, "semi.weight=0"], RATES),
    "semi-frozen": ("cifar10", "cifar10-semi", FROZEN, GUESSES),
    "all-frozen": ("cifar10", "cifar10-semi", FROZEN + ALL_LABELS, RATES),
    "yardstick-cpu": (
        "fashion",
        "yardstick",
        ["device=cpu", "eval-every=20"],
        {"methods": ["fedproto"]},
    ),
    "yardstick-gpu": ("fashion", "yardstick", ["eval-every=20"], {"methods": ["fedproto"]}),
    "ssd": ("cifar10", "study-ssd", [], {}),
    "label-free": (
        "cifar10",
        "ssd-small",
        [],
        {"methods": ["fedalignuniform", "fedsimclr", "feddecorr"], "rule": "linear-probe"},
    ),
    "fedcmd": (
        "fashion",
        "fashion-dirichlet",
        [],
        {"methods": ["fedcmd", "fedper", "fedavg-ft", "fedsap"], "seeds": 1},
    ),
}
KEPT = ("accuracy", "validation", "sampled", "representation", "findings", "bytes_per_round")


def numbers(folder):
    """Every seed's figures, for each row of a comparison."""
    rows = []
    for group in Subject.open(folder).groups:
        seeds = [{k: s[k] for k in KEPT if s.get(k)} for s in group.summaries.values()]
        for seed, metrics in zip(seeds, group.metrics, strict=True):
            counts = {k[6:]: n for k, n in metrics[-1]["train"].items() if k.startswith("count/")}
            seed |= {"last_round": counts} if counts else {}
        device = next(iter(group.first.progress().members.values())).device
        rows.append(group.entry.model_dump(exclude={"runs"}) | {"device": device, "seeds": seeds})
    return json.loads(json.dumps(rows), parse_float=lambda text: round(float(text), 4))


def main():
    parser = arguments(__doc__)
    parser.add_argument("names", nargs="+", choices=STUDIES)
    parser.add_argument("--seeds", type=int, help="instead of the study's own number")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE")
    for source in {source for source, *_ in STUDIES.values()}:
        parser.add_argument(f"--{source}", help="a data.source; by default the Hub's full set")
    options = parser.parse_args()
    for name in options.names:
        source, preset, overrides, choices = STUDIES[name]
        data = [f"data.source={path}"] if (path := getattr(options, source)) else []
        choices = choices | ({"seeds": options.seeds} if options.seeds else {})
        out = options.work / "studies"
        fedsap_app.compare(preset, [*data, *overrides, *options.set], **choices, out=out)
        record(f"study-{name}", numbers(out), quiet=True)
        shutil.rmtree(options.work / name, ignore_errors=True)
        shutil.copytree(out, options.work / name, ignore=shutil.ignore_patterns("runs", "*.json"))


if __name__ == "__main__":
    main()
