"""Telling the files of the first release, which had no checksums, from those that lost theirs.

Each test looks for something that has been stored ever since there were checksums.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any


def checkpoint_predates_checksums(progress: Mapping[str, Any]) -> bool:
    return "method" not in progress


def model_predates_checksums(card: Mapping[str, Any]) -> bool:
    return not {"checksums", "rendering", "unknown_beyond"} & card.keys()


def encoder_predates_checksums(blueprint: str) -> bool:
    return '"precision"' not in blueprint


def state_predates_checksums(state: Path) -> bool:
    """`state` is a client's folder in one run. Its blueprint was written when the run began."""
    path = state / "blueprint.json"
    return path.is_file() and encoder_predates_checksums(path.read_text("utf-8", "replace"))
