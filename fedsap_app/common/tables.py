"""Plain-text tables that read the same in a terminal and in Flower's log."""

from collections.abc import Sequence

from rich.cells import cell_len

from fedsap_app.common.names import printable


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    """Lines with the first column aligned left and the others right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        rest = [gap + cell for gap, cell in zip(gaps[1:], row[1:], strict=True)]
        lines.append("  ".join([row[0] + gaps[0], *rest]).rstrip())
    return lines


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:.1f}%"
