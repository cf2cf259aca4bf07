"""Settings in a form that means the same from any folder, and as Flower's run config."""

import shlex
from collections.abc import Collection, Mapping
from pathlib import Path

from fedsap_app.common.errors import InputError
from fedsap_app.config.loading import as_keys, is_meant_as_setting, load_settings, override
from fedsap_app.config.schema import DEFAULT_CLIENTS, DEFAULT_ROUNDS, Settings
from fedsap_app.data.sources.classes import beside
from fedsap_app.data.sources.listings import SIDECAR, label_files
from fedsap_app.data.sources.opening import absolute_source
from fedsap_app.results.folder import RunFolder

RunConfig = Mapping[str, bool | float | int | str]
ON_SERVER = "fedsap"  # The record of a ServerApp's state that holds its settings.


def resolve(settings: Settings) -> Settings:
    data = settings.data
    source = absolute_source(data.source)
    paths: dict[str, object] = {"data.source": source}
    root = Path(source).parent if Path(source).is_file() else Path(source)
    if data.labels and not SIDECAR.fullmatch(data.labels):
        files = label_files(data.labels, root)
        inside = (path.relative_to(root) if path.is_relative_to(root) else path for path in files)
        paths["data.labels"] = ",".join(map(str, inside))
    paths["data.corrections"] = [beside(n, root, "data.corrections") for n in data.corrections]
    if len(data.class_names) == 1:
        paths["data.class-names"] = [beside(data.class_names[0], root, "data.class-names")]
    if settings.model.weights:
        paths["model.weights"] = str(Path(settings.model.weights).expanduser().absolute())
    return override(settings, paths)


def settings_from(config: RunConfig, typed: Collection[str] = ()) -> Settings:
    """The preset, or the run to resume, with the run config's settings and then those in `set`."""
    overrides = overrides_in(config, typed)
    if config.get("config"):
        return override(Settings.model_validate_json(str(config["config"])), overrides)
    if config.get("resume"):
        return RunFolder.at(str(config["resume"])).settings_to_resume(overrides)
    return load_settings(str(config.get("preset") or ""), overrides)


def overrides_in(config: RunConfig, typed: Collection[str] = ()) -> list[str]:
    """The run config's settings as `key=value`.

    `pyproject.toml` shows the defaults, which must not undo a preset. So a setting counts only if
    it differs from its default, or is among those `typed` on the command line.
    """
    defaults = as_keys(Settings(clients=DEFAULT_CLIENTS, rounds=DEFAULT_ROUNDS))
    overrides = []
    for key, value in config.items():
        is_default = defaults.get(key) in (value, [value])
        if is_meant_as_setting(key) and value != "" and (key in typed or not is_default):
            overrides.append(f"{key}={value}")
    try:
        return overrides + shlex.split(str(config.get("set", "")))
    except ValueError as error:
        raise InputError(f"Cannot split set={config['set']!r}: {error}. Close the quote.") from None


def run_config_for(settings: Settings, folder: str | Path, resume: bool) -> dict[str, str]:
    return {"config": settings.model_dump_json(), "resume" if resume else "out": str(folder)}
