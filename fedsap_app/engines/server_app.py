"""The ServerApp: from Flower's run config to a running Strategy."""

import shlex
from collections.abc import Mapping
from logging import ERROR
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedsap_app.common.errors import FedSAPError, InputError, RunError
from fedsap_app.config.loading import load_settings, override
from fedsap_app.config.registry import load_method
from fedsap_app.config.schema import Settings
from fedsap_app.engines.stand_ins import StandIns
from fedsap_app.protocol.events import (
    Failed,
    emit,
    log_text,
    log_text_and_fields,
    sending_events_to,
)
from fedsap_app.runs.folder import RunFolder

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = {key: str(value) for key, value in context.run_config.items() if value != ""}
    if "stand-in-for" in config:  # Our launcher's simulation.
        grid = StandIns(grid, int(config["stand-in-for"]))
    with sending_events_to(log_text_and_fields if "events" in config else log_text):
        try:
            out = config.get("resume") or config.get("out")
            serve(grid, settings_from(config), out, resume="resume" in config)
        except FedSAPError as error:
            emit(Failed(text=str(error), level=ERROR, bad_input=isinstance(error, InputError)))
            # Flower marks a run as failed only on an exception.
            raise error.with_traceback(None) from None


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
