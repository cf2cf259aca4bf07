"""The round loop: it enrols the clients, calls the Strategy, waits, checkpoints and reports."""

import json
import shlex
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import count
from statistics import fmean
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from fedsap_app.common.errors import InputError, RunError, listing
from fedsap_app.common.files import write_atomically
from fedsap_app.common.tensors import Tensors, load_tensors
from fedsap_app.protocol.checks import Rejected
from fedsap_app.protocol.events import RoundScored, emit, say, warn
from fedsap_app.protocol.messages import also_evaluate, payload_bytes, to_record
from fedsap_app.protocol.pace import Pace
from fedsap_app.runs.checkpoints import Checkpoints
from fedsap_app.runs.closing import round_detail
from fedsap_app.runs.progress import Progress
from fedsap_app.runs.summary import mean_scores, pooled_accuracy, summarise
from fedsap_app.server import announce
from fedsap_app.server.conditions import Conditions
from fedsap_app.server.exchange import Exchange, Traffic
from fedsap_app.server.names import admitted_keys, removed_names, server_folder
from fedsap_app.server.removal import warn_of_traces
from fedsap_app.server.roster import Roster
from fedsap_app.server.score_counts import ScoreCounts
from fedsap_app.server.secure_round import SecureRound
from fedsap_app.server.speed import OwnWorkers, SpeedPlan
from fedsap_app.server.strategy import BaseStrategy

RESTART_SECONDS = 90.0
LONE_SITE = (
    "Start a new run that waits for more with clients=N. For one site, set clients=1, which needs "
    "`single-uploads: true` in its policy."
)
EvaluateFn = Callable[[int, ArrayRecord], MetricRecord | None]


class _SitesChanged(Exception):
    pass


@dataclass
class Driver:
    """A message to a real site takes seconds, so each round has one exchange only: the
    messages that evaluate round t − 1 travel with those that train round t."""

    strategy: BaseStrategy
    grid: Grid
    train_config: ConfigRecord
    evaluate_config: ConfigRecord
    evaluate_fn: EvaluateFn | None
    result: Result = field(default_factory=Result)
    conditions: Conditions = field(default_factory=Conditions)
    pending: dict[str, Any] = field(default_factory=dict)  # As in `Progress`.

    def run(self, initial_arrays: ArrayRecord) -> Result:
        folder = self.strategy.folder
        announce.folder(folder.path)
        self.checkpoints = Checkpoints(folder)
        with folder.locked(), closing(self.checkpoints), ExitStack() as self.boards:
            while not self._run_from_checkpoint(initial_arrays):
                self.checkpoints.wait()
        announce.folder(folder.path)
        return self.result

    def _run_from_checkpoint(self, initial_arrays: ArrayRecord) -> bool:
        """False if a site is removed on the way, or becomes another node by renewing its key."""
        self.keys = admitted_keys()
        roster, strategy = self._open(initial_arrays), self.strategy
        rounds, first = strategy.settings.num_rounds, strategy.progress.round + 1
        started = time.monotonic()
        try:
            for server_round in range(first, rounds + 1):
                roster.refresh()
                detail = self._round(server_round)
                pace = (time.monotonic() - started) / (server_round - first + 1)
                announce.round_done(server_round, rounds, pace * (rounds - server_round), detail)
            roster.refresh()
            self._count_scores()
            self._close()
        except _SitesChanged:
            return False
        return True

    def _removed(self) -> list[str]:
        return sorted(removed_names() & self.strategy.progress.members.keys())

    def _stop_if_sites_changed(self) -> None:
        if self._removed():
            raise _SitesChanged
        for name, key in admitted_keys().items():
            if self.keys.setdefault(name, key) != key and name in self.strategy.nodes:
                say(f"{name} has a new key. Waiting for it to return with that.")
                raise _SitesChanged

    def _round(self, server_round: int) -> str:
        strategy, progress, started = self.strategy, self.strategy.progress, time.perf_counter()
        traffic = (self._secure_sum if strategy.masks_uploads else self._attempt)(server_round)
        evaluated = self._record_evaluation(server_round - 1, traffic.replies)
        self.checkpoints.wait()  # The last round's, which was written meanwhile.
        self.result.arrays, metrics = strategy.aggregate_train(server_round, traffic.replies)
        self.result.train_metrics_clientapp[server_round] = metrics
        if self.evaluate_fn and (central := self.evaluate_fn(server_round, self.result.arrays)):
            self.result.evaluate_metrics_serverapp[server_round] = central
        self.pending = {
            "round": server_round,
            "seconds": time.perf_counter() - started,
            "bytes": traffic.sent,
            "bytes_so_far": {way: self._sent_so_far[way] + n for way, n in traffic.sent.items()},
            "loss_weights": strategy.loss_weights(server_round),
            "train": dict(metrics),
            "left_out": traffic.left_out,
        }
        waited, settings = time.monotonic() - self.checkpoints.saved_at, strategy.settings
        is_due = waited >= self.speed.checkpoint_seconds or server_round == settings.num_rounds
        if is_due or not progress.mode.fixed_clients:
            self._save()
        self.pending["seconds"] = time.perf_counter() - started
        return round_detail(self.pending, dict(evaluated), progress.shows_rules(settings))

    def _attempt(self, server_round: int) -> Traffic:
        strategy, messages = self.strategy, self._evaluation_messages(server_round - 1)
        training = self._by_node(strategy.configure_train, server_round, self.train_config)
        for node in training.keys() & messages.keys():
            also_evaluate(training[node])
            del messages[node]
        cohort = strategy.cohort(server_round)
        if strategy.masks_uploads and cohort and not training:
            text = f"Round {server_round} has under two sites to send, and a secure sum needs two."
            if not (strategy.closed_form and strategy.heard):
                is_lone = len(strategy.progress.learners) == 1
                raise RunError(f"{text}\n{LONE_SITE if is_lone else self._how_to_resume()}")
            warn(f"{text} Left out: {listing(cohort)}.")
            cohort = []
        stage, messages = f"round {server_round}", training | messages
        if bound := self.conditions.bound:
            return self._exchange(stage, messages, sorted(bound), needed=len(bound))
        return self._exchange(stage, messages, cohort)

    def _secure_sum(self, server_round: int) -> Traffic:
        if not self.strategy.progress.mode.fixed_clients:
            self.checkpoints.wait()  # A resume must not go back past a total that has been read.
        secure = SecureRound(
            self.strategy, self.conditions, self.grid, server_round, self._how_to_resume()
        )
        return secure.run(lambda: self._attempt(server_round), self._stop_if_sites_changed)

    def _count_scores(self) -> None:
        """For an operating point, and to show a site how well the classes that it lacks are named.

        With fewer than two sites to ask, each goes by its own.
        """
        strategy, progress, settings = self.strategy, self.strategy.progress, self.strategy.settings
        names, counts = strategy.heard, ScoreCounts(strategy)
        is_masked = bool(settings.privacy.secure_sum)
        is_due = settings.pools_score_counts(strategy) and progress.score_counts is None
        if not settings.target.level:
            names = [name for name in names if name in strategy.nodes]
            is_due &= progress.has_named_sites(settings) and progress.has_partial_sites
            is_due &= len(progress.members) > 1
        if not is_due or len(names) < 1 + is_masked:
            return

        def attempt() -> Traffic:
            asked = sorted(self.conditions.bound or names)
            messages = strategy.configure_counting(asked, self.result.arrays)
            if is_masked and len(messages) < 2:
                text = "The counts of scores are a secure sum, which needs two sites."
                raise RunError(f"{text}\n{self._how_to_resume()}")
            by_node = {message.metadata.dst_node_id: message for message in messages}
            needed, stage = len(self.conditions.bound or ()), "the counting of scores"
            return self._exchange(stage, by_node, asked, needed=needed, read=counts.check_reply)

        self.checkpoints.wait()
        secure = SecureRound(
            strategy, self.conditions, self.grid, progress.round, self._how_to_resume(), names
        )
        traffic = secure.run(attempt, self._stop_if_sites_changed) if is_masked else attempt()
        strategy.take_counts(counts.total(traffic.replies))
        sent = self._sent_so_far
        self.pending["bytes_so_far"] = {way: n + traffic.sent[way] for way, n in sent.items()}
        self._save()

    def _evaluation_messages(self, done: int) -> dict[int, Message]:
        self.conditions.durable = self.checkpoints.durable
        return self._by_node(self.strategy.configure_evaluate, done, self.evaluate_config)

    def _by_node(
        self, configure: Callable[..., list[Message]], server_round: int, config: ConfigRecord
    ) -> dict[int, Message]:
        messages = configure(server_round, self.result.arrays, config, self.grid)
        return {message.metadata.dst_node_id: message for message in messages}

    def _exchange(
        self,
        stage: str,
        messages: dict[int, Message],
        required: list[str],
        grace: float = 0,
        needed: int = 0,
        read: Callable[[int, Message], Message] | None = None,
    ) -> Traffic:
        """Send the messages, and stop the run unless a quorum of `required` answers.

        For `grace` seconds, a quorum is no reason to go on without a node that was lost.
        """
        strategy = self.strategy
        settings, nodes, mode = strategy.settings, strategy.nodes, strategy.progress.mode
        voters = {nodes[name] for name in required if nodes.get(name) in messages}
        needed, all_until = (
            needed or settings.replies_needed(len(required)),
            time.monotonic() + grace,
        )

        def tell_waiting(awaited: set[int]) -> None:
            if not mode.fixed_clients:
                announce.waiting(stage, [name for name, node in nodes.items() if node in awaited])

        def is_enough(answered: set[int]) -> bool:
            self._stop_if_sites_changed()
            least = len(voters) if time.monotonic() < all_until else needed
            return mode.fixed_clients or len(answered & voters) >= least

        self._stop_if_sites_changed()
        exchange = Exchange(self.grid, messages, read or strategy.check_reply, tell_waiting)
        exchange.run(settings.deadline or mode.deadline, is_enough, mode.poll_seconds)
        self._stop_if_sites_changed()
        failures = {n: Rejected("it is offline") for n in required if nodes.get(n) not in messages}
        failures |= {n: exchange.failures[i] for n, i in nodes.items() if i in exchange.failures}
        for name, why in failures.items():
            if mode.fixed_clients and name in self.conditions.absent:
                continue
            if mode.fixed_clients and not why.diverged and settings.deadline is None:
                kind = InputError if why.bad_input else RunError
                raise kind(f"Client {name} failed in {stage}: {why}\n{self._how_to_resume()}")
            warn(f"Left {name} out of {stage}: {why}")
        if (answered := len(voters & set(exchange.results))) < needed:
            missing = [name for name in required if name in failures]
            hopeless = mode.fixed_clients and all(failures[name].diverged for name in missing)
            raise RunError(
                f"{stage.capitalize()} has usable replies from {answered} of {len(required)}, and "
                f"its quorum is {needed}. Missing: {listing(missing)}. For {missing[0]}, "
                f"{str(failures[missing[0]]).rstrip('.')}."
                + ("" if hopeless else f"\n{self._how_to_resume()}")
            )
        replies = list(exchange.results.values())
        ways = {"up": replies, "down": list(messages.values())}
        sent = {way: sum(map(payload_bytes, each)) for way, each in ways.items()}
        return Traffic(replies, {name: str(why) for name, why in failures.items()}, sent)

    def _record_evaluation(self, done: int, replies: list[Message]) -> MetricRecord:
        """Complete that round's line in metrics.jsonl."""
        strategy = self.strategy
        metrics, scores = strategy.aggregate_evaluate(done, replies), strategy.scores.values()
        if scores:
            self.result.evaluate_metrics_clientapp[done] = metrics
        if done:
            row = self.pending | (mean_scores(scores) if scores else {})
            row["evaluated"] = len(scores)
            if shapes := [s.silhouette for s in scores if s.silhouette is not None]:
                row["silhouette"] = fmean(shapes)
            if strategy.settings.evaluates_sampled(done):
                row["sampled"] = pooled_accuracy(strategy.sampled_scores)
            strategy.folder.append_scores(done, strategy.scores)
            strategy.folder.append_metrics(row)
            self.show_on_board(row)
            emit(RoundScored.of(row))
        return metrics

    def _open(self, initial_arrays: ArrayRecord) -> Roster:
        strategy, folder, saved = self.strategy, self.strategy.folder, self._restore()
        if removed := self._removed() + strategy.progress.removed[strategy.progress.purged :]:
            saved = strategy.remove_sites(saved, removed)
        if removed and saved is None:
            folder.open_sum.unlink(missing_ok=True)
        warn_of_traces(strategy.progress)
        roster = Roster(self.grid, strategy.request(), strategy.progress)
        roster.assemble()
        announce.few_rounds(strategy.settings)
        self.conditions, self.pending = Conditions(), dict(strategy.progress.pending)
        self._choose_speed(roster.nodes)
        strategy.begin(roster.nodes, initial_arrays, saved, self.conditions)
        folder.save_settings(strategy.settings)
        if saved is None or removed:
            self._save()
            self.checkpoints.wait()
        folder.drop_metrics_from(strategy.progress.round)
        if (lost := strategy.progress.round - 1 - len(folder.read_metrics())) > 0:
            warn(f"{folder.metrics} has lost {lost} rounds, which the curves will lack.")
        if strategy.progress.round < strategy.settings.num_rounds:
            folder.summary.unlink(missing_ok=True)  # It would describe a shorter run.
            if not strategy.settings.report and (page := folder.path / "report.html").exists():
                page.replace(page.with_stem(f"report-after-{strategy.progress.round}-rounds"))
        self._open_board()
        self.result.arrays = to_record(strategy.broadcast(strategy.state))
        strategy.summary()
        return roster

    def _open_board(self) -> None:
        folder, self.show_on_board = self.strategy.folder, lambda row: None
        self.boards.close()
        if self.strategy.settings.tensorboard:
            from fedsap_app.report.board import BOARD, Board

            board = Board(folder.path / BOARD / folder.path.name, folder.read_metrics())
            self.show_on_board = self.boards.enter_context(closing(board)).add

    def _choose_speed(self, nodes: dict[str, int]) -> None:
        strategy, grid = self.strategy, self.grid
        settings, members = strategy.settings, strategy.progress.members
        self.speed = SpeedPlan(checkpoint_seconds=settings.checkpoint_seconds or 0)
        if not (strategy.progress.mode.clients_in_run_folder and isinstance(grid, OwnWorkers)):
            return
        self.speed = SpeedPlan.choose(
            settings, list(members.values()), strategy.stackable and strategy.task.is_exclusive
        )
        grid.together = self.conditions.together = self.speed.together
        if self.speed.together > 1:
            say(f"Up to {self.speed.together} clients train together, as one network.")
        elif (settings.together or 1) > 1:
            say(f"{settings.method} with {listing(settings.model.name)} cannot train together.")
        if self.speed.holds_snapshots:
            grid.pin({nodes[name]: strategy.size_of(m) for name, m in members.items()})
            self.conditions.holds_snapshots = True
            self.checkpoints.write_snapshots = grid.write_snapshots

    @property
    def _sent_so_far(self) -> dict[str, int]:
        return dict(self.pending.get("bytes_so_far", {"up": 0, "down": 0}))

    @property
    def _record(self) -> Progress:
        """The Strategy's progress, with what only this loop knows."""
        own = {"pending": self.pending, "settings": self.strategy.settings}
        return self.strategy.progress.model_copy(update=own)

    def _save(self) -> None:
        self.checkpoints.save(self._record, self.strategy.state)

    def _restore(self) -> Tensors | None:
        strategy, folder = self.strategy, self.strategy.folder
        if (saved := folder.progress()) is None:
            return None
        strategy.continue_from(saved)
        self.checkpoints.durable = dict(saved.snapshots)
        say(f"Resuming after round {saved.round}.")
        return load_tensors(folder.checkpoint, needs_checksum=False)  # Checked with `saved`.

    def _close(self) -> None:
        strategy, folder = self.strategy, self.strategy.folder
        settings, progress = strategy.settings, strategy.progress
        self.checkpoints.wait()
        messages = self._evaluation_messages(progress.round)
        grace = RESTART_SECONDS if server_folder() else 0  # A site that is left out gets no model.
        pace, done = Pace("Writing the models", "sites"), count(1)

        def read(node: int, reply: Message) -> Message:
            pace(min(next(done), len(messages)), len(messages))
            return strategy.check_reply(node, reply)

        traffic = self._exchange(
            "the evaluation", messages, list(progress.members), grace, read=read
        )
        self._record_evaluation(progress.round, traffic.replies)
        rows, closing_bytes = folder.read_metrics(), traffic.sent["down"]
        summary = summarise(settings, self._record, strategy.scores, rows, closing_bytes)
        summary["findings"] = strategy.conclude(strategy.state)
        write_atomically(folder.summary, json.dumps(summary, indent=1) + "\n")
        announce.results(summary, strategy, self._how_to_resume())
        warn_of_traces(progress)
        if settings.report:
            from fedsap_app.report.page import write_report

            say(f"Report             {write_report(folder.path)}")

    def _how_to_resume(self) -> str:
        progress, path = self.strategy.progress, self.strategy.folder.path
        link = "" if progress.mode.clients_in_run_folder else " --superlink CONNECTION"
        return (
            f"The checkpoint holds {progress.round} rounds. Continue with: "
            f"fedsap resume {shlex.quote(str(path))}{link}"
        )
