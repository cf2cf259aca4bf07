"""The pixels behind a table's rows, and whatever is computed from them and then cached."""

import hashlib
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import accumulate, groupby
from pathlib import Path

import numpy as np

from fedsap_app.common.errors import InputError
from fedsap_app.common.files import file_digest
from fedsap_app.data.cache import BlobCache
from fedsap_app.data.pixels import Shape, conform, decode_frames
from fedsap_app.data.table import ImageTable, Pixels, file_and_frame

CHUNK = 32


def load_pixels(images: ImageTable, shape: Shape, threads: int = 1, keep: bool = True) -> Pixels:
    """All images at `shape`. Files are decoded once, into the cache. `keep` is as for `cached`."""
    if images.store:
        return decode_rows(images, range(len(images) if keep else 0), shape)
    name, decode = "pixels-{}x{}x{}".format(*shape), partial(decode_rows, images, shape=shape)
    return cached(images, name, shape, np.uint8, decode, threads, keep=keep)


def decode_rows(images: ImageTable, rows: Sequence[int], shape: Shape) -> Pixels:
    """Raises `InputError` if a file has changed or gone."""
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
    path, refs = Path(images.origins[rows[0]]), [file_and_frame(images.refs[r]) for r in rows]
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
    """One array per image from the cache `name`. Those that it lacks are computed in `turn`.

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
        pixels, prefix = np.load(images.store, mmap_mode="r"), repr(images.native_shape).encode()
        keys = [hashlib.sha256(prefix + pixels[int(r)].tobytes()).hexdigest() for r in images.refs]
    return [f"{key} cropped" for key in keys] if how.crop else keys
