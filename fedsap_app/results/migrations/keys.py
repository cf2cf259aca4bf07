"""Keys in a stored config.yaml, which `fedsap run` also takes to repeat its run.

This imports nothing of ours, since `config` reads every settings file through it.
"""

from collections.abc import Mapping
from typing import Any


def with_todays_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    if not (isinstance(data := values.get("data"), Mapping) and "white-level" in data):
        return dict(values)
    data = dict(data)
    if (white := data.pop("white-level")) and not data.get("window"):
        data["window"] = [0, white]
    return {**values, "data": data}
