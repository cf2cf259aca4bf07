"""Running a simulation on this machine, inline or under Ray."""

import logging
import shlex
from pathlib import Path

from fedsap_app.config.schema import Settings
from fedsap_app.hardware import Workers, count_gpus
from fedsap_app.launch.display import Display
from fedsap_app.launch.flower import submit
from fedsap_app.launch.superlink import CONNECTION, private_superlink
from fedsap_app.log import MARK, logger
from fedsap_app.runs.folder import RunFolder


def simulate(
    settings: Settings, folder: RunFolder, changes: list[str] | None, display: Display
) -> None:
    """`changes` are the overrides of a resume, and None for a new run."""
    assert settings.clients is not None
    if settings.engine == "inline":
        _run_inline(settings, settings.clients, folder, changes is not None, display)
        return
    gpus = 0 if settings.device == "cpu" else count_gpus()
    workers = Workers.plan(settings.clients, settings.threads, gpus, settings.workers)
    sharing = f", sharing {gpus} GPU{'s' * (gpus > 1)}" if gpus else ""
    display.show(
        f"Starting Ray with workers={workers.count} and threads={workers.threads}{sharing}."
    )
    display.status("Starting Flower and Ray")
    if changes is None:
        request = {"config": settings.model_dump_json(), "out": str(folder.path)}
    else:
        request = {"resume": str(folder.path), "set": shlex.join(changes)}
    with private_superlink(Path.cwd() if settings.plugins else None) as environment:
        federation = workers.federation_config(settings.clients)
        submit(request, CONNECTION, display, environment, federation)


class _ToDisplay(logging.Handler):
    def __init__(self, display: Display) -> None:
        super().__init__()
        self.display = display

    def emit(self, record: logging.LogRecord) -> None:
        self.display.show(record.getMessage().removeprefix(MARK))


def _run_inline(
    settings: Settings, clients: int, folder: RunFolder, resume: bool, display: Display
) -> None:
    display.status("Preparing the clients")
    from fedsap_app.federation.client import app
    from fedsap_app.federation.inline import InlineGrid, simulated_nodes
    from fedsap_app.federation.server import serve

    handler = _ToDisplay(display)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        with InlineGrid(app, simulated_nodes(clients)).running() as grid:
            serve(grid, settings, folder.path, resume)
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
