"""`run`, `resume` and `inspect`, and the checks that come before a simulation starts."""

import shlex
import socket
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedsap_app.common.code import CLIENT_APP, load_app
from fedsap_app.common.errors import InputError
from fedsap_app.common.events import OnRound, sending_events_to
from fedsap_app.common.machine import (
    STACKS_ANYWHERE,
    WORKERS_PER_GPU,
    Workers,
    choose_threads,
    count_cores,
    count_gpus,
)
from fedsap_app.common.names import printable
from fedsap_app.config.loading import Overrides, load_settings
from fedsap_app.config.plugins import look_in_working_directory
from fedsap_app.config.registry import METHODS, load_method, traits_of
from fedsap_app.config.schema import CLASSES_MUST_BE_PUBLIC, Settings, check_sampler_is_installed
from fedsap_app.data.cache import check_cache
from fedsap_app.data.census import Census, nothing_shared, take_census
from fedsap_app.data.names import aimed_classes, normal_class
from fedsap_app.data.partitions import partition
from fedsap_app.data.sources.opening import namesake_warning, open_source
from fedsap_app.data.table import TRAIN
from fedsap_app.federation.engines.display import Display
from fedsap_app.federation.engines.ray_job import Job
from fedsap_app.models.weights import check_fit, describe_trained, locate_weights
from fedsap_app.results.folder import RunFolder
from fedsap_app.results.progress import Progress
from fedsap_app.results.run_config import resolve


def check_run(settings: Settings, display: Display) -> Settings:
    """Check the machine, data, partition and weights. Returns the settings with `clients` and
    `threads` set."""
    check_machine(settings)
    traits = traits_of(settings.method)
    for warning in namesake_warning(settings.data.source):
        display.show(f"Warning: {warning}")
    display.status("Reading the data")
    divided = partition(open_source(settings.data), settings, traits.label_free)
    if divided.images.description:
        display.show(printable(divided.images.description))
    aimed_classes(settings.target, settings.data, divided.images.classes)
    normal_class(settings.target, settings.data, divided.images.classes)
    minimum = settings.share_minimum
    if traits.shares_only_statistics and divided.group_counts[..., TRAIN].max() < minimum:
        raise InputError(nothing_shared(minimum))
    for name in settings.model.name:
        display.status(f"Finding {name}")
        weights = locate_weights(name, settings.model.weights)
        if weights and not settings.model.pretrained and settings.model.weights:
            source = describe_trained(weights.tensors, name)
            check_fit(source, settings.data.image_size, settings.model.features)
    for warning in replace(take_census(divided, settings, traits.label_free), skipped=[]).notes():
        display.show(f"Warning: {warning}")
    clients = len(divided.names)
    settings.model_copy(update={"clients": clients}).check_fits(traits)
    threads = 1 if settings.ray_address else choose_threads(settings.cohort_size(clients))
    return settings.model_copy(update={"clients": clients, "threads": settings.threads or threads})


def check_machine(settings: Settings, progress: Progress | None = None) -> None:
    if progress and not progress.is_simulated:
        raise InputError("That run belongs to real sites. Add --superlink CONNECTION.")
    check_plugins(settings)
    check_cache()
    if settings.privacy.is_noisy:
        check_sampler_is_installed()
    if settings.tensorboard:
        from fedsap_app.report.board import check_installed

        check_installed()
    if settings.ray_address and settings.engine == "ray":
        _check_cluster(settings.ray_address)
    elif settings.device == "cuda" and not count_gpus():
        raise InputError("device=cuda, but nvidia-smi lists no GPU here. Set device=auto or cpu.")


def check_plugins(settings: Settings) -> None:
    for name in settings.plugins:
        look_in_working_directory(name)
    if settings.method not in METHODS:
        settings.check_fits(traits_of(settings.method))
        settings.options(load_method(settings.method).Options)


def _check_cluster(address: str) -> None:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, OverflowError) as error:
        raise InputError(
            f"Nothing answers at ray-address={address} ({error}). Start the cluster with "
            "`ray start --head`, or set ray-address=null."
        ) from None


@dataclass(frozen=True)
class Run:
    """A finished run. With `superlink`, the folder is on that machine and `summary` is None."""

    folder: Path
    summary: dict[str, Any] | None


def run(
    config: str | Path | Settings | None = None,
    overrides: Overrides = (),
    *,
    out: str | Path | None = None,
    superlink: str | None = None,
    quiet: bool = False,
    on_round: OnRound | None = None,
) -> Run:
    """Train from `config`, which is a preset, a YAML file or loaded settings, with `overrides`.

    `out` is a new folder, by default under runs/. `superlink` names a Flower connection to real
    sites. `on_round` is called with each round's number and its figures, once that is scored.
    Raises `InputError` for bad settings or data, and `RunError` if the run cannot finish.

        run("digits", {"method": "fedproto"}, out="runs/first").summary["model"]["accuracy"]
    """
    settings = load_settings(config, overrides)
    with Display(quiet, on_round) as display:
        if superlink and settings.local_plugins:
            raise InputError(
                f"Real sites cannot import {settings.local_plugins[0]}. Put it in a module, and "
                "install that on every machine."
            )
        if superlink and settings.privacy.is_noisy and not settings.data.classes:
            raise InputError(CLASSES_MUST_BE_PUBLIC)
        if superlink:
            request = {"config": settings.model_dump_json(), "out": str(out or "")}
            return _submit(request, superlink, display)
        settings = resolve(settings)
        folder = RunFolder.fresh(out, settings.method)
        fits_machine = settings.threads is None
        settings = check_run(settings, display)
        stacks = max(1, count_cores() // settings.num_threads) if fits_machine else STACKS_ANYWHERE
        simulate(settings, folder, False, display, stacks)
    # One of Flower's own strategies, in an edited server_app.py, writes no summary.
    return Run(folder.path, folder.read_summary() if folder.summary.exists() else None)


def resume(
    folder: str | Path,
    overrides: Overrides = (),
    *,
    superlink: str | None = None,
    quiet: bool = False,
    on_round: OnRound | None = None,
) -> Run:
    """Continue the run in `folder` from its checkpoint. The other arguments are those of `run`.

    Raises `InputError` if `overrides` would change the finished rounds, and `RunError` if the run
    cannot finish. To extend a finished run:

        resume("runs/first", {"rounds": 30})
    """
    if isinstance(overrides, Mapping):
        overrides = [f"{key}={'null' if v is None else v}" for key, v in overrides.items()]
    changes = list(overrides)
    request = {"resume": str(folder), "set": shlex.join(changes)}
    with Display(quiet, on_round) as display:
        if superlink:
            return _submit(request, superlink, display)
        existing = RunFolder.at(folder)
        settings = existing.settings_to_resume(changes)
        with existing.locked():
            progress = existing.progress()
        if progress is None:
            settings = check_run(settings, display)
        else:
            check_machine(settings, progress)
        simulate(settings, existing, True, display)
    return Run(existing.path, existing.read_summary())


def _submit(request: dict[str, str], connection: str, display: Display) -> Run:
    from fedsap_app.federation.engines.submitting import submit

    return Run(submit(request, connection, display), None)


def inspect(
    config: str | Path | Settings | None = None,
    overrides: Overrides = (),
    *,
    preview: str | Path | None = None,
) -> Census:
    """What the data holds and who gets what, for the `config` and `overrides` of a `run`.

    `preview` is a PNG file in which to draw some images as the model will see them. Raises
    `InputError` if the data cannot be read, or could be read in two ways.

        print(inspect("own-images", {"data.source": "photos"}))
    """
    settings = load_settings(config, overrides)
    check_plugins(settings)
    label_free = traits_of(settings.method).label_free
    divided = partition(open_source(settings.data), settings, label_free)
    census = take_census(divided, settings, label_free)
    census.warnings.extend(namesake_warning(settings.data.source))
    if preview:
        from fedsap_app.report.images import draw_preview

        draw_preview(divided, settings, Path(preview).expanduser().absolute())
    return census


def simulate(
    settings: Settings,
    folder: RunFolder,
    resume: bool,
    display: Display,
    stacks: int = STACKS_ANYWHERE,
) -> None:
    assert settings.clients is not None
    if settings.engine == "ray" and settings.local_plugins:
        display.show(f"Ray's workers cannot import {settings.local_plugins[0]}, so it runs inline.")
    if settings.engine == "inline" or settings.local_plugins:
        _run_inline(settings, folder, resume, display, stacks)
        return
    workers = _size_ray(settings, settings.clients, display)
    display.status("Starting Ray")
    Job(
        settings=settings, folder=str(folder.path), resume=resume, workers=workers, stacks=stacks
    ).run(display.take)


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
    settings: Settings, folder: RunFolder, resume: bool, display: Display, stacks: int
) -> None:
    display.status("Preparing the clients")
    from fedsap_app.federation.engines.grids import InlineGrid, simulated_nodes
    from fedsap_app.federation.engines.serving import serve

    grid = InlineGrid(load_app(CLIENT_APP), simulated_nodes(settings.clients or 0))
    grid.stacks = stacks
    display.show(f"Running in this process, with threads={settings.num_threads}.")
    with sending_events_to(display.take), grid.running():
        serve(grid, settings, folder.path, resume)
