"""What the benchmarks share: arguments, resumable runs and result files."""

import argparse
import json
import shutil
from pathlib import Path
from statistics import fmean, stdev

import fedsap_app

RESULTS = Path(__file__).parent / "results"
SEEDS = (0, 1, 2)


def arguments(description, *sources):
    parser = argparse.ArgumentParser(description=description)
    for name in sources:
        parser.add_argument(f"--{name}", required=True, help="a data.source")
    parser.add_argument("--work", type=Path, default=Path("runs/benchmarks"))
    return parser


def summary_of(folder, preset, overrides):
    """Run inline, unless `folder` already holds the finished run."""
    if (folder / "summary.json").exists():
        return json.loads((folder / "summary.json").read_text())
    shutil.rmtree(folder, ignore_errors=True)
    return fedsap_app.run(preset, {"engine": "inline", **overrides}, out=folder, quiet=True).summary


def spread(fractions):
    """Per-seed percentages with their mean and standard deviation."""
    values = [round(100 * fraction, 2) for fraction in fractions]
    deviation = round(stdev(values), 2) if len(values) > 1 else None
    return {"mean": round(fmean(values), 2), "sd": deviation, "seeds": values}


def record(name, results):
    text = json.dumps(results, indent=1)
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(text + "\n")
    print(text)
