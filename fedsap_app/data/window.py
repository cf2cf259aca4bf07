"""One rule for images of over 8 bits: a window of values, the same for a whole source."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedsap_app.data.formats.files import Decoder
from fedsap_app.data.formats.picture import Range

FULL_SCALES = (1, 255, 1023, 4095, 16383, 65535)  # Floats, and sensors of 8 to 16 bits.
OVERSHOOT = 0.02  # Of a full scale, which resampling and noise may pass.
STRAY_SPANS = 3  # How far beyond the others a file must reach to be left out of the window.
FLAT = 20  # Levels of 255. An image that spans fewer shows next to nothing.
PADDING_BELOW = -1500  # A lone value down there, such as −9999, marks where there is no data.
SAMPLE = 2**18  # Values from which an image's range is taken.


def value_range(values: np.ndarray) -> Range:
    """An image's range, without the outermost thousandth at each end, NaN or padding."""
    step = max(1, int((values.size / SAMPLE) ** 0.5))
    sample = values[::step, ::step].ravel()
    sample = np.sort(sample[np.isfinite(sample)])
    if len(sample) and sample[0] < PADDING_BELOW and len(rest := sample[sample > sample[0]]):
        sample = rest if rest[0] - float(sample[0]) > (rest[-1] - float(rest[0])) / 2 else sample
    if not len(sample):
        return 0.0, 0.0
    trim = max(1, len(sample) // 1000) if len(sample) > 2 else 0
    low, high = float(sample[trim]), float(sample[-1 - trim])
    return (low, high) if low < high else (float(sample[0]), float(sample[-1]))


def common_range(ranges: Sequence[Range]) -> Range:
    """What these images span together, without a few that lie far beyond the rest."""
    lows, highs = np.array(ranges).T
    low, high = np.quantile(lows, 0.1, method="lower"), np.quantile(highs, 0.9, method="higher")
    reach = STRAY_SPANS * (high - low) or np.inf
    return float(lows[lows >= low - reach].min()), float(highs[highs <= high + reach].max())


def window_for(values: Range) -> Range:
    """A sensor's full scale if the values fill a fair part of one, so that sites agree on it."""
    low, high = values
    for scale in FULL_SCALES:
        fits = -OVERSHOOT * min(scale, 255) <= low and high <= (1 + OVERSHOOT) * scale
        if fits and (high == low or (high - low >= scale / 5 and low <= scale / 2)):
            return 0.0, float(scale)
    return low, high if high > low else low + max(1.0, abs(low))


def to_8_bits(values: np.ndarray, window: Range) -> np.ndarray:
    """Scale a window to 0–255.

    It works in strips, since a large image as floats takes gigabytes.
    """
    low, high = window
    result = np.empty(values.shape, np.uint8)
    rows = max(1, 2**22 * len(values) // max(values.size, 1))
    for start in range(0, len(values), rows):
        strip = values[start : start + rows].astype(np.float64).clip(low, high)
        result[start : start + rows] = np.rint(np.nan_to_num((strip - low) * (255 / (high - low))))
    return result


def levels(values: Range, window: Range) -> float:
    """How many of the 255 levels such an image spans."""
    low, high = (min(max(value, window[0]), window[1]) for value in values)
    return float(255 * (high - low) / (window[1] - window[0]))


def as_text(window: Range) -> str:
    return "{:g},{:g}".format(*window)


@dataclass(frozen=True)
class Rendering:
    """How a source's images become a model's pixels. It is stored with the model."""

    window: Range | None = None  # None scales each deep image by itself.
    usual: Range | None = None  # What the source's deep images span.
    is_set: bool = False  # By the user, so that it also replaces a DICOM file's own window.
    crop: bool = False
    channels: tuple[int, ...] = ()  # As `data.channels`.
    version: int = 3  # Of the rules for decoding. `results/migrations` has the earlier ones.

    @classmethod
    def of(
        cls,
        ranges: Sequence[Range],
        window: Range | None,
        crop: bool,
        channels: tuple[int, ...] = (),
    ) -> "Rendering":
        usual = common_range(ranges) if len(ranges) else None
        return cls(
            window or (usual and window_for(usual)), usual, window is not None, crop, channels
        )

    def decoder(self, side: int) -> Decoder:
        return Decoder(side, self.channels)

    def window_of(self, values: np.ndarray) -> Range:
        return self.window or window_for(value_range(values))

    def misses(self, values: Range) -> bool:
        """Whether a deep image with this range is on another scale than the source's."""
        if self.window is None:
            return True
        low, high = min(*self.window, *self.usual or ()), max(*self.window, *self.usual or ())
        margin = (high - low) / 4
        usually = levels(self.usual or self.window, self.window)
        is_faint = levels(values, self.window) < min(FLAT, usually / 12)
        return values[0] < low - margin or values[1] > high + margin or is_faint
