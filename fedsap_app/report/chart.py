"""A figure with its explanation and its numbers, and the lettering of users' names in it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import matplotlib as mpl
from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font

from fedsap_app.common.names import printable

LONGEST = 24
FIRST_FONT = "DejaVu Sans"
STYLE: Any = {
    "font.family": [FIRST_FONT],
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,  # A class may be called $x$.
    "pdf.fonttype": 42,
}
BELOW: Any = "outside lower center"


@contextmanager
def drawing() -> Iterator[None]:
    logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)
    with mpl.rc_context(STYLE | {"font.family": [FIRST_FONT, *_fallback_fonts()]}):
        yield


def shown(name: str, longest: int = LONGEST) -> str:
    """A letter that no installed font has is given by its code, as `\\u732b`."""
    text = printable(name)
    if len(text) > longest:
        text = f"{text[: longest * 2 // 3]}…{text[-(longest // 3) + 1 :]}"
    text = "".join(c if c.isascii() or ord(c) in _letters() else ascii(c)[1:-1] for c in text)
    # A legend leaves out the labels that start with an underscore.
    return f"\N{ZERO WIDTH SPACE}{text}" if text.startswith("_") else text


@cache
def _letters() -> frozenset[int]:
    return frozenset().union(_letters_of(FIRST_FONT), *map(_letters_of, _fallback_fonts()))


def _letters_of(family: str) -> set[int]:
    return set(
        font_manager.get_font(
            font_manager.findfont(font_manager.FontProperties(family=[family]))
        ).get_charmap()
    )


@cache
def _fallback_fonts() -> list[str]:
    """Find an installed font for each script that the first font lacks."""
    wanted = set("猫鸟ね한कকதกሀ")
    families = []
    for path in sorted(
        font_manager.findSystemFonts(), key=lambda path: ("Regular" not in path, path)
    ):
        with suppress(RuntimeError, OSError, NotImplementedError):
            font = FT2Font(path)
            if found := {letter for letter in wanted if font.get_char_index(ord(letter))}:
                font_manager.fontManager.addfont(path)  # Matplotlib's own list may be older.
                wanted -= found
                families.append(font.family_name)
    return families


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
