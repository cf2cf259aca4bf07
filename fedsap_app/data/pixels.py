"""From image files to the upright 8-bit pixels that a model takes, through the cache."""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import accumulate, groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageStat

from fedsap_app.common.errors import InputError
from fedsap_app.common.files import file_digest
from fedsap_app.data.cache import BlobCache
from fedsap_app.data.formats.files import Decoder, opened
from fedsap_app.data.formats.picture import Picture
from fedsap_app.data.groups import SIDE, thumbnail
from fedsap_app.data.table import ImageTable, Pixels, file_and_frame
from fedsap_app.data.window import Range, Rendering, to_8_bits, value_range

NEARLY_WHITE = 235
Shape = tuple[int, int, int]  # Height, width, channels.
UPRIGHT: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


AS_IT_COMES = Rendering()
CHUNK = 32


class Probe(NamedTuple):
    """What a frame holds, whatever the settings."""

    values: Range
    is_deep: bool
    own_window: Range | None
    patient: str  # A digest, so that the cache holds no patient's id.
    peak: float  # A deep image's largest value.
    colour: Sequence[int]  # The mean of each channel.
    thumbnail: bytes  # For finding copies.


def probe(path: Path, channels: tuple[int, ...] = ()) -> list[Probe]:
    """Check that a file decodes, and describe each of its frames."""
    with opened(path, Decoder(2 * SIDE, channels)) as frames:
        return [_probe(frames.read(number)) for number in range(frames.length)]


def _probe(picture: Picture) -> Probe:
    content = picture.content
    patient = picture.patient and hashlib.sha256(picture.patient.encode()).hexdigest()[:16]
    size = content.shape[:2] if isinstance(content, np.ndarray) else content.size[::-1]
    small = _rendered(picture, (min(size[0], SIDE), min(size[1], SIDE), 3), AS_IT_COMES)
    mean = small.resize((1, 1), Image.Resampling.BOX).tobytes()
    looks = list(mean * 3 if small.mode == "L" else mean), thumbnail(small).tobytes()
    if isinstance(content, np.ndarray):
        peak = float(np.nan_to_num(np.fmax.reduce(content, None), posinf=0))
        return Probe(value_range(content), True, picture.own_window, patient, peak, *looks)
    values = np.frombuffer(small.tobytes(), np.uint8)
    return Probe((float(values.min()), float(values.max())), False, None, patient, 0.0, *looks)


def decode(path: Path, shape: Shape, rendering: Rendering = AS_IT_COMES) -> Pixels:
    """The first frame."""
    ((pixels, _),) = decode_frames(path, shape, rendering, [0])
    return pixels


def decode_frames(
    path: Path, shape: Shape, rendering: Rendering, numbers: Iterable[int] | None = None
) -> list[tuple[Pixels, bool]]:
    """Return some or all frames' pixels, and whether their values miss the window."""
    with opened(path, rendering.decoder(2 * max(shape))) as frames:
        pictures = map(frames.read, range(frames.length) if numbers is None else numbers)
        return [(_render(each, shape, rendering), _misses(each, rendering)) for each in pictures]


def _misses(picture: Picture, rendering: Rendering) -> bool:
    values = picture.content
    is_windowed = isinstance(values, np.ndarray) and not _own_window(picture, rendering)
    return is_windowed and rendering.misses(value_range(np.asarray(values)))


def conform(
    image: Image.Image | np.ndarray, shape: Shape, rendering: Rendering = AS_IT_COMES
) -> Pixels:
    """The same as `decode`, for an image in memory."""
    decoder = rendering.decoder(0)
    if isinstance(image, Image.Image):
        return _render(decoder.from_image(image), shape, rendering)
    if rendering.channels:
        return _render(decoder.from_array(image), shape, rendering)
    return _render(Picture(image if image.itemsize > 1 else _as_image(image)), shape, rendering)


def _as_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _own_window(picture: Picture, rendering: Rendering) -> Range | None:
    return None if rendering.is_set else picture.own_window


def _flattened(image: Image.Image, backdrop: str | None) -> Image.Image:
    """Lay the image over `backdrop`. The default is white, unless all that it shows is white."""
    if backdrop is None:
        seen = ImageStat.Stat(image.convert("L"), image.getchannel("A"))
        backdrop = "black" if seen.count[0] and seen.extrema[0][0] > NEARLY_WHITE else "white"
    return Image.alpha_composite(Image.new("RGBA", image.size, backdrop), image)


def _render(picture: Picture, shape: Shape, rendering: Rendering) -> Pixels:
    image = _rendered(picture, shape, rendering)
    return np.asarray(image.convert("L" if shape[2] == 1 else "RGB")).reshape(shape)


def _rendered(picture: Picture, shape: Shape, rendering: Rendering) -> Image.Image:
    """The picture at that size, in grey or in RGB."""
    height, width, channels = shape
    image = picture.content
    if isinstance(image, np.ndarray):
        window = _own_window(picture, rendering) or rendering.window_of(image)
        has_table = picture.own_values is not None and _own_window(picture, rendering)
        pixels = to_8_bits(np.asarray(picture.own_values) if has_table else image, window)
        image = _as_image(255 - pixels if picture.inverted else pixels)
        if picture.alpha is not None:
            image.putalpha(Image.fromarray(picture.alpha))
    if picture.orientation in UPRIGHT:
        image = image.transpose(UPRIGHT[picture.orientation])
    if image.has_transparency_data:
        image = _flattened(image.convert("RGBA"), picture.backdrop)
    if rendering.crop:
        side = min(image.size)
        left, top = (image.width - side) // 2, (image.height - side) // 2
        image = image.crop((left, top, left + side, top + side))
    if image.mode != "L":  # Grey is resized first: a large one would take four times the memory.
        image = image.convert("L" if channels == 1 else "RGB")
    return image.resize((width, height), Image.Resampling.BICUBIC)


def load_pixels(images: ImageTable, shape: Shape, threads: int = 1, keep: bool = True) -> Pixels:
    """Return all images at `shape`.

    Files are decoded once, into the cache. `keep` is as for `cached`.
    """
    if images.store:
        return decode_rows(images, range(len(images) if keep else 0), shape)
    name = "pixels-{}x{}x{}".format(*shape)
    decode = partial(decode_rows, images, shape=shape)
    return cached(images, name, shape, np.uint8, decode, threads, keep=keep)


def decode_rows(images: ImageTable, rows: Sequence[int], shape: Shape) -> Pixels:
    """Decode some rows, without the cache. Raises `InputError` if a file has changed or gone."""
    if images.store is None:
        files = groupby(rows, images.origins.__getitem__)
        return np.stack([each for _, run in files for each in _decode_file(images, [*run], shape)])
    pixels = np.load(images.store, mmap_mode="r")[images.refs[list(rows)].astype(int)]
    if pixels.shape[1:] == shape and not images.rendering.crop:
        return np.asarray(pixels)
    resized = [conform(image, shape, images.rendering) for image in pixels]
    return np.array(resized, np.uint8).reshape(-1, *shape)


def _decode_file(images: ImageTable, rows: list[int], shape: Shape) -> list[Pixels]:
    """The pixels of `rows`, which are frames of one file."""
    path = Path(images.origins[rows[0]])
    refs = [file_and_frame(images.refs[r]) for r in rows]
    if not path.is_file() or file_digest(path) != refs[0][0]:
        raise InputError(
            f"{path} has changed or gone since the run began. Restore it, or start a new run."
        )
    frames = decode_frames(path, shape, images.rendering, [frame or 0 for _, frame in refs])
    return [pixels for pixels, _ in frames]


def cached(
    images: ImageTable,
    name: str,
    shape: tuple[int, ...],
    dtype: type,
    compute: Callable[[Sequence[int]], np.ndarray],
    threads: int = 1,
    turn: AbstractContextManager[None] | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
    keep: bool = True,
) -> np.ndarray:
    """Return one array per image from the cache `name`. Those that it lacks are computed in `turn`.

    Without `keep` it only fills the cache, and the result is empty.
    """
    cache = BlobCache(name)
    places: dict[str, list[int]] = {}
    for row, key in enumerate(_keys(images)):
        places.setdefault(key, []).append(row)
    result: np.ndarray = np.empty((len(images) if keep else 0, *shape), dtype)
    size = math.prod(shape) * result.itemsize

    def look_up() -> list[str]:
        for key, value in cache.find(list(places)):
            if len(value) == size:
                rows = places.pop(key)
                if keep:
                    result[rows] = np.frombuffer(value, dtype).reshape(shape)
        return list(places)

    def fill(chunk: Sequence[str]) -> int:
        values = dict(zip(chunk, compute([places[key][0] for key in chunk]), strict=True))
        cache.store({key: value.tobytes() for key, value in values.items()})
        if keep:
            for key, value in values.items():
                result[places[key]] = value
        return len(chunk)

    if look_up():
        with turn or nullcontext(), ThreadPoolExecutor(threads) as pool:
            missing = look_up()  # Another process may have had them in its turn.
            chunks = [missing[start : start + CHUNK] for start in range(0, len(missing), CHUNK)]
            try:
                for done in accumulate(pool.map(fill, chunks), initial=0):
                    progress(done, len(missing))
            finally:
                pool.shutdown(cancel_futures=True)
    return result


def _keys(images: ImageTable) -> list[str]:
    """The cache's keys: each image's content, and whatever changes how it is decoded."""
    how = images.rendering
    if images.store is None:
        reading = f"{how.channels} {how.version}"
        keys = [
            f"{ref} {reading} {(how.window, how.is_set) if is_deep else ''}"
            for ref, is_deep in zip(images.refs.tolist(), images.deep.tolist(), strict=True)
        ]
    else:
        pixels = np.load(images.store, mmap_mode="r")
        prefix = repr(images.native_shape).encode()
        keys = [hashlib.sha256(prefix + pixels[int(r)].tobytes()).hexdigest() for r in images.refs]
    return [f"{key} cropped" for key in keys] if how.crop else keys
