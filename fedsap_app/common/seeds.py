"""Every random choice derives from the run's seed and a description of the choice."""

import hashlib
import json


def derive(seed: int, *purpose: str | int) -> int:
    """A 63-bit seed that is the same in every process and on every machine."""
    digest = hashlib.sha256(json.dumps([seed, *purpose]).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1
