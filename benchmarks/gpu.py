"""Check and time the whole CUDA path, without internet. Please send us what it prints.

Every step is tried, whatever became of the others, until the minutes are up. Beside each time is
that of a plain PyTorch loop. `--device cpu --small` tries this script itself without a GPU.
"""

import contextlib
import os
import platform
import sys
import tempfile
import threading
import time
import traceback
from functools import cached_property
from pathlib import Path
from statistics import fmean

import torch
from parts import plain, stand_ins
from parts.common import FEDSAP, arguments, record
from parts.testbed import Testbed

import fedsap_app
from fedsap_app.common.code import version
from fedsap_app.common.machine import count_cores
from fedsap_app.config.registry import METHODS, traits_of
from fedsap_app.models.front import Front
from fedsap_app.models.weights import locate_weights
from fedsap_app.results.folder import RunFolder
from fedsap_app.training.devices import choose_device
from fedsap_app.training.step import given_up

PLAIN = {"train.graphs": False, "together": 1, "checkpoint-seconds": 0}
BF16 = {"train.precision": "bf16"}


def check(condition, what):
    if not condition:
        raise AssertionError(what)


class Steps:
    def __init__(self, root, device, small):
        self.root, self.device, self.small = root, device, small
        self.plain_rounds = {}

    def run(self, preset, overrides):
        out = Path(tempfile.mkdtemp(dir=self.root))
        usual = {"engine": "inline", "device": self.device, "report": False, "alone": False}
        given_up.clear()
        run = RunFolder(fedsap_app.run(preset, usual | overrides, out=out, quiet=True).folder)
        check(not given_up, f"it gave up {' and '.join(given_up)}")
        self.check_device(run)
        return run

    def check_device(self, run):
        used = {member.device for member in run.progress().members.values()}
        check(used == {self.device}, f"it ran on {used}")

    def timed(self, run, rounds=slice(1, None)):
        """A round without the first, and the plain loop's for the same model and images."""
        settings, summary = run.settings(), run.read_summary()
        key = settings.model.model_dump_json(), settings.data.model_dump_json(), settings.clients
        if key not in self.plain_rounds:
            weights = locate_weights(settings.model.name[0], settings.model.weights)
            self.plain_rounds[key] = plain.training_round(
                run.path, summary, settings, weights, self.device
            )
        seconds = fmean(row["seconds"] for row in run.read_metrics()[rounds])
        return {
            "seconds": seconds,
            "plain": self.plain_rounds[key],
            "accuracy": summary["accuracy"]["head"],
        }

    @cached_property
    def yardstick_data(self):
        source = stand_ins.write_arrays(self.root / "grey.npz", 15_000, 28, "L")
        return {"data.source": source, "data.common-per-class": 1, "rounds": 4} | self.fewer

    @cached_property
    def cifar_data(self):
        source = stand_ins.write_arrays(self.root / "colour.npz", 15_000, 32, "RGB")
        weights = stand_ins.write_resnet(self.root / "resnet.safetensors")
        return {
            "data.source": source,
            "model.weights": weights,
            "data.common-per-class": 1,
            "rounds": 3,
        } | self.fewer

    @cached_property
    def photos(self):
        source = stand_ins.write_photos(self.root / "photos", 100 if self.small else 2000)
        weights = stand_ins.write_dinov2(self.root / "dinov2")
        return {"data.source": source, "model.weights": weights} | (
            {"data.image-size": 28} if self.small else {}
        )

    @property
    def fewer(self):
        return {"clients": 2, "data.shots": 20} if self.small else {}

    def method(self, name):
        quick = {"label-free.probe-epochs": 1, "label-free.fine-tune-epochs": 1}
        return self.timed(self.run(None, {"method": name, "rounds": 2, "clients": 4} | quick))

    def yardstick(self, extra):
        return self.timed(self.run("yardstick", self.yardstick_data | extra))

    def cifar10(self, extra):
        return self.timed(self.run("cifar10", self.cifar_data | extra))

    def resume(self):
        settings = {"method": "fedproto", "clients": 4}
        whole, parts = (self.run(None, settings | {"rounds": n}) for n in (4, 2))
        fedsap_app.resume(parts.path, {"rounds": 4}, quiet=True)
        ours, theirs = (
            run.read_metrics()[-1]["train"]["loss/cross_entropy"] for run in (parts, whole)
        )
        check(
            abs(ours - theirs) < 0.02 * theirs, f"the loss is {ours}, and {theirs} without a stop"
        )
        return self.timed(parts)

    def encoder(self, precision):
        """FedLDA. The encoder is busy for the time between its first and last kernel of a batch."""
        settings, spans = self.photos | {"model.precision": precision}, []
        with self.noting_batches(spans):
            run = self.run("own-images", settings)
        seconds = spans[-1][1] - min(span[0] for span in spans)
        files, weights = (
            sorted(settings["data.source"].rglob("*.jpg")),
            locate_weights(run.settings().model.name[0], settings["model.weights"]),
        )
        model = run.path / "clients/site0"
        found = fedsap_app.Classifier(model, "head", self.device).evaluate(
            model / "images.csv", "test"
        )
        reported = run.read_summary()["per_client"]["site0"]["accuracy"]["head"]
        check(
            abs(found.accuracy - reported) < 0.02, f"it predicts {found.accuracy}, not {reported}"
        )
        figures = {
            "seconds": seconds,
            "plain": plain.encoding(run.path, files, weights, self.device),
        }
        if self.device == "cuda":
            figures["busy"] = (
                sum(begin.elapsed_time(end) for *_, begin, end in spans) / 1000 / seconds
            )
        return figures

    @contextlib.contextmanager
    def noting_batches(self, spans):
        forward, lock = Front.forward, threading.Lock()

        def mark():
            return (
                torch.cuda.current_stream().record_event(torch.cuda.Event(True))
                if self.device == "cuda"
                else None
            )

        def noted(front, images):
            started, begin = time.perf_counter(), mark()
            outputs, end = forward(front, images), mark()
            with lock:
                spans.append((started, time.perf_counter(), begin, end))
            return outputs

        Front.forward = noted
        try:
            yield
        finally:
            Front.forward = forward

    def adapters(self, extra):
        run = self.run("own-images-tuned", self.photos | {"rounds": 10, "eval-every": 99} | extra)
        return self.timed(run, slice(6, 7))

    def real_node(self):
        with Testbed(self.root / "bed", ("a",)) as bed:
            settings = bed.site("a") / "site.yaml"
            settings.write_text(
                settings.read_text().replace("device: auto", f"device: {self.device}")
            )
            bed.set_policy("a", {"classes": "*", "single-uploads": True})
            bed.start()
            command = [
                *FEDSAP,
                "run",
                "clients=1",
                "rounds=3",
                "report=false",
                "alone=false",
                "--out",
                "run",
            ]
            check(
                not bed.operate("run", *command, "--superlink", "federation").wait(150),
                bed.log("run"),
            )
        run = RunFolder(bed.server / "run")
        self.check_device(run)
        (run.path / "state").mkdir()
        (run.path / "state/0").symlink_to(bed.site("a") / "state" / run.progress().experiment)
        return self.timed(run)

    def all(self):
        """The most telling first. A step fails if a fast path was given up in it."""
        yield "yardstick, plain steps", lambda: self.yardstick(PLAIN)
        yield "yardstick", lambda: self.yardstick({})
        yield "cifar10, plain steps", lambda: self.cifar10(PLAIN)
        yield "cifar10", lambda: self.cifar10({})
        yield "encoder, fedlda", lambda: self.encoder("float32")
        yield "adapters, fedsap-tuned", lambda: self.adapters({})
        yield "resume", self.resume
        yield "Ray, shared GPUs", lambda: self.yardstick({"engine": "ray"})
        yield "a real node", self.real_node
        for name in METHODS:
            if not (traits_of(name).closed_form or traits_of(name).tunes_encoder):
                yield name, lambda name=name: self.method(name)
        yield "encoder, bf16", lambda: self.encoder("bf16")
        yield "adapters, bf16", lambda: self.adapters(BF16)
        yield "yardstick, graphs alone", lambda: self.yardstick({"together": 1})
        yield "yardstick, bf16", lambda: self.yardstick(BF16)
        yield "cifar10, bf16", lambda: self.cifar10(BF16)


def main():
    parser = arguments(__doc__)
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--small", action="store_true", help="two clients, and few small photos")
    parser.add_argument("--minutes", type=float, default=9, help="no step starts after that")
    options, started = parser.parse_args(), time.monotonic()
    try:
        is_gpu = choose_device(options.device).type == "cuda"
    except fedsap_app.InputError as error:
        raise SystemExit(f"Error: {error}") from None
    hardware = torch.cuda.get_device_name() if is_gpu else platform.machine()
    software = f"torch {torch.__version__}, FedSAP {version()}"
    results = {"machine": f"{hardware}, {count_cores()} cores, {software}"}
    print(results["machine"], f"{'':26}{'seconds':>9}{'plain':>9}{'times':>7}", sep="\n")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FEDSAP_CACHE"] = f"{scratch}/cache"
        for name, step in Steps(Path(scratch), options.device, options.small).all():
            try:
                check(time.monotonic() - started < 60 * options.minutes, "the time was up")
                found = results[name] = {key: round(value, 4) for key, value in step().items()}
                ours, theirs = found["seconds"], found["plain"]
                rest = "".join(
                    f"  {key} {found[key]:.0%}" for key in ("accuracy", "busy") if key in found
                )
                print(f"{name:26}{ours:9.3f}{theirs:9.3f}{theirs / ours:7.1f}{rest}", flush=True)
            except (Exception, SystemExit) as error:
                results[name] = f"FAILED: {error}"
                print(f"{name:26}FAILED\n{traceback.format_exc(limit=-4)}", flush=True)
    if is_gpu and not options.small:
        record("gpu", results, quiet=True)
    failed = [name for name, found in results.items() if str(found).startswith("FAILED")]
    print(
        f"{(time.monotonic() - started) / 60:.1f} minutes. Failed: {', '.join(failed) or 'none'}."
    )
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
