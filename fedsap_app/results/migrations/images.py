"""A stored run or model goes on decoding files as it was trained to.

Version 0.1 read PNG and TIFF through Pillow alone, and scaled deep images by a white level. Version
0.2 had windows, but took a TIFF's first page, and only the top level of DICOM's tags.
"""

from pathlib import Path
from typing import Any

import numpy as np

from fedsap_app.common.stored import RESTORE, read_stored
from fedsap_app.data.table import ImageTable, StoredTable
from fedsap_app.data.window import Range, Rendering


class _ByWhiteLevel(Rendering):
    def window_of(self, values: np.ndarray) -> Range:
        brightest = float(np.nan_to_num(values).max())
        if values.dtype.kind == "f" and brightest <= 1:
            return 0, 1
        least = next((n for n in (255, 4095) if brightest <= n), max(int(brightest), 65535))
        return self.window or (0, least)

    def misses(self, values: Range) -> bool:
        return Rendering((0, 1) if values[1] <= 1 else self.window).misses(values)


def read_images(path: Path) -> ImageTable:
    return read_stored(path, StoredTable, RESTORE, with_rendering).as_table()


def with_rendering(stored: Any) -> dict[str, Any]:
    """`stored` is a client's list of images, or a model's card."""
    stored = dict(stored)
    white = stored.pop("white_level", None)
    given = stored.get("rendering") or {"window": white and (0, white), "full_depth": False}
    rendering = {"whole_file": False, **given}
    if rendering.get("full_depth", True):
        return stored | {"rendering": rendering}
    window = rendering["window"] and (float(rendering["window"][0]), float(rendering["window"][1]))
    return stored | {"rendering": _ByWhiteLevel(window, full_depth=False, whole_file=False)}
