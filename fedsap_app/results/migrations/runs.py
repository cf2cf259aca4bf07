"""Checkpoints and settings that an earlier version stored."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedsap_app.config.registry import METHODS, traits_of
from fedsap_app.config.yaml_text import read_yaml
from fedsap_app.results.migrations.keys import with_todays_keys

REVISIONS_IN_72FD4A2 = {"fedpac": 2}  # Otherwise a checkpoint without one has the first.
RETIRED_RULES = ("secure-sum", "retries")  # What they could ask for now holds at every site.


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


def stored_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """A run that was stored without `privacy.whole-matrix` sent whole matrices, and no masks
    unless it says so."""
    values = with_todays_keys(values)
    if isinstance(pac := values.get("fedpac"), Mapping) and "head-lr" not in pac:
        # version 0.1 trained the head at the rate of the rest.
        values["fedpac"] = {**pac, "head-lr": (values.get("train") or {}).get("lr", 0.01)}
    privacy, method = dict(values.get("privacy") or {}), values.get("method")
    if "whole-matrix" not in privacy:
        has_matrix = (
            isinstance(method, str) and method in METHODS and traits_of(method).shares_matrix
        )
        is_exact = has_matrix and privacy.get("epsilon") is None
        privacy = {"secure-sum": False, "whole-matrix": is_exact} | privacy
    return {**values, "privacy": privacy}


def stored_policy(rules: object) -> object:
    """A site without one has the defaults."""
    if not isinstance(rules, Mapping):
        return {} if rules is None else rules
    return {k: v for k, v in rules.items() if str(k).replace("_", "-") not in RETIRED_RULES}
