"""A stored run or model goes on decoding files as it was trained to.

Version 0.1 read PNG and TIFF through Pillow alone, and scaled deep images by a white level. Version
0.2 had windows, but took a TIFF's first page, and only the top level of DICOM's tags.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pydantic import TypeAdapter

from fedsap_app.common.files import RESTORE, read_stored
from fedsap_app.data.formats import photos, tiff
from fedsap_app.data.formats.files import Decoder, start_of
from fedsap_app.data.formats.picture import Frames, Picture, as_opacity
from fedsap_app.data.table import ImageTable, StoredTable
from fedsap_app.data.window import Range, Rendering

NEWER_DICOM_TAGS = (
    "PerFrameFunctionalGroupsSequence",
    "SharedFunctionalGroupsSequence",
    "PresentationLUTShape",
    "VOILUTSequence",
    "VOILUTFunction",
)


class _SecondDecoder(Decoder):
    """Takes the first three channels, and lays anything that is tagged as opacity over white."""

    def channels_and_opacity(
        self, values: np.ndarray, has_alpha: bool
    ) -> tuple[np.ndarray, np.ndarray | None]:
        if has_alpha:
            return values[..., :-1][..., :3], as_opacity(values[..., -1])
        return values[..., :3], None

    def from_array(self, values: np.ndarray, has_alpha: bool = False, **facts: Any) -> Picture:
        return replace(super().from_array(values, has_alpha, **facts), backdrop="white")

    def from_image(self, image: Image.Image) -> Picture:
        return replace(super().from_image(image), backdrop="white")

    def read_dicom(self, path: Path, ignored_tags: Sequence[str] = NEWER_DICOM_TAGS) -> Frames:
        return super().read_dicom(path, ignored_tags)

    def read_tiff(self, path: Path) -> Frames:
        from tifffile import TiffFile

        pages = self.stack.enter_context(TiffFile(path)).pages
        first = tiff.frames_of([pages.first], self)

        def read(frame: int) -> Picture:
            if frame < first.length:
                return first.read(frame)
            return tiff.frames_of([pages[frame]], self).read(0)  # A stored run may list any page.

        return Frames(first.length, read)


class _FirstDecoder(_SecondDecoder):
    def read_photo(self, path: Path, start: bytes, suffix: str) -> Frames:
        if suffix == ".jxl":
            return super().read_photo(path, start, suffix)
        return photos.frames_of_image(photos.open_photo(path, start, suffix, self), self)

    def read_tiff(self, path: Path) -> Frames:
        return self.read_photo(path, start_of(path), ".tif")


class _SecondRendering(Rendering):
    def decoder(self, side: int) -> Decoder:
        return _SecondDecoder(side)


class _FirstRendering(Rendering):
    def decoder(self, side: int) -> Decoder:
        return _FirstDecoder(side)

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
    """Give a client's list of images, or a model's card, the rendering that it was made with."""
    stored = dict(stored)
    white = stored.pop("white_level", None)
    given = stored.get("rendering") or {"window": white and (0, white), "version": 1}
    version = given.get("version", 3 if given.get("whole_file") else 2)
    if not given.get("full_depth", True):
        version = 1
    if version > 2:
        return stored
    rendering = TypeAdapter(Rendering).validate_python(given | {"version": version})
    kind = _FirstRendering if version == 1 else _SecondRendering
    return stored | {"rendering": kind(**vars(rendering))}
