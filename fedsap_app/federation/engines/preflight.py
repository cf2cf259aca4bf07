"""Finding out in seconds, before Ray starts, whether a simulation can run."""

import socket
from dataclasses import replace

from fedsap_app.common.errors import InputError
from fedsap_app.common.hardware import choose_threads, count_gpus
from fedsap_app.common.names import printable
from fedsap_app.config.plugins import look_in_working_directory
from fedsap_app.config.registry import METHODS, load_method, traits_of
from fedsap_app.config.schema import Settings, check_sampler_is_installed
from fedsap_app.data.cache import check_cache
from fedsap_app.data.names import aimed_classes, normal_class
from fedsap_app.data.partitioning.census import nothing_shared, take_census
from fedsap_app.data.partitioning.partitions import partition
from fedsap_app.data.sources.opening import namesake_warning, open_source
from fedsap_app.data.table import TRAIN
from fedsap_app.federation.engines.display import Display
from fedsap_app.models import trained
from fedsap_app.models.weights import locate_weights
from fedsap_app.results.progress import Progress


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
            source = trained.describe(weights.tensors, name)
            trained.check_fit(source, settings.data.image_size, settings.model.features)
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
    if settings.privacy.epsilon:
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
