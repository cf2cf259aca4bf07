"""Checking and completing `flwr run . local-simulation` before it is submitted.

`flwr run` imports this package when it checks the app, just before it needs a connection.
"""

import shlex

from fedsap_app.common.errors import InputError, suggest
from fedsap_app.common.machine import WORKERS_PER_GPU, count_gpus
from fedsap_app.config.loading import is_meant_as_setting
from fedsap_app.config.schema import DEFAULT_CLIENTS
from fedsap_app.data.sources.opening import check_exists
from fedsap_app.federation.flower.local_connection import Config, supply_if_asked_for
from fedsap_app.results.folder import RunFolder
from fedsap_app.results.run_config import overrides_in, resolve, run_config_for, settings_from


def complete(declared: Config, typed: Config) -> tuple[Config, Config]:
    """The run config's overrides, and the federation config, for the values on the command line.

    The SuperLink keeps the working directory of its first run, so every path is made absolute.
    """
    for key in typed.keys() - declared.keys():
        if is_meant_as_setting(key):
            given = shlex.quote(f"{key}={typed[key]}")
            raise InputError(f'pyproject.toml does not list {key}. Write set="{given}" instead.')
        raise InputError(f"Unknown key {key!r} in --run-config. {suggest(key, declared)}")
    config = declared | typed
    settings = settings_from(config, typed)
    resume = str(config.get("resume") or "")
    if resume:
        folder = RunFolder.at(resume).path
    else:
        check_exists(settings.data.source)
        settings = resolve(settings)
        folder = RunFolder.fresh(str(config.get("out") or ""), settings.method).path
    is_setting = {override.partition("=")[0] for override in overrides_in(config, typed)}
    overrides = typed | dict.fromkeys([*is_setting & declared.keys(), "set"], "")
    gpus = 0 if settings.device == "cpu" else count_gpus()
    federation: Config = {
        "num-supernodes": settings.clients or DEFAULT_CLIENTS,
        "client-resources-num-cpus": settings.num_threads,
        "client-resources-num-gpus": 1 / WORKERS_PER_GPU if gpus else 0.0,
    }
    return overrides | run_config_for(settings, folder, bool(resume)), federation


supply_if_asked_for(complete)
