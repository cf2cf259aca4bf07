"""The ServerApp: from Flower's run config to a running Strategy."""

import shlex
from collections.abc import Mapping
from contextlib import closing, suppress
from logging import ERROR
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedsap_app.common.errors import FedSAPError, InputError, RunError
from fedsap_app.config.loading import load_settings, override
from fedsap_app.config.registry import load_method
from fedsap_app.config.schema import Settings
from fedsap_app.engines.fetching import send
from fedsap_app.flower.downloads import Downloads
from fedsap_app.protocol.events import (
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
from fedsap_app.runs.folder import RunFolder
from fedsap_app.runs.location import RunLocation
from fedsap_app.server.names import server_folder

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = {key: str(value) for key, value in context.run_config.items() if value != ""}
    log = log_text_and_fields if "events" in config else log_text
    with sending_events_to(log):
        try:
            if "fetch" in config:
                send(RunFolder.at(config["fetch"]))
            elif server := server_folder():
                _serve_sites(grid, config, server, config.get("continues") or context.run_id, log)
            else:
                out = config.get("resume") or config.get("out")
                serve(grid, settings_from(config), out, resume="resume" in config)
        except FedSAPError as error:
            emit(Failed(text=str(error), level=ERROR, bad_input=isinstance(error, InputError)))
            # Flower marks a run as failed only on an exception.
            raise error.with_traceback(None) from None


def _serve_sites(
    grid: Grid, config: dict[str, str], server: Path, first_attempt: int | str, log: Listener
) -> None:
    """Keep the note from which the next attempt finds the run, and `deploy status` its round."""
    if "resume" not in config and (earlier := RunLocation.read(server, first_attempt)):
        has_begun = RunFolder.at(earlier.folder).config.exists()
        config = {"resume": earlier.folder} if has_begun else config | {"out": earlier.folder}
    settings, resume = settings_from(config), config.get("resume")
    folder = RunFolder.at(resume) if resume else RunFolder.fresh(config.get("out"), settings.method)
    done = progress.round if (progress := folder.progress()) else 0
    note = RunLocation(folder=str(folder.path), round=done, rounds=settings.num_rounds)
    note.write(server, first_attempt)
    downloads = Downloads.taking_over(grid)

    def listener(event: Event) -> None:
        if isinstance(event, RoundDone):
            note.round = event.round
        if isinstance(event, Waiting):
            note.stage, note.waiting_for = event.stage, event.sites
        else:
            log(event)
        if isinstance(event, RoundDone | Waiting):
            with suppress(OSError):  # The checkpoint reports a full disk.
                note.write(server, first_attempt)

    with sending_events_to(listener), closing(downloads):
        serve(grid, settings, folder.path, bool(resume))


def serve(grid: Grid, settings: Settings, out: str | Path | None, resume: bool) -> None:
    try:
        load_method(settings.method)(settings, out, resume).start(grid)
    except OSError as error:
        raise RunError(
            f"The server's disk failed: {error}. Check free space and permissions, then resume."
        ) from None


def settings_from(config: Mapping[str, str]) -> Settings:
    overrides = [f"{key}={config[key]}" for key in ("method", "rounds", "seed") if key in config]
    try:
        overrides += shlex.split(config.get("set", ""))
    except ValueError as error:
        raise InputError(f"Cannot split set={config['set']!r}: {error}. Close the quote.") from None
    if "resume" in config:
        return RunFolder.at(config["resume"]).settings_to_resume(overrides)
    if "config" in config:
        return override(Settings.model_validate_json(config["config"]), overrides)
    return load_settings(config.get("preset"), overrides)
