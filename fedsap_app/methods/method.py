"""`Method`, which every method derives from: the base Strategy, and the ways to start it."""

from pathlib import Path

from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from fedsap_app.common.errors import InputError
from fedsap_app.common.events import warn
from fedsap_app.config import plugins
from fedsap_app.config.loading import override
from fedsap_app.config.registry import METHODS, Traits
from fedsap_app.config.schema import Settings
from fedsap_app.federation.messages import to_record
from fedsap_app.federation.server.driver import Driver, EvaluateFn
from fedsap_app.federation.server.roster import Roster
from fedsap_app.federation.server.strategy import BaseStrategy, request_of
from fedsap_app.results.folder import RunFolder
from fedsap_app.results.run_config import resolve


class Method(BaseStrategy):
    """A federated method. With no hook overridden, clients train alone.

    The server's hooks are in `federation/server/strategy.py`, and a client's are its `learner`'s.

    `out` is the run folder, new by default. With `resume`, it is an existing one to continue.
    """

    def __init__(
        self, settings: Settings | None = None, out: str | Path | None = None, resume: bool = False
    ) -> None:
        settings = settings or Settings()
        if not plugins.refers_to(settings.method, type(self)):
            settings = override(settings, {"method": type(self)})
        settings.check_fits(Traits.of(type(self)))
        settings.options(self.Options)
        if settings.custom and settings.method not in METHODS and not self.Options.typed_custom:
            warn(f"{settings.method} declares no Options, so custom.* is unchecked text.")
        folder = RunFolder.at(out or "") if resume else RunFolder.fresh(out, settings.method)
        super().__init__(resolve(settings), folder)
        self.resume = resume
        self.has_begun = False

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: int | None = None,
        timeout: float | None = None,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: EvaluateFn | None = None,
    ) -> Result:
        """Run to the end. `num_rounds` and `timeout` replace the settings `rounds` and `deadline`.

        `initial_arrays` replace the like-named parts of the initial state. The two configs go
        into each message's `config`, for mods to read.
        """
        given = {"rounds": num_rounds, "deadline": timeout}
        self.settings = override(self.settings, {k: v for k, v in given.items() if v}).pinned()
        vars(self).pop("options", None)  # Their schedules may have been read for other rounds.
        if not self.resume:
            self.folder.create(self.settings)
        self.has_begun = True
        extras = (train_config or ConfigRecord(), evaluate_config or ConfigRecord())
        try:
            return Driver(self, grid, *extras, evaluate_fn).run(initial_arrays or ArrayRecord())
        except InputError:
            if not self.resume:  # So that the corrected command can have the same folder.
                self.folder.remove_if_unused()
            raise

    def enrol(self, grid: Grid, initial_arrays: ArrayRecord | None = None) -> ArrayRecord:
        """Prepare for a loop other than `start`, such as Flower's. Returns the first arrays."""
        if self.resume:
            raise InputError("Flower's loop counts from round 1. To resume, call start(grid).")
        self.settings = self.settings.pinned()
        self.folder.create(self.settings)
        roster = Roster(grid, request_of(self), self.progress)
        roster.assemble()
        self.has_begun = True
        self.begin(roster.nodes, initial_arrays or ArrayRecord())
        return to_record(self.broadcast(self.state))

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        arrays = arrays if self.has_begun else self.enrol(grid, arrays)
        return super().configure_train(server_round, arrays, config, grid)
