"""The one round loop: enrol, exchange, aggregate, checkpoint, and close."""

import json
import shlex
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from fedsap_app.common.errors import InputError, RunError, listing
from fedsap_app.common.files import write_atomically
from fedsap_app.common.seeds import derive
from fedsap_app.common.tensors import load_tensors
from fedsap_app.config.methods import METHODS
from fedsap_app.protocol.checks import Rejected
from fedsap_app.protocol.events import FOLDER, say, say_round, warn
from fedsap_app.protocol.messages import payload_bytes, to_record, to_tensors
from fedsap_app.runs.checkpoints import Checkpoints
from fedsap_app.runs.closing import closing_table, round_detail
from fedsap_app.runs.summary import mean_scores, pooled_accuracy, summarise
from fedsap_app.server.exchange import DEPLOYED_DEADLINE, Exchange, poll_seconds
from fedsap_app.server.roster import Roster

if TYPE_CHECKING:
    from fedsap_app.server.strategy import Method


@dataclass(frozen=True)
class Traffic:
    replies: list[Message]
    left_out: dict[str, str]
    up: int
    down: int


@dataclass
class Rounds:
    method: "Method"
    grid: Grid
    train_config: ConfigRecord
    evaluate_config: ConfigRecord
    evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None
    result: Result = field(default_factory=Result)

    def run(self, initial_arrays: ArrayRecord) -> Result:
        method, folder = self.method, self.method.folder
        torch.set_num_threads(method.settings.num_threads)
        if not method.resume:
            folder.create(method.settings)
        say(f"{FOLDER}{folder.path}")
        self.checkpoints = Checkpoints(folder)
        with folder.locked(), closing(self.checkpoints):
            roster = self._open(initial_arrays)
            rounds, first = method.settings.num_rounds, method.progress.round + 1
            started = time.monotonic()
            for server_round in range(first, rounds + 1):
                roster.refresh()
                detail = self._round(server_round)
                pace = (time.monotonic() - started) / (server_round - first + 1)
                say_round(server_round, rounds, pace * (rounds - server_round), detail)
            roster.refresh()
            self._close()
        return self.result

    def _open(self, initial_arrays: ArrayRecord) -> Roster:
        method, folder = self.method, self.method.folder
        if saved := folder.progress():
            method.progress, method.state = saved, load_tensors(folder.checkpoint)
            self.checkpoints.durable = dict(saved.snapshots)
            say(f"Resuming after round {saved.round}.")
        roster = Roster(self.grid, method.request(), method.progress)
        method.nodes = roster.nodes
        roster.assemble()
        self._settle_defaults()
        if saved is None:
            torch.default_generator.manual_seed(derive(method.settings.seed, "server", 0))
            method.state = method.initial_state() | to_tensors(initial_arrays)
            self.checkpoints.save(method.progress, method.state)
            self.checkpoints.wait()
        folder.save_settings(method.settings)
        folder.drop_metrics_from(method.progress.round)
        if method.progress.round < method.settings.num_rounds:
            folder.summary.unlink(missing_ok=True)  # It would describe a shorter run.
        self.result.arrays = to_record(method.broadcast(method.state))
        method.summary()
        self._mention_unlabelled()
        return roster

    def _mention_unlabelled(self) -> None:
        settings, members = self.method.settings, self.method.progress.members.values()
        if not (images := sum(member.unlabelled_images for member in members)):
            return
        if settings.info.pseudo_labels and not settings.semi.weight:
            say(f"semi.weight=0 leaves the {images} unlabelled images unused.")
        elif settings.info.pseudo_labels:
            say(f"{images} unlabelled images get pseudo-labels after round {settings.semi.start}.")
        elif not settings.info.label_free and settings.method in METHODS:
            say(f"{settings.method} does not use the {images} unlabelled images; fedsap would.")

    def _settle_defaults(self) -> None:
        """Fill in the settings whose default depends on who enrolled."""
        settings, progress = self.method.settings, self.method.progress
        defaults: dict[str, Any] = {"clients": len(progress.members)} if progress.simulated else {}
        if settings.alone is None:
            wanted = self._has_real_sites() or settings.model.is_frozen
            defaults["alone"] = (
                wanted and settings.method != "local" and not settings.info.label_free
            )
        self.method.settings = settings.model_copy(update=defaults)

    def _has_real_sites(self) -> bool:
        method = self.method
        return not method.progress.simulated or method.settings.data.partition in (
            "natural",
            "auto",
        )

    def _round(self, server_round: int) -> str:
        method, started = self.method, time.perf_counter()
        traffic = self._exchange(server_round, method.cohort(server_round))
        evaluated = self._record_evaluation(server_round - 1, traffic)
        self.checkpoints.wait()  # The last round's, which was written meanwhile.
        self.result.arrays, metrics = method.aggregate_train(server_round, traffic.replies)
        self.result.train_metrics_clientapp[server_round] = metrics
        if self.evaluate_fn and (central := self.evaluate_fn(server_round, self.result.arrays)):
            self.result.evaluate_metrics_serverapp[server_round] = central
        method.progress.round = server_round
        method.progress.pending = {
            "round": server_round,
            "seconds": time.perf_counter() - started,
            "bytes": {"up": traffic.up, "down": traffic.down},
            "loss_weights": method.loss_weights(server_round),
            "train": dict(metrics),
            "left_out": traffic.left_out,
        }
        self.checkpoints.save(method.progress, method.state)
        method.progress.pending["seconds"] = time.perf_counter() - started
        return round_detail(method.progress.pending, dict(evaluated))

    def _close(self) -> None:
        method, folder = self.method, self.method.folder
        last = method.progress.round
        self.checkpoints.wait()
        traffic = self._exchange(last + 1, list(method.progress.members))
        self._record_evaluation(last, traffic)
        rows = folder.read_metrics()
        summary = summarise(method.settings, method.progress, method.scores, rows, traffic.down)
        summary["findings"] = method.conclude(method.state)
        write_atomically(folder.summary, json.dumps(summary, indent=1) + "\n")
        if undelivered := summary["not_evaluated"]:
            warn(f"No model was written at {listing(undelivered)}. {self._how_to_resume()}")
        unheard = [
            name for name in method.progress.members if name not in method.progress.snapshots
        ]
        if unheard:
            warn(f"Took part in no round: {listing(unheard)}. Resuming with more rounds lets them.")
        for line in ["", *closing_table(summary, self._has_real_sites())]:
            say(line)
        if method.settings.report:
            from fedsap_app.report.page import write_report

            say(f"Report             {write_report(folder.path)}")
        else:
            (folder.path / "report.html").unlink(missing_ok=True)  # It would show a shorter run.
        say(f"{FOLDER}{folder.path}")

    def _exchange(self, server_round: int, required: list[str]) -> Traffic:
        """Send the round's messages, and stop the run unless a quorum of `required` answers."""
        method, arrays = self.method, self.result.arrays
        settings, simulated = method.settings, method.progress.simulated
        method.durable = self.checkpoints.durable
        messages = [
            *method.configure_train(server_round, arrays, self.train_config, self.grid),
            *method.configure_evaluate(server_round, arrays, self.evaluate_config, self.grid),
        ]
        voters = {method.nodes[name] for name in required if name in method.nodes}
        needed = settings.replies_needed(len(required))
        by_node = {message.metadata.dst_node_id: message for message in messages}
        exchange = Exchange(self.grid, by_node, method.accept)
        exchange.run(
            settings.deadline or (None if simulated else DEPLOYED_DEADLINE),
            # A simulated node does not come back, so there is nothing to wait for.
            lambda answered: simulated or len(answered & voters) >= needed,
            poll_seconds(simulated),
        )
        failures = {
            name: Rejected("it is offline") for name in required if name not in method.nodes
        }
        failures |= {
            n: exchange.failures[i] for n, i in method.nodes.items() if i in exchange.failures
        }
        stage = f"round {server_round}" if server_round <= settings.num_rounds else "the evaluation"
        # In a simulation any failure but divergence is a fault that would bias the results.
        for name, why in failures.items():
            if simulated and not why.diverged and settings.deadline is None:
                kind = InputError if why.bad_input else RunError
                raise kind(f"Client {name} failed in {stage}: {why}\n{self._how_to_resume()}")
            warn(f"Left {name} out of {stage}: {why}")
        if (answered := len(voters & set(exchange.results))) < needed:
            missing = [name for name in required if name in failures]
            hopeless = simulated and all(failures[name].diverged for name in missing)
            raise RunError(
                f"{stage.capitalize()} has usable replies from {answered} of {len(required)}, and "
                f"its quorum is {needed}. Missing: {listing(missing)}. For {missing[0]}, "
                f"{str(failures[missing[0]]).rstrip('.')}."
                + ("" if hopeless else f"\n{self._how_to_resume()}")
            )
        replies = list(exchange.results.values())
        return Traffic(
            replies,
            {name: str(why) for name, why in failures.items()},
            up=sum(map(payload_bytes, replies)),
            down=sum(map(payload_bytes, messages)),
        )

    def _record_evaluation(self, evaluated_round: int, traffic: Traffic) -> MetricRecord:
        """Complete the previous round's line in metrics.jsonl."""
        method = self.method
        metrics = method.aggregate_evaluate(evaluated_round, traffic.replies)
        if method.scores:
            self.result.evaluate_metrics_clientapp[evaluated_round] = metrics
        if evaluated_round:
            scores = mean_scores(method.scores.values()) if method.scores else {}
            row = method.progress.pending | scores | {"evaluated": len(method.scores)}
            if shapes := [s.silhouette for s in method.scores.values() if s.silhouette is not None]:
                row["silhouette"] = fmean(shapes)
            if method.settings.evaluates_sampled(evaluated_round):
                row["sampled"] = pooled_accuracy(method.sampled_scores)
            method.folder.append_metrics(row)
        return metrics

    def _how_to_resume(self) -> str:
        method = self.method
        link = "" if method.progress.simulated else " --superlink CONNECTION"
        return (
            f"The checkpoint holds {method.progress.round} rounds. Continue with: "
            f"fedsap resume {shlex.quote(str(method.folder.path))}{link}"
        )
