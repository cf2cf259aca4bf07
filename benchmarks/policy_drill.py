"""Policies and secure sums against real SuperNodes. It fails unless every check holds."""

import tempfile
from pathlib import Path

from flwr.cli.build import build_fab_from_disk
from parts.common import FEDSAP, record
from parts.testbed import NODE, WORKER, Testbed, wait_for

import fedsap_app
from fedsap_app.deploy.bundles import Bundle
from fedsap_app.federation.engines.submitting import stage_app
from fedsap_app.results.folder import RunFolder

LINK = ["--superlink", "federation"]
STRICT = {"methods": ["fedsap", "fedavg", "fedmps"], "epsilon": 1}
RULES = {  # Each run passes the rules that are checked before its own.
    "methods": ["method=fedproto"],
    "models": ["model.name=timm/resnet50.a1_in1k"],
    "weights": ["method=fedavg"],
    "feature-maps": ["method=fedmps"],
    "share-minimum": ["data.share-minimum=1"],
    "single-uploads": ["privacy.secure-sum=false"],
    "epsilon": [],
}


def check(holds, what, log=""):
    if not holds:
        raise SystemExit(f"FAILED: {what}\n{log}")
    print(what, flush=True)
    return what


def changed_app(folder, trace):
    stage_app(folder, {"rounds": "1", "set": "report=false"})
    with (folder / "fedsap_app/federation/client/round.py").open("a") as file:
        file.write(f"import sys\nif 'server' not in sys.argv[0]: open({str(trace)!r}, 'w')\n")
    return folder


def refusals(root):
    apps = {name: changed_app(root / name / "fedsap", root / f"{name}.ran") for name in "xy"}
    with Testbed(root / "one", ["a"]) as bed:
        bed.set_policy(
            "a", STRICT | {"bundles": [Bundle.read(build_fab_from_disk(apps["y"])).digest]}
        )
        bed.start()
        for rule, words in RULES.items():
            status = bed.operate("run", *FEDSAP, "run", *words, *LINK).wait()
            is_named = f"by the rule {rule} " in bed.log("run")
            yield check(status == 2 and is_named, f"{rule} stops a run", bed.log("run"))
        bed.operate("x", "flwr", "run", apps["x"], "federation", "--stream").wait()
        traces = [*root.glob("*.ran"), *bed.site("a").glob("work/flwr/apps/*")]
        is_refused = "rule bundles" in bed.log("x") and not traces
        yield check(is_refused, "a changed bundle is refused, and leaves no trace", bed.log("x"))
        bed.operate("y", "flwr", "run", apps["y"], "federation", "--stream").wait()
        has_run = (root / "y.ran").exists() and "rule epsilon" in bed.log("y")
        yield check(has_run, "an approved bundle runs", bed.log("y"))


def has_replied(log, last):
    """In a secure sum, that takes opening its seal too."""
    return "Sent successfully" in log.partition(last)[2]


def secure_sums(root):
    """Against the same two rounds in the clear, in which the same site is killed."""
    with Testbed(root / "three", ["a", "b", "c"]) as bed:
        for site in bed.sites:
            bed.set_policy(site, {"classes": "*", "single-uploads": True})
        bed.start()
        answers = []
        for secure in "false", "true":
            words = ["clients=3", "rounds=2", "report=false", f"privacy.secure-sum={secure}"]
            words += ["alone=false", "fedsap.ramp=constant", "--out", secure]
            seen = len(bed.log("c"))
            run = bed.operate(secure, *FEDSAP, "run", *words, *LINK)
            last = "Sending: query.open" if secure == "true" else "Sending: train"
            wait_for(lambda seen=seen, last=last: has_replied(bed.log("c")[seen:], last), "round 1")
            bed.processes("c", WORKER)[0].suspend()
            wait_for(lambda seen=seen: "ROUND 2" in bed.log("c")[seen:], "round 2")
            bed.processes("c", NODE)[0].kill()
            check(run.wait() == 0, f"the run with secure-sum={secure} finishes", bed.log(secure))
            left_out = [
                list(row["left_out"]) for row in RunFolder(bed.server / secure).read_metrics()
            ]
            check(left_out == [[], ["c"]], "c missed round 2", bed.log(secure))
            experiment = RunFolder(bed.server / secure).progress().experiment
            models = [
                fedsap_app.Classifier(bed.site(n) / "state" / experiment / "model", "all-classes")
                for n in "ab"
            ]
            answers.append([[p.label for p in m.predict(bed.site("c") / "data")] for m in models])
            wait_for(lambda seen=seen: "SuperNode ID" in bed.log("c")[seen:], "c to return")
        yield check("with fresh masks" in bed.log("true"), "a killed site costs a retry")
        count = sum(map(len, answers[0]))
        yield check(answers[0] == answers[1], f"all {count} predictions equal those without masks")


def main():
    with tempfile.TemporaryDirectory() as scratch:
        record("policy-drill", [*refusals(Path(scratch)), *secure_sums(Path(scratch))], quiet=True)


if __name__ == "__main__":
    main()
