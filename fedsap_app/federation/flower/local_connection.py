"""The connection of `flwr run . local-simulation`, supplied in memory.

Flower can take it from pyproject.toml, but then rewrites that file and replaces the user's default
connection on every run. One of the same name in the user's Flower config comes first.
"""

import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import tomli_w

from fedsap_app.common.errors import InputError
from fedsap_app.common.machine import proxy_variables
from fedsap_app.federation.flower.environments import patch

CONNECTION = "local-simulation"
Config = dict[str, bool | float | int | str]
# From the declared run config and the typed one, to the overrides and the federation config.
Complete = Callable[[Config, Config], tuple[Config, Config]]


def supply_if_asked_for(complete: Complete) -> None:
    """Supply the connection in the process of `flwr`, before that looks it up."""
    if not (CONNECTION in sys.argv and "flwr.cli.app" in sys.modules):
        return
    if Path(sys.argv[0]).stem != "flwr":
        return
    from flwr.cli import flower_config

    if CONNECTION in flower_config.read_flower_config()[0].get("superlink", {}):
        return

    def with_ours(stored: dict[str, Any], path: Path) -> tuple[dict[str, Any], Path]:
        connections = {CONNECTION: {"address": ":local:"}} | stored.get("superlink", {})
        return stored | {"superlink": connections}, path

    patch(flower_config, "read_flower_config", lambda read: lambda: with_ours(*read()))
    command = import_module("flwr.cli.run.run")
    patch(command, "_run_with_control_api", lambda submit: _completing(submit, complete))
    os.environ.update(proxy_variables(os.environ))
    with suppress(metadata.PackageNotFoundError):  # Where it is installed, so is all that it needs.
        metadata.distribution("fedsap")
        os.environ.setdefault("FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION", "1")


def _completing(submit: Callable[..., None], complete: Complete) -> Callable[..., None]:
    from click import ClickException
    from flwr.common.config import flatten_dict, parse_config_args

    def completed(
        app: Path,
        project: dict[str, Any],
        federation: str | None,
        connection: object,
        run_config: list[str] | None,
        federation_config: list[str] | None,
        *rest: object,
    ) -> None:
        declared = flatten_dict(project["tool"]["flwr"]["app"]["config"])
        try:
            overrides, ours = complete(declared, parse_config_args(run_config))
        except InputError as error:
            raise ClickException(str(error)) from None
        with tempfile.TemporaryDirectory() as scratch:
            files = Path(scratch, "run.toml"), Path(scratch, "federation.toml")
            files[0].write_text(tomli_w.dumps(overrides), "utf-8")
            files[1].write_text(tomli_w.dumps(ours | parse_config_args(federation_config)), "utf-8")
            submit(app, project, federation, connection, [str(files[0])], [str(files[1])], *rest)

    return completed
