"""One FedSAP run on three sites, with one fault after another. Needs root, iproute2 and nginx.

The server and each site get a network namespace, joined by a bridge that leads nowhere else.
"""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from parts.common import FEDSAP, arguments, record
from parts.testbed import NODE, SUPERLINK, Testbed, wait_for

from fedsap_app import Classifier
from fedsap_app.common.tensors import all_finite, load_tensors
from fedsap_app.federation.client.restored import Snapshots
from fedsap_app.results.folder import RunFolder

SITES = ("a", "b", "c")
SERVER = "10.77.0.1"
DEADLINE = 60
LINK = ("--superlink", "federation")


def namespace(machine):
    return f"fedsap-drill-{os.getpid()}-{machine}"


def ip(machine, command):
    subprocess.run(["ip", "-n", namespace(machine), *command.split()], check=True)


@contextlib.contextmanager
def network():
    with contextlib.ExitStack() as stack:
        for machine in ("server", *SITES):
            subprocess.run(["ip", "netns", "add", namespace(machine)], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", namespace(machine)])
            ip(machine, "link set lo up")
        ip("server", "link add name hub type bridge")
        ip("server", f"addr add {SERVER}/24 dev hub")
        ip("server", "link set hub up")
        for number, site in enumerate(SITES, 2):
            ip("server", f"link add to-{site} type veth peer name eth0 netns {namespace(site)}")
            ip("server", f"link set to-{site} master hub up")
            ip(site, f"addr add 10.77.0.{number}/24 dev eth0")
            ip(site, "link set eth0 up")
        yield


def check(condition, what):
    if not condition:
        raise SystemExit(f"FAILED: {what}")


class Drill:
    def __init__(self, bed):
        self.bed, self.run = bed, RunFolder(bed.server / "drill")
        settings = ["clients=3", "rounds=500", f"deadline={DEADLINE}", "eval-every=500"]
        settings.append("privacy.secure-sum=false")  # So that the server can check each upload.
        self.follow("run", *settings, "--out", "drill")
        self.until_round(lambda left_out: not left_out, "a first round")

    def follow(self, *command):
        self.log = f"operator-{time.time_ns()}"
        self.operator = self.bed.operate(self.log, *FEDSAP, *command, *LINK)

    def done(self):
        progress = self.run.progress()
        return progress.round if progress else 0

    def until_round(self, wanted, what):
        """Wait for a new round whose left-out sites are as `wanted`, and return those."""
        before = self.done()

        def arrived():
            check(self.operator.poll() is None, f"the run ended: {self.bed.log(self.log)[-800:]}")
            progress = self.run.progress()
            new = progress and progress.round > before and wanted(progress.pending["left_out"])
            return new and progress.pending

        return wait_for(arrived, what)["left_out"]

    def left_out(self, site, words=""):
        reasons = self.until_round(
            lambda out: site in out and words in out[site], f"{site} to fail"
        )
        check(set(reasons) == {site}, f"other sites were left out too: {reasons}")
        return f"The run went on. Left {site} out: {reasons[site]}"

    def recover(self):
        """Every site trains again on top of its own model, and the bank is sound."""
        self.until_round(lambda left_out: not left_out, "every site to take part again")
        progress = self.run.progress()
        check(all_finite(load_tensors(self.run.checkpoint)), "the bank is not finite")
        for site in SITES:
            folder = self.bed.site(site) / "state" / progress.experiment / "snapshots"
            check(
                all_finite(Snapshots(folder.parent).load(progress.snapshots[site])),
                f"{site}'s model",
            )

    def stopped(self, words):
        status, log = self.operator.wait(600), self.bed.log(self.log)
        message = " ".join(log[log.rfind("Error:") :].split())
        check(status == 1 and words in message and "resume" in message, f"unclear stop: {log}")
        return f"The run stopped with status 1. {message}"

    def mid_round(self, site):
        self.until_round(lambda _: True, "a round to end")
        received = self.bed.log(site).count("Receiving: train")
        wait_for(lambda: self.bed.log(site).count("Receiving: train") > received, f"{site} to work")

    def tamper(self, site, how, words):
        (self.bed.site(site) / "fault").write_text(how)
        outcome = self.left_out(site, words)
        (self.bed.site(site) / "fault").unlink()
        return outcome

    def sends_nan(self):
        return self.tamper("b", "nan", "NaN")

    def sends_a_wrong_shape(self):
        return self.tamper("a", "shape", "shape")

    def state_disk_full(self):
        ballast = self.bed.site("c") / "state" / "ballast"
        ballast.mkdir()
        # Second links to the snapshots, or removing an old one would make room for the next.
        for snapshot in ballast.parent.glob("2*/snapshots/[0-9]*"):
            (ballast / snapshot.name).hardlink_to(snapshot)
        with contextlib.suppress(OSError), (ballast / "zeros").open("wb", buffering=0) as file:
            while True:
                file.write(bytes(4096))
        outcome = self.left_out("c", "No space left")
        shutil.rmtree(ballast)
        return outcome

    def node_killed(self):
        self.mid_round("a")
        self.bed.processes("a", NODE)[0].kill()
        return self.left_out("a")

    def link_cut(self):
        self.mid_round("b")
        ip("server", "link set to-b down")
        outcome = self.left_out("b")
        ip("server", "link set to-b up")
        return outcome

    def below_quorum(self):
        self.mid_round("b")
        for site in "bc":
            ip("server", f"link set to-{site} down")
        outcome = self.stopped("Missing: b, c")
        for site in "bc":
            ip("server", f"link set to-{site} up")
        self.follow("resume", "drill")
        return outcome

    def superlink_killed(self):
        self.mid_round("a")
        self.bed.processes("server", SUPERLINK)[0].kill()
        wait_for(lambda: "carries it on" in self.bed.log(self.log), "the run to carry on")
        return "The run carried on by itself."

    def finish(self):
        check(self.bed.operate("stop", *FEDSAP, "deploy", "stop").wait() == 0, "deploy stop")
        self.stopped("was stopped")
        self.follow("resume", "drill", f"rounds={self.done() + 2}")
        check(self.operator.wait(600) == 0, f"the last resume: {self.bed.log(self.log)[-800:]}")
        summary = self.run.read_summary()
        rounds = [row["round"] for row in self.run.read_metrics()]
        check(rounds == list(range(1, summary["rounds"] + 1)), f"rounds were lost: {rounds}")
        accuracy = {}
        for site in SITES:
            model = self.bed.site(site) / "state" / "latest"
            listed = model.with_name(self.run.progress().experiment) / "images.csv"
            accuracy[site] = Classifier(model).evaluate(listed, "test").accuracy
            reported = summary["per_client"][site]["model"]["accuracy"]
            check(accuracy[site] == reported, f"{site}'s saved model differs from its report")
        return {"rounds": summary["rounds"], "saved_models_accuracy": accuracy}


def main():
    work = arguments(__doc__).parse_args().work
    work.mkdir(parents=True, exist_ok=True)
    root = Path(tempfile.mkdtemp(prefix="drill-", dir=work)).resolve()
    print(f"Logs are in {root}", flush=True)
    inside = lambda machine: ["ip", "netns", "exec", namespace(machine)]  # noqa: E731
    with network(), Testbed(root, SITES, SERVER, inside) as bed:
        small_disk = bed.site("c") / "state"
        small_disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", small_disk], check=True)
        bed.callback(subprocess.run, ["umount", small_disk])
        tamper = str(Path(__file__).resolve().parent / "tamper")
        for site in SITES:
            bed.set_policy(site, {"classes": "*", "single-uploads": True})
        bed.start(lambda site: {"PYTHONPATH": tamper, "DRILL_FAULT": str(bed.site(site) / "fault")})
        drill, results = Drill(bed), {}
        for fault in (
            drill.sends_nan,
            drill.sends_a_wrong_shape,
            drill.state_disk_full,
            drill.node_killed,
            drill.link_cut,
            drill.below_quorum,
            drill.superlink_killed,
        ):
            results[fault.__name__] = fault().replace(str(root), "FEDERATION")
            drill.recover()
            print(f"{fault.__name__}: {results[fault.__name__]}", flush=True)
        record("fault-drill", results | drill.finish())


if __name__ == "__main__":
    main()
