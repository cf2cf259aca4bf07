"""The fault drill's soak: seeded kills of any process, while one run follows another.

The operator only starts each run. Every other run asks for all sites in every round, and must then
give the same bank as a simulation that nothing disturbs.
"""

import contextlib
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import torch
from parts.common import FEDSAP, arguments, record
from parts.testbed import NODE, SUPERLINK, WORKER, Testbed, wait_for

import fedsap_app
from fedsap_app.common.tensors import load_tensors
from fedsap_app.results.folder import RunFolder

SITES = ("a", "b", "c")
ROUNDS, MEAN_GAP_SECONDS, SEED = 10, 9.0, 0
TARGETS = {
    "node": (SITES, NODE),
    "worker": (SITES, WORKER),
    "SuperLink": (("server",), SUPERLINK),
    "server app": (("server",), "flwr-serverapp"),
    "gateway": (("server",), "nginx"),
}


def check(condition, what):
    if not condition:
        raise SystemExit(f"FAILED: {what}")


def kill_one(bed, draw):
    """Returns what it killed; None if that was not running."""
    kind = draw.choice(list(TARGETS))
    machines, program = TARGETS[kind]
    for process in bed.processes(draw.choice(machines), program)[:1]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
            return kind
    return None


def verify(bed, run, settings):
    summary, done = run.read_summary(), [row["round"] for row in run.read_metrics()]
    check(done == list(range(1, ROUNDS + 1)), f"{run.path} has the rounds {done}")
    check(not summary["not_evaluated"], f"{run.path} wrote no model at {summary['not_evaluated']}")
    for site in SITES:
        model = bed.site(site) / "state" / summary["experiment"] / "model"
        found = (
            fedsap_app.Classifier(model).evaluate(model.with_name("images.csv"), "test").accuracy
        )
        check(
            found == summary["per_client"][site]["model"]["accuracy"], f"{model} is not as reported"
        )
    if "quorum" in settings:
        natural = {"data.source": bed.root / "pooled", "data.partition": "natural"}
        inline = settings | natural | {"engine": "inline", "device": "cpu", "threads": 1}
        inline["privacy.secure-sum"] = True
        calm = fedsap_app.run(None, inline, out=run.path.with_suffix(".calm"), quiet=True)
        ours, theirs = (load_tensors(f.checkpoint) for f in (run, RunFolder(calm.folder)))
        check(all(torch.equal(ours[k], theirs[k]) for k in theirs), f"{run.path} has another bank")


def soak(bed, wanted):
    draw, kills, runs, started = random.Random(SEED), Counter(), [], time.monotonic()
    while kills.total() < wanted:
        name = f"run-{len(runs)}"
        settings = {"clients": 3, "rounds": ROUNDS, "report": False, "seed": len(runs)}
        settings |= {} if len(runs) % 2 else {"quorum": 1.0}
        words = [f"{key}={value}" for key, value in settings.items()]
        wait_for(
            lambda: bed.operate("status", *FEDSAP, "deploy", "status").wait() == 0, "the server"
        )
        operator = bed.operate(
            name, *FEDSAP, "run", *words, "--superlink", "federation", "--out", name
        )
        wait_for(lambda name=name: bed.log(name), "the run to be submitted")
        give_up = time.monotonic() + 1800
        while True:
            with contextlib.suppress(psutil.TimeoutExpired):
                check(not operator.wait(draw.expovariate(1 / MEAN_GAP_SECONDS)), bed.log(name))
                break
            check(time.monotonic() < give_up, f"{name} is stuck: {bed.log(name)}")
            if kills.total() < wanted and (kind := kill_one(bed, draw)):
                kills[kind] += 1
                print(time.strftime("%T"), name, kills.total(), kind, flush=True)
        runs.append((RunFolder(bed.server / name), settings))
    minutes = round((time.monotonic() - started) / 60, 1)
    (bed.root / "pooled").mkdir()
    for site in SITES:
        (bed.root / "pooled" / site).symlink_to(bed.site(site) / "data")
    for run, settings in runs:
        verify(bed, run, settings)
    return {
        "kills": dict(kills),
        "runs": len(runs),
        "rounds": ROUNDS * len(runs),
        "runs_equal_to_a_simulation": sum("quorum" in settings for _, settings in runs),
        "times_carried_on": bed.log("server").count("Carrying it on"),
        "minutes": minutes,
    }


def main():
    parser = arguments(__doc__)
    parser.add_argument("--kills", type=int, default=100)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    root = Path(tempfile.mkdtemp(prefix="soak-", dir=options.work)).resolve()
    print(f"Logs are in {root}", flush=True)
    with Testbed(root, SITES) as bed:
        for site in SITES:
            bed.set_policy(site, {"classes": "*"})
        bed.start()
        record("soak", soak(bed, options.kills))


if __name__ == "__main__":
    main()
