"""What the first versions stored otherwise: files without checksums, keys, and a site's folders.

A test for checksums looks for something that has been stored ever since there were any. This module
imports nothing of ours, since `config` reads every settings file through it.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

RETIRED_RULES = ("secure-sum", "retries")  # What they could ask for now holds at every site.


def checkpoint_predates_checksums(progress: Mapping[str, Any]) -> bool:
    return "method" not in progress


def model_predates_checksums(card: Mapping[str, Any]) -> bool:
    return not {"checksums", "rendering", "unknown_beyond"} & card.keys()


def encoder_predates_checksums(blueprint: str) -> bool:
    return '"precision"' not in blueprint


def state_predates_checksums(state: Path) -> bool:
    """Whether a client's folder is that old, by the blueprint from the start of its run."""
    path = state / "blueprint.json"
    return path.is_file() and encoder_predates_checksums(path.read_text("utf-8", "replace"))


def with_todays_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    if not (isinstance(data := values.get("data"), Mapping) and "white-level" in data):
        return dict(values)
    data = dict(data)
    if (white := data.pop("white-level")) and not data.get("window"):
        data["window"] = [0, white]
    return {**values, "data": data}


def unnumbered_models(state: Path) -> list[Path]:
    """The oldest first. It had no history, and moved `latest` to each run's model in turn."""
    found = (path for path in state.glob("*/model/") if not path.parent.is_symlink())
    return sorted(found, key=lambda path: path.stat().st_mtime)


def audit_folders(state: Path, records: Path) -> list[Path]:
    """Return both places of the audit log. Under a node of version 0.1 it went to the state."""
    return [state, records]


def stored_policy(rules: object) -> object:
    """Drop the retired rules. A site without a policy has the defaults."""
    if not isinstance(rules, Mapping):
        return {} if rules is None else rules
    return {k: v for k, v in rules.items() if str(k).replace("_", "-") not in RETIRED_RULES}
