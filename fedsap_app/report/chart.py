"""A figure together with its explanation and its numbers."""

from dataclasses import dataclass, field
from typing import Any

import matplotlib as mpl
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

BELOW: Any = "outside lower center"


@dataclass
class Chart:
    name: str
    title: str
    caption: str
    figure: Figure = field(default_factory=lambda: Figure(layout="constrained"))
    numbers: list[dict[str, object]] = field(default_factory=list)

    def panels(self, count: int, per_row: int = 3, height: float = 3.0) -> list[Axes]:
        columns = min(count, per_row)
        rows = -(-count // columns)
        self.figure.set_size_inches(9 if columns > 1 else 6.5, height * rows)
        return [self.figure.add_subplot(rows, columns, n + 1) for n in range(count)]

    def legend(self) -> None:
        handles: dict[str, Artist] = {}
        for axes in self.figure.axes:
            lines, labels = axes.get_legend_handles_labels()
            handles |= dict(zip(labels, lines, strict=True))
        inches = 0.65 + 0.065 * max(map(len, handles), default=0)  # An entry's, with its marker.
        columns = max(1, min(10, int(self.figure.get_figwidth() / inches)))
        self.figure.legend(handles.values(), handles, loc=BELOW, ncols=columns, markerscale=2)


def colour(index: int) -> tuple[float, float, float, float]:
    """Ten strong colours, then their ten pale partners."""
    return mpl.colormaps["tab20"](2 * (index % 10) + index // 10 % 2)
