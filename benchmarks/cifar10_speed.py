"""Seconds per round of the `cifar10` preset on a CPU, beside another checkout of FedSAP.

Both have the preset's own settings but for the rounds. The first round is left out.
"""

import os
import tempfile
from pathlib import Path
from statistics import median

from common import FEDSAP, arguments, record, timed_command, with_code

from fedsap_app.data.cache import cache_root
from fedsap_app.runs.folder import RunFolder

ROUNDS = 4


def timed(checkout, source):
    os.environ.update(with_code(checkout))
    with tempfile.TemporaryDirectory() as scratch:
        run, words = RunFolder(Path(scratch) / "run"), [f"data.source={source}", f"rounds={ROUNDS}"]
        command = [
            *FEDSAP,
            "run",
            "cifar10",
            *words,
            "device=cpu",
            "report=false",
            "--out",
            run.path,
        ]
        peak = timed_command(command, cache_root(), Path(scratch) / "log")["peak_gb"]
        seconds = median(row["seconds"] for row in run.read_metrics()[1:])
    return {"seconds_per_round": round(seconds, 1), "largest_process_gb": peak}


def main():
    parser = arguments(__doc__, "cifar10")
    parser.add_argument("--before", type=Path, required=True, help="the other checkout")
    options = parser.parse_args()
    checkouts = {"before": options.before, "now": None}
    source = Path(options.cifar10).absolute()
    record("cifar10-speed", {name: timed(path, source) for name, path in checkouts.items()})


if __name__ == "__main__":
    main()
