"""Finding out in seconds, before Ray starts, whether a simulation can run."""

from fedsap_app.config.schema import Settings
from fedsap_app.data.census import nothing_shared, take_census
from fedsap_app.data.dataset import TRAIN
from fedsap_app.data.partitions import partition
from fedsap_app.data.sources import namesake_warning, open_source
from fedsap_app.errors import InputError
from fedsap_app.hardware import count_gpus
from fedsap_app.launch.display import Display
from fedsap_app.models.weights import locate_weights
from fedsap_app.plugins import look_in_working_directory
from fedsap_app.runs.progress import Progress


def check_run(settings: Settings, display: Display) -> Settings:
    """Check the machine, data, partition and weights. Returns the settings with `clients` set."""
    check_machine(settings)
    for warning in namesake_warning(settings.data.source):
        display.show(f"Warning: {warning}")
    display.status("Reading the data")
    divided = partition(open_source(settings.data), settings)
    minimum = settings.data.share_minimum
    if settings.info.shares_class_statistics and divided.counts[..., TRAIN].max() < minimum:
        raise InputError(nothing_shared(minimum))
    for name in settings.model.name:
        display.status(f"Finding {name}")
        locate_weights(name, settings.model.weights)
    for warning in take_census(divided, minimum).warnings:
        display.show(f"Warning: {warning}")
    return settings.model_copy(update={"clients": len(divided.names)})


def check_machine(settings: Settings, progress: Progress | None = None) -> None:
    if progress and not progress.simulated:
        raise InputError("That run belongs to real sites. Add --superlink CONNECTION.")
    for name in settings.plugins:
        look_in_working_directory(name)
    if settings.device == "cuda" and not count_gpus():
        raise InputError("device=cuda, but nvidia-smi lists no GPU here. Set device=auto or cpu.")
