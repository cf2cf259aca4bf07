"""A checkpoint of 2e3a025 names no method, and does not count the bytes that were sent."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedsap_app.config.yaml_text import read_yaml
from fedsap_app.migrations.settings import stored_settings

REVISIONS_IN_72FD4A2 = {"fedpac": 2}  # Otherwise a checkpoint without one has the first.


def stored_progress(progress: dict[str, Any], run: Path) -> dict[str, Any]:
    if progress.get("method"):
        settings = progress.get("settings") and stored_settings(progress["settings"])
        revision = REVISIONS_IN_72FD4A2.get(progress["method"], 1)
        return {"revision": revision} | progress | {"settings": settings}
    pending = progress["pending"]
    if pending:
        pending = pending | {"bytes_so_far": _bytes_so_far(pending, run / "metrics.jsonl")}
    # Its settings gave a subclass the name of its parent.
    method = {"method": read_yaml(run / "config.yaml")["method"], "may_be_subclass": True}
    return progress | method | {"pending": pending}


def _bytes_so_far(last: dict[str, Any], metrics: Path) -> dict[str, int]:
    """Rounds that the metrics have lost are estimated from the others."""
    rounds = {last["round"]: last["bytes"]}
    for line in metrics.read_bytes().splitlines() if metrics.exists() else ():
        with suppress(ValueError, LookupError, TypeError):
            if (row := json.loads(line))["round"] < last["round"]:
                rounds[row["round"]] = row["bytes"]
    return {
        way: round(sum(sent[way] for sent in rounds.values()) * last["round"] / len(rounds))
        for way in ("up", "down")
    }
