"""Recognising an image file, and handing it to the reader of its format."""

import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured
from PIL import Image, UnidentifiedImageError

from fedsap_app.common.errors import InputError
from fedsap_app.data.formats import photos
from fedsap_app.data.formats.picture import MAX_FRAMES, MAX_PIXELS, Frames, PictureMaker
from fedsap_app.data.formats.tiff import read_tiff

NIFTI = (".nii", ".nii.gz")
SUFFIXES = {*photos.SUFFIXES, *NIFTI, ".dcm", ".dicom", ".ima", ".btf", ".lsm"}
TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
RAW_SUFFIXES = (
    ".cr2",
    ".cr3",
    ".nef",
    ".arw",
    ".dng",
    ".raf",
    ".orf",
    ".rw2",
    ".czi",
    ".nd2",
    ".lif",
    ".oib",
    ".vsi",
)
REMEDIES = {  # For files that hold images in a form that is not read.
    "an archive; unpack it": ".zip .tar .tgz .gz .bz2 .xz .7z .rar .zst",
    "HDF5, which is not read; save its arrays in a .npz file, as x_train and y_train": (
        ".h5 .hdf5 .hdf .he5"
    ),
    "a bare array; save the arrays in one .npz file, as x_train and y_train": ".npy .mat",
    "a video; save its frames as images": ".mp4 .avi .mov .mkv .mpg .mpeg .webm .wmv",
    "a whole slide; cut it into tiles": ".svs .ndpi .mrxs .scn .bif .vms",
    "a volume in a format that is not read; convert it to NIfTI": ".mha .mhd .nrrd .mgz .mnc",
    "a camera's or microscope's own format; export it as TIFF": " ".join(RAW_SUFFIXES),
}
REMEDY_FOR = {suffix: text for text, suffixes in REMEDIES.items() for suffix in suffixes.split()}
NO_IMAGE = "not an image format that FedSAP reads"


def read_nifti(path: Path, maker: PictureMaker) -> Frames:
    """Read a NIfTI volume as slices.

    The slices are axial, unless the volume is thin along another axis. A fourth axis is one of
    channels, such as the sequences of an MRI study.
    """
    import nibabel

    logging.getLogger("nibabel.global").setLevel(logging.CRITICAL)
    volume: Any = nibabel.load(path)
    maker.admit(math.prod(sorted(volume.shape)[-2:]), math.prod(volume.shape))
    values = np.atleast_3d(np.asanyarray(volume.dataobj))
    values = structured_to_unstructured(values) if values.dtype.names else values
    values = nibabel.apply_orientation(values, nibabel.io_orientation(volume.affine))
    values, sizes = values.reshape(*values.shape[:3], -1), sorted(values.shape[:3])
    axis = values.shape.index(sizes[0]) if 2 * sizes[0] <= sizes[1] else 2
    # Rows run from the front or the top, and columns from the patient's right, as in DICOM.
    slices = np.moveaxis(values, axis, 0)[:, ::-1, ::-1].swapaxes(1, 2)
    return Frames(len(slices), lambda n: maker.from_array(np.ascontiguousarray(slices[n])))


class UnreadableImage(InputError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot read {path}: {reason}. Replace or remove it.")
        self.reason = reason


def split_name(name: str) -> tuple[str, str]:
    """A file's name without an image's ending, and that ending in lower case."""
    suffix = NIFTI[1] if name.lower().endswith(NIFTI[1]) else name[name.rfind(".") :].lower()
    return (name[: -len(suffix)], suffix) if suffix in SUFFIXES else (name, "")


def is_image(path: Path) -> bool:
    """Scanners name DICOM files `IM0001`, or by a dotted number."""
    if split_name(path.name)[1]:
        return True
    if not path.suffix or path.suffix[1:].isdecimal():
        with suppress(OSError):
            return path.is_file() and start_of(path)[128:] == b"DICM"
    return False


def why_no_image(path: Path) -> str:
    return REMEDY_FOR.get(path.suffix.lower(), NO_IMAGE)


@contextmanager
def opened(path: Path, decoder: "Decoder") -> Iterator[Frames]:
    warnings.filterwarnings("ignore", module=r"PIL\.|pydicom\.|nibabel\.")
    try:
        with decoder.stack:
            frames = decoder.read(path)
            if not 0 < frames.length <= MAX_FRAMES:
                raise ValueError(
                    f"{frames.length:,} frames, where the limit is 1 to {MAX_FRAMES:,}"
                )
            yield frames
    except Image.DecompressionBombError:
        limit = f"over {MAX_PIXELS // 10**6} megapixels, the limit; shrink it or cut it into tiles"
        raise UnreadableImage(path, limit) from None
    except UnidentifiedImageError:
        raise UnreadableImage(path, REMEDY_FOR.get(path.suffix.lower(), "not an image")) from None
    except ModuleNotFoundError as error:  # No fault of the file's.
        raise InputError(f"Cannot read {path}: {error}. Install FedSAP again.") from None
    except Exception as error:  # Decoders raise anything at a damaged file.
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise UnreadableImage(path, " ".join(reason.split())[:300]) from None


def start_of(path: Path) -> bytes:
    if not path.is_file() and path.exists():  # Opening a pipe would wait for ever.
        raise ValueError("not a file")
    with path.open("rb") as file:
        return file.read(132)


class Decoder(PictureMaker):
    """Hands a file to the reader of its format."""

    def read(self, path: Path) -> Frames:
        start = start_of(path)
        suffix = split_name(path.name)[1]
        if start[128:] == b"DICM":
            return self.read_dicom(path)
        if suffix in NIFTI:
            return read_nifti(path, self)
        if start[:4] in TIFF_STARTS:
            return self.read_tiff(path)
        try:
            return self.read_photo(path, start, suffix)
        except UnidentifiedImageError:
            if start[:2] not in (b"\x08\0", b"\x02\0"):  # Older DICOM files begin with a tag.
                raise
            return self.read_dicom(path)

    def read_photo(self, path: Path, start: bytes, suffix: str) -> Frames:
        return photos.read_photo(path, start, suffix, self)

    def read_tiff(self, path: Path) -> Frames:
        return read_tiff(path, self)

    def read_dicom(self, path: Path, ignored_tags: Sequence[str] = ()) -> Frames:
        from fedsap_app.data.formats.dicom import read_dicom  # pydicom takes a fifth of a second.

        return read_dicom(path, self, ignored_tags)
