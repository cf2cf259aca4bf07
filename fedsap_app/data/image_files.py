"""Opening image files as cameras, scanners and microscopes write them, at their full depth."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from fedsap_app.common.errors import InputError
from fedsap_app.data.window import Range

MAX_PIXELS = 80_000_000
LARGE = 16_000_000  # Pixels. Such images are decoded one at a time.
FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM")
FORMAT_NAMES = "JPEG, PNG, BMP, TIFF, WebP, GIF, PPM, HEIC or DICOM"
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif"}
SUFFIXES |= {".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif", ".dcm", ".dicom", ".ima"}
TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
HEIF_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1", b"ftypmsf1", b"ftyphevc")
ORIENTATION = 0x0112

_large_image = threading.Lock()
logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # We name what cannot be read.


class UnreadableImage(InputError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot read {path}: {reason}. Replace or remove it.")
        self.reason = reason


@dataclass(frozen=True)
class Picture:
    """`content` is an 8-bit image, or deep values [height, width] or [height, width, channels]."""

    content: Image.Image | np.ndarray
    orientation: object = 1  # As EXIF numbers them.
    alpha: np.ndarray | None = None  # 8-bit, beside deep values.
    own_window: Range | None = None  # A DICOM file's.
    inverted: bool = False
    patient: str = ""

    @classmethod
    def of(cls, image: Image.Image) -> "Picture":
        image.load()
        orientation = 1
        with suppress(Exception):  # Cameras write every kind of broken EXIF.
            orientation = image.getexif().get(ORIENTATION, 1)
        return cls(np.asarray(image) if image.mode.startswith(("I", "F")) else image, orientation)


def is_image(path: Path) -> bool:
    """Scanners name DICOM files `IM0001`, or by a dotted number."""
    if not path.suffix or path.suffix[1:].isdecimal():
        with suppress(OSError):
            return path.is_file() and _start(path)[128:] == b"DICM"
    return path.suffix.lower() in SUFFIXES


@contextmanager
def opened(path: Path, side: int, pillow_only: bool = False) -> Iterator[Picture]:
    """The first frame. A JPEG may come at a fraction of its size, but no smaller than `side`.

    `pillow_only` reads PNG and TIFF as the models without a window were trained on them.
    """
    warnings.filterwarnings("ignore", module=r"PIL\.|pydicom\.")
    try:
        with ExitStack() as stack:
            yield _read(path, side, pillow_only, stack)
    except Image.DecompressionBombError:
        limit = f"over {MAX_PIXELS // 10**6} megapixels, the limit; shrink it or cut it into tiles"
        raise UnreadableImage(path, limit) from None
    except UnidentifiedImageError:
        raise UnreadableImage(path, f"not a {FORMAT_NAMES} image") from None
    except ModuleNotFoundError as error:  # No fault of the file's.
        raise InputError(f"Cannot read {path}: {error}. Install FedSAP again.") from None
    except Exception as error:  # Decoders raise anything at a damaged file.
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise UnreadableImage(path, " ".join(reason.split())[:300]) from None


def _start(path: Path) -> bytes:
    if path.exists() and not path.is_file():  # Opening a pipe would wait for ever.
        raise ValueError("not a file")
    with path.open("rb") as file:
        return file.read(132)


def _admit(pixels: int, stack: ExitStack) -> None:
    if pixels > MAX_PIXELS:
        raise Image.DecompressionBombError
    if pixels > LARGE:
        stack.enter_context(_large_image)


def _read(path: Path, side: int, pillow_only: bool, stack: ExitStack) -> Picture:
    start = _start(path)
    if start[128:] == b"DICM":
        return _read_dicom(path, stack)
    if start[:4] in TIFF_STARTS and not pillow_only and (deep := _read_deep_tiff(path, stack)):
        return deep
    formats = _heif() if start[4:12] in HEIF_BRANDS else FORMATS
    image = stack.enter_context(Image.open(path, formats=formats))
    _admit(image.width * image.height, stack)
    # Pillow keeps only the upper byte of 16-bit colour.
    if image.format == "PNG" and start[24] == 16 and start[25] and not pillow_only:
        from imagecodecs import png_decode

        exif = Image.Exif()
        with suppress(Exception):
            exif.load(image.info["exif"])
        return _with_alpha(png_decode(path.read_bytes()), exif.get(ORIENTATION))
    if start[:2] == b"P6" and image.tile[0].args[-1] == 65535:  # type: ignore[index]
        shape = image.height, image.width, 3
        values = np.fromfile(path, ">u2", int(np.prod(shape)), offset=image.tile[0].offset)
        return Picture(values.reshape(shape))
    image.draft(None, (side, side))
    return Picture.of(image)


def _with_alpha(values: np.ndarray, orientation: object) -> Picture:
    if values.shape[-1] not in (2, 4):
        return Picture(values, orientation)
    alpha = np.nan_to_num(values[..., -1])
    opaque = float(alpha.max()) or 1.0  # 12-bit cameras write 4095.
    return Picture(values[..., :-1], orientation, (alpha / np.float32(opaque) * 255).astype("u1"))


def _heif() -> tuple[str]:
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        raise ValueError("HEIC needs the heic extra: pip install '.[heic]'") from None
    register_heif_opener()
    return ("HEIF",)


def _read_deep_tiff(path: Path, stack: ExitStack) -> Picture | None:
    from tifffile import PHOTOMETRIC, TiffFile

    page = stack.enter_context(TiffFile(path)).pages.first
    if np.max(page.bitspersample) <= 8:
        return None
    _admit(page.imagewidth * page.imagelength * page.imagedepth, stack)
    channels = 3 if page.photometric == PHOTOMETRIC.RGB else 1
    has_alpha = page.samplesperpixel == channels + 1 and page.extrasamples in ((1,), (2,))
    if page.photometric > PHOTOMETRIC.RGB or (
        page.samplesperpixel not in (1, 3, channels + (channels == 3)) and not has_alpha
    ):
        raise ValueError(f"{page.samplesperpixel} deep channels that are neither grey nor RGB")
    values = page.asarray(squeeze=False)[:, 0]  # [planes, height, width, samples]
    values = values[0] if len(values) == 1 else np.moveaxis(values[..., 0], 0, -1)
    inverted = page.photometric == PHOTOMETRIC.MINISWHITE
    if inverted and values.dtype.kind == "u":
        values[..., 0], inverted = 2**page.bitspersample - 1 - values[..., 0], False
    orientation = page.tags.valueof(ORIENTATION)
    if has_alpha:
        return _with_alpha(values, orientation)
    return Picture(values[..., :3], orientation, inverted=inverted)


def _read_dicom(path: Path, stack: ExitStack) -> Picture:
    from pydicom import dcmread
    from pydicom.pixels import apply_color_lut, apply_modality_lut, pixel_array

    header = dcmread(path, stop_before_pixels=True)
    if "Rows" not in header:
        raise ValueError("a DICOM file without an image")
    _admit(header.Rows * header.Columns, stack)
    kind, patient = header.PhotometricInterpretation, str(header.get("PatientID") or "")
    is_deflated = header.file_meta.TransferSyntaxUID.is_deflated  # It cannot be read in part.
    values = pixel_array(dcmread(path) if is_deflated else path, index=0)
    if kind == "PALETTE COLOR":
        values = apply_color_lut(values, header)[..., :3]
        values = values if values.dtype == np.uint8 else (values >> 8).astype(np.uint8)
    if values.ndim == 3:
        content = Image.fromarray(values) if values.dtype == np.uint8 else values
        return Picture(content, patient=patient)
    is_plain = values.dtype == np.uint8 and header.get("RescaleSlope") in (None, 1)
    window = (0.0, 255.0) if is_plain and not header.get("RescaleIntercept") else None
    if header.get("WindowCenter") is not None and header.get("WindowWidth") is not None:
        centre, width = (
            float(np.ravel(header[f"Window{k}"].value)[0]) for k in ("Center", "Width")
        )
        # The linear function of the standard, part 3, C.11.2.1.2.
        window = (centre - width / 2, centre + width / 2 - 1) if width > 1 else window
    if None in (header.get("RescaleSlope"), header.get("RescaleIntercept")):
        header.pop("RescaleSlope", None)
    values = apply_modality_lut(values, header)
    return Picture(values, own_window=window, inverted=kind == "MONOCHROME1", patient=patient)
