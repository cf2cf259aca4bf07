"""Running a simulation on this machine, inline or under Ray."""

from fedsap_app.common.entry_files import CLIENT_APP, load_app
from fedsap_app.common.hardware import WORKERS_PER_GPU, Workers, count_gpus
from fedsap_app.config.schema import Settings
from fedsap_app.engines.display import Display
from fedsap_app.engines.ray_job import Job
from fedsap_app.protocol.events import sending_events_to
from fedsap_app.runs.folder import RunFolder


def simulate(settings: Settings, folder: RunFolder, resume: bool, display: Display) -> None:
    assert settings.clients is not None
    if settings.engine == "ray" and settings.local_plugins:
        display.show(f"Ray's workers cannot import {settings.local_plugins[0]}, so it runs inline.")
    if settings.engine == "inline" or settings.local_plugins:
        _run_inline(settings, settings.clients, folder, resume, display)
        return
    workers = _size_ray(settings, settings.clients, display)
    display.status("Starting Ray")
    Job(settings=settings, folder=str(folder.path), resume=resume, workers=workers).run(
        display.take
    )


def _size_ray(settings: Settings, clients: int, display: Display) -> Workers:
    threads = settings.num_threads
    if settings.ray_address:
        display.show(f"Using the Ray cluster at {settings.ray_address}, with threads={threads}.")
        share = 1 / WORKERS_PER_GPU if settings.device == "cuda" else 0.0
        return Workers(min(settings.workers or clients, clients), threads, share)
    gpus = 0 if settings.device == "cpu" else count_gpus()
    workers = Workers.plan(clients, threads, gpus, settings.workers)
    display.show(f"Starting Ray with {workers.explain()}.")
    return workers


def _run_inline(
    settings: Settings, clients: int, folder: RunFolder, resume: bool, display: Display
) -> None:
    display.status("Preparing the clients")
    from fedsap_app.engines.inline import InlineGrid, simulated_nodes
    from fedsap_app.engines.serving import serve

    grid = InlineGrid(load_app(CLIENT_APP), simulated_nodes(clients))
    display.show(f"Running in this process, with threads={settings.num_threads}.")
    with sending_events_to(display.take), grid.running():
        serve(grid, settings, folder.path, resume)
