"""What the round loop knows and the Strategy needs. The loop writes it, and the Strategy reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass
class Conditions:
    """The defaults are those under Flower's own loop."""

    absent: set[str] = field(default_factory=set)  # Left out of this round's secure sum.
    bound: set[str] | None = None  # The only sites that this round's sum may have.
    seal_keys: list[bytes] | None = None  # None in a loop that cannot ask for them.
    durable: Mapping[str, str] = field(default_factory=dict)  # What the checkpoint on disk needs.
    holds_snapshots: bool = False  # Whether clients keep them in memory.
    together: int | None = None  # How many clients train as one network, where the Grid can.
