"""What surrounds the strategy in `server_app.py`: its settings and folder, the log and errors."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from logging import ERROR
from pathlib import Path

from flwr.app import ConfigRecord, Context, RecordDict
from flwr.serverapp import Grid

from fedsap_app.common.code import SERVER_APP, load_app
from fedsap_app.common.errors import FedSAPError, InputError, RunError
from fedsap_app.common.events import (
    Event,
    Failed,
    Listener,
    RoundDone,
    Waiting,
    emit,
    log_text,
    log_text_and_fields,
    sending_events_to,
)
from fedsap_app.common.machine import collect_garbage_as_usual
from fedsap_app.config.schema import Settings
from fedsap_app.federation.engines.grids import OwnGrid
from fedsap_app.federation.flower.downloads import Downloads
from fedsap_app.federation.flower.runtime import RUN_ID
from fedsap_app.federation.server.membership import server_folder
from fedsap_app.results.folder import RunFolder, RunStatus
from fedsap_app.results.run_config import ON_SERVER, RunConfig, run_config_for, settings_from


@dataclass(frozen=True)
class OpenRun:
    settings: Settings
    folder: Path
    resume: bool  # Whether the folder holds a run to continue.


@contextmanager
def open_run(grid: Grid, context: Context) -> Iterator[OpenRun]:
    """The `settings`, `folder` and `resume` that the run config asks for, for a ServerApp.

    Raises `InputError` for a bad setting. Errors inside the block are logged with their remedy.
    """
    collect_garbage_as_usual()
    config = context.run_config
    with ExitStack() as stack:
        if isinstance(grid, OwnGrid):  # `fedsap run` shows events and errors itself.
            run = _run_of(config, grid)
        else:
            log = stack.enter_context(logging_for_flower(config))
            if server := server_folder():
                first_attempt = str(config.get("continues") or context.run_id)
                run = stack.enter_context(_deployed(grid, config, server, first_attempt, log))
            else:
                run = _run_of(config, grid)
        context.state[ON_SERVER] = ConfigRecord({"settings": run.settings.model_dump_json()})
        try:
            yield run
        except OSError as error:
            raise RunError(
                f"The server's disk failed: {error}. Check free space and permissions, then resume."
            ) from None


def serve(grid: OwnGrid, settings: Settings, out: str | Path, resume: bool) -> None:
    """Run `server_app.py` on one of our own grids."""
    grid.run_config = run_config_for(settings, out, resume)
    load_app(SERVER_APP)(grid, Context(RUN_ID, 0, {}, RecordDict(), dict(grid.run_config)))


@contextmanager
def logging_for_flower(config: RunConfig) -> Iterator[Listener]:
    log = log_text_and_fields if config.get("events") else log_text
    with sending_events_to(log):
        try:
            yield log
        except FedSAPError as error:
            emit(Failed(text=str(error), level=ERROR, bad_input=isinstance(error, InputError)))
            # Flower marks a run as failed only on an exception.
            raise error.with_traceback(None) from None


def _run_of(config: RunConfig, grid: Grid) -> OpenRun:
    settings = settings_from(config, grid.run.override_config)
    if resume := config.get("resume"):
        return OpenRun(settings, RunFolder.at(str(resume)).path, True)
    folder = RunFolder.fresh(str(config.get("out") or ""), settings.method)
    return OpenRun(settings, folder.path, False)


@contextmanager
def _deployed(
    grid: Grid, config: RunConfig, server: Path, first_attempt: str, log: Listener
) -> Iterator[OpenRun]:
    """Keep the note from which the next attempt finds the run, and `deploy status` its round."""
    earlier = None if config.get("resume") else RunStatus.read(server, first_attempt)
    if earlier and earlier.folder:
        has_begun = RunFolder.at(earlier.folder).config.exists()
        config = {"resume": earlier.folder} if has_begun else {**config, "out": earlier.folder}
    run = _run_of(config, grid)
    done = progress.round if (progress := RunFolder(run.folder).progress()) else 0
    rounds = run.settings.num_rounds
    note = RunStatus(folder=str(run.folder), round=done, rounds=rounds, stage="enrolment")
    note.write(server, first_attempt)
    downloads = Downloads.taking_over(grid)

    def listener(event: Event) -> None:
        if isinstance(event, RoundDone):
            note.round = event.round
        if isinstance(event, Waiting):
            note.stage = event.stage
            note.waiting_for = event.sites
        else:
            log(event)
        if isinstance(event, RoundDone | Waiting):
            with suppress(OSError):  # The checkpoint reports a full disk.
                note.write(server, first_attempt)

    with sending_events_to(listener), closing(downloads):
        yield run
