"""The round loop: it enrols the clients, calls the Strategy, waits, checkpoints and reports."""

import json
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from operator import is_not
from pathlib import Path
from statistics import fmean

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from fedsap_app.common.errors import RunError, listing
from fedsap_app.common.events import ProgressMeter, RoundScored, emit, say, warn
from fedsap_app.common.files import flush, write_atomically
from fedsap_app.common.tensors import Tensors, load_tensors, save_tensors
from fedsap_app.federation.messages import merged, to_record
from fedsap_app.federation.server import announce
from fedsap_app.federation.server.dispatcher import counts_form, keep_counts
from fedsap_app.federation.server.membership import removed_names, server_folder, warn_of_traces
from fedsap_app.federation.server.quorum import Quorum, SitesChanged, Traffic
from fedsap_app.federation.server.roster import Roster
from fedsap_app.federation.server.secure_sum import SecureSum
from fedsap_app.federation.server.speed import OwnWorkers, SpeedPlan
from fedsap_app.federation.server.strategy import BaseStrategy, request_of, upload_form
from fedsap_app.report.board import board_of
from fedsap_app.results.folder import RunFolder, snapshot_path
from fedsap_app.results.progress import Profile, Progress
from fedsap_app.results.summary import mean_scores, pooled_accuracy, summarise
from fedsap_app.results.tables import round_detail

RESTART_SECONDS = 90.0
LONE_SITE = (
    "Start a new run that waits for more with clients=N. For one site, set clients=1, which needs "
    "`single-uploads: true` in its policy."
)
EvaluateFn = Callable[[int, ArrayRecord], MetricRecord | None]


class Checkpoints:
    """Writes the server's checkpoint while the next round runs, one at a time.

    Its failure is raised by the next `wait` or `save`.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.durable: dict[str, str] = {}  # The snapshots that the checkpoint on disk names.
        self.saved_at = time.monotonic()
        # Where clients hold their snapshots in memory, this has them written.
        self.write_snapshots: Callable[[list[Path]], Callable[[], None]] = lambda _: lambda: None
        self._members: tuple[list[Profile], str] = [], '{"members":{}}'
        self._writer = ThreadPoolExecutor(1)
        self._writing: tuple[Future[None], dict[str, str]] | None = None

    def save(self, progress: Progress, state: Tensors) -> None:
        """Start writing a checkpoint. `state` must not change before `wait`."""
        self.wait()
        snapshots = dict(progress.snapshots)
        unflushed = [
            snapshot_path(self.folder.client_state(number), snapshots[name])
            for number, name in enumerate(progress.members if progress.is_simulated else ())
            if snapshots.get(name) != self.durable.get(name)
        ]
        written = self.write_snapshots(unflushed)
        write = self._writer.submit(self._write, written, unflushed, state, self._as_json(progress))
        self._writing = (write, snapshots)
        self.saved_at = time.monotonic()

    def _as_json(self, progress: Progress) -> str:
        """Serialise the progress, and reuse the text of the members.

        With thousands of clients, their profiles are most of it, and they seldom change.
        """
        members = list(progress.members.values())
        if len(members) != len(self._members[0]) or any(map(is_not, members, self._members[0])):
            self._members = members, progress.model_dump_json(include={"members"})
        return f"{self._members[1][:-1]},{progress.model_dump_json(exclude={'members'})[1:]}"

    def wait(self) -> None:
        if self._writing:
            (write, snapshots) = self._writing
            self._writing = None
            write.result()
            self.durable = snapshots

    def close(self) -> None:
        self._writer.shutdown()
        self.wait()

    def _write(
        self, written: Callable[[], None], unflushed: list[Path], state: Tensors, progress: str
    ) -> None:
        written()
        for path in unflushed:
            with suppress(FileNotFoundError):  # Its worker is on another machine.
                flush(path)
        save_tensors(self.folder.checkpoint, state, progress=progress)


@dataclass
class Driver:
    """Runs the rounds.

    A message to a real site takes seconds, so each round has one exchange only: the messages that
    evaluate round t − 1 travel with those that train round t.
    """

    strategy: BaseStrategy
    grid: Grid
    train_config: ConfigRecord
    evaluate_config: ConfigRecord
    evaluate_fn: EvaluateFn | None
    result: Result = field(default_factory=Result)

    def run(self, initial_arrays: ArrayRecord) -> Result:
        folder = self.strategy.folder
        announce.folder(folder.path)
        self.checkpoints = Checkpoints(folder)
        with folder.locked(), closing(self.checkpoints):
            while True:
                try:
                    self._run_from_checkpoint(initial_arrays)
                    break
                except SitesChanged:
                    self.checkpoints.wait()
        announce.folder(folder.path)
        return self.result

    def _run_from_checkpoint(self, initial_arrays: ArrayRecord) -> None:
        strategy = self.strategy
        self.quorum = Quorum(strategy, self.grid)
        roster = self._open(initial_arrays)
        rounds = strategy.settings.num_rounds
        first = strategy.progress.round + 1
        started = time.monotonic()
        with board_of(strategy.folder, strategy.settings) as self.show_on_board:
            for server_round in range(first, rounds + 1):
                roster.refresh()
                detail = self._round(server_round)
                pace = (time.monotonic() - started) / (server_round - first + 1)
                announce.round_done(server_round, rounds, pace * (rounds - server_round), detail)
            roster.refresh()
            self._count_scores()
            self._close()

    def _open(self, initial_arrays: ArrayRecord) -> Roster:
        """Load the checkpoint if there is one, enrol the clients, and let the Strategy begin."""
        strategy = self.strategy
        folder = self.strategy.folder
        state = None
        removed = []
        if saved := folder.progress():
            removed = sorted(removed_names() & saved.members.keys()) + saved.removed[saved.purged :]
            say(f"Resuming after round {saved.round}.")
            strategy.continue_from(saved, removed)
            self.checkpoints.durable = dict(saved.snapshots)
            if removed and not strategy.progress.round:  # The run starts over.
                folder.open_sum.unlink(missing_ok=True)
            else:
                state = load_tensors(folder.checkpoint, needs_checksum=False)  # `saved` checked it.
        warn_of_traces(strategy.progress)
        roster = Roster(self.grid, request_of(strategy), strategy.progress)
        roster.assemble()
        announce.few_rounds(strategy.settings)
        strategy.begin(roster.nodes, initial_arrays, state, removed, self._speed_up(roster.nodes))
        self.pending = dict(strategy.progress.pending)  # The last round's line of metrics.
        folder.save_settings(strategy.settings)
        if state is None or removed:
            self._save()
            self.checkpoints.wait()
        if lost := folder.rewind(strategy.progress.round, strategy.settings):
            warn(f"{folder.metrics} has lost {lost} rounds, which the curves will lack.")
        self.result.arrays = to_record(strategy.broadcast(strategy.state))
        strategy.summary()
        return roster

    def _speed_up(self, nodes: dict[str, int]) -> SpeedPlan | None:
        """On a Grid of ours, choose who trains together, and where snapshots are kept."""
        strategy = self.strategy
        grid = self.grid
        settings = strategy.settings
        members = strategy.progress.members
        self.checkpoint_seconds = settings.checkpoint_seconds or 0
        if not (strategy.progress.is_simulated and isinstance(grid, OwnWorkers)):
            return None
        is_stackable = strategy.stackable and strategy.task.is_exclusive
        speed = SpeedPlan.choose(settings, list(members.values()), is_stackable, grid.stacks)
        grid.together = speed.together
        self.checkpoint_seconds = speed.checkpoint_seconds
        if speed.together > 1:
            say(f"Up to {speed.together} clients train together, as one network.")
        elif (settings.together or 1) > 1:
            say(f"{settings.method} with {listing(settings.model.name)} cannot train together.")
        if speed.holds_snapshots:
            grid.pin({nodes[name]: strategy.size_of(m) for name, m in members.items()})
            self.checkpoints.write_snapshots = grid.write_snapshots
        return speed

    def _round(self, server_round: int) -> str:
        """Run one round, and return what its line on the screen says."""
        strategy = self.strategy
        progress = self.strategy.progress
        settings = self.strategy.settings
        started = time.perf_counter()
        attempt = partial(self._ask_to_train, server_round)
        if upload_form(strategy).is_masked:
            if not progress.is_simulated:  # A resume must not go back past a total that was read.
                self.checkpoints.wait()
            secure_sum = SecureSum(self.quorum, server_round)
            traffic = secure_sum.run(strategy.cohort(server_round), attempt)
        else:
            traffic = attempt()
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
            "bytes_so_far": self._bytes_with(traffic),
            "loss_weights": strategy.loss_weights(server_round),
            "train": dict(metrics),
            "left_out": traffic.left_out,
        }
        is_due = time.monotonic() - self.checkpoints.saved_at >= self.checkpoint_seconds
        if is_due or server_round == settings.num_rounds or not progress.is_simulated:
            self._save()
        self.pending["seconds"] = time.perf_counter() - started
        return round_detail(self.pending, dict(evaluated), progress.shows_rules(settings))

    def _ask_to_train(self, server_round: int) -> Traffic:
        strategy = self.strategy
        progress = self.strategy.progress
        dispatcher = self.strategy.dispatcher
        evaluation = self._evaluation_messages(server_round - 1)
        training = strategy.configure_train(
            server_round, self.result.arrays, self.train_config, self.grid
        )
        cohort = strategy.cohort(server_round)
        if dispatcher.form.is_masked and cohort and not training:
            text = f"Round {server_round} has under two sites to send, and a secure sum needs two."
            if not (strategy.closed_form and progress.heard(strategy.part_rounds)):
                remedy = LONE_SITE if len(progress.learners) == 1 else self.quorum.how_to_resume
                raise RunError(f"{text}\n{remedy}")
            warn(f"{text} Left out: {listing(cohort)}.")
            cohort = []
        return self.quorum.ask(f"round {server_round}", merged(training, evaluation), cohort)

    def _evaluation_messages(self, done: int) -> list[Message]:
        strategy = self.strategy
        dispatcher = self.strategy.dispatcher
        dispatcher.durable = self.checkpoints.durable
        return strategy.configure_evaluate(
            done, self.result.arrays, self.evaluate_config, self.grid
        )

    def _record_evaluation(self, done: int, replies: list[Message]) -> MetricRecord:
        """Complete that round's line in metrics.jsonl."""
        strategy = self.strategy
        metrics = strategy.aggregate_evaluate(done, replies)
        scores = strategy.scores.values()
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

    def _count_scores(self) -> None:
        """Pool the sites' counts of held-out results. With too few sites, each goes by its own."""
        strategy = self.strategy
        progress = self.strategy.progress
        settings = self.strategy.settings
        dispatcher = strategy.dispatcher
        names = progress.heard(strategy.part_rounds)
        is_due = settings.pools_score_counts(strategy) and progress.score_counts is None
        if not settings.target.level:  # Then they only show how well others' classes are named.
            names = [name for name in names if name in dispatcher.nodes]
            is_due &= progress.has_named_sites(settings) and progress.has_partial_sites
            is_due &= len(progress.members) > 1
        if not is_due or len(names) < (2 if settings.privacy.secure_sum else 1):
            return
        form = counts_form(settings, progress.classes)

        def attempt() -> Traffic:
            task = dispatcher.new_task(progress.round + 1, count_scores=True)
            messages = dispatcher.ask_for_uploads(
                names, task, form, self.result.arrays, ConfigRecord()
            )
            if form.is_masked and not messages:
                text = "The counts of scores are a secure sum, which needs two sites."
                raise RunError(f"{text}\n{self.quorum.how_to_resume}")
            return self.quorum.ask("the counting of scores", messages, sorted(names))

        self.checkpoints.wait()
        secure_sum = SecureSum(self.quorum, progress.round, counts_scores=True)
        traffic = secure_sum.run(names, attempt) if form.is_masked else attempt()
        updates = [each for _, each in dispatcher.usable(traffic.replies, dispatcher.uploading)]
        keep_counts(progress, [dispatcher.total(updates, {})[0]] if form.totals else updates)
        self.pending["bytes_so_far"] = self._bytes_with(traffic)
        self._save()

    def _close(self) -> None:
        """Have every client write its model and score it, then write the summary and the report."""
        strategy = self.strategy
        folder = self.strategy.folder
        settings = strategy.settings
        progress = strategy.progress
        self.checkpoints.wait()
        messages = self._evaluation_messages(progress.round)
        grace = RESTART_SECONDS if server_folder() else 0  # A site that is left out gets no model.
        meter = ProgressMeter("Writing the models", "sites")
        done = count(1)

        def read(node: int, reply: Message) -> Message:
            meter(min(next(done), len(messages)), len(messages))
            return strategy.dispatcher.check_reply(node, reply)

        traffic = self.quorum.ask("the evaluation", messages, progress.members, grace, read)
        self._record_evaluation(progress.round, traffic.replies)
        rows = folder.read_metrics()
        closing_bytes = traffic.sent["down"]
        summary = summarise(settings, self._record, strategy.scores, rows, closing_bytes)
        summary["findings"] = strategy.conclude(strategy.state)
        write_atomically(folder.summary, json.dumps(summary, indent=1) + "\n")
        announce.results(summary, strategy, self.quorum.how_to_resume)
        warn_of_traces(progress)
        if settings.report:
            from fedsap_app.report.page import write_report

            say(f"Report             {write_report(folder.path)}")

    def _bytes_with(self, traffic: Traffic) -> dict[str, int]:
        earlier = self.pending.get("bytes_so_far", {})
        return {way: earlier.get(way, 0) + sent for way, sent in traffic.sent.items()}

    @property
    def _record(self) -> Progress:
        """The Strategy's progress, with what only this loop knows."""
        own = {"pending": self.pending, "settings": self.strategy.settings}
        return self.strategy.progress.model_copy(update=own)

    def _save(self) -> None:
        self.checkpoints.save(self._record, self.strategy.state)
