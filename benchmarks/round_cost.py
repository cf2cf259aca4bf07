"""Seconds per round on two real SuperNodes, beside another checkout of FedSAP.

nginx, the SuperLink and both nodes run on this machine, with TLS. Every round evaluates.
"""

import tempfile
from pathlib import Path
from statistics import fmean

from common import FEDSAP, arguments, record, with_code
from testbed import CLASSES, Testbed

from fedsap_app.results.folder import RunFolder

ROUNDS = 10


def timed(checkout):
    with (
        tempfile.TemporaryDirectory() as scratch,
        Testbed(Path(scratch) / "bed", ("a", "b"), environment=with_code(checkout)) as bed,
    ):
        bed.start()
        command = [
            "run",
            "clients=2",
            CLASSES,
            f"rounds={ROUNDS}",
            "report=false",
            "--out",
            "timed",
        ]
        if bed.operate("fedsap", *FEDSAP, *command, "--superlink", "federation").wait():
            raise SystemExit(bed.log("fedsap"))
        rows = RunFolder(bed.server / "timed").read_metrics()
    seconds, training = [row["seconds"] for row in rows], fmean(r["train"]["seconds"] for r in rows)
    return {
        "seconds": round(fmean(seconds), 2),
        "training": round(training, 2),
        "beyond_training": round(fmean(seconds) - training, 2),
        "rounds": [round(each, 1) for each in seconds],
    }


def main():
    parser = arguments(__doc__)
    parser.add_argument("--before", type=Path, help="the other checkout")
    before, results = parser.parse_args().before, {"now": timed(None)}
    if before:
        results["before"] = timed(before)
        ratio = results["before"]["beyond_training"] / results["now"]["beyond_training"]
        results["times_shorter"] = round(ratio, 1)
    record("round-cost", results)


if __name__ == "__main__":
    main()
