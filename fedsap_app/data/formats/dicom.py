"""DICOM files: pydicom's steps from stored values to what a viewer shows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from pydicom import uid

from fedsap_app.data.formats.picture import Frames, Picture, PictureMaker

DECODERS = {
    **dict.fromkeys((uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1), "jpeg"),
    **dict.fromkeys((uid.JPEGLSLossless, uid.JPEGLSNearLossless), "jpegls"),
    **dict.fromkeys((uid.JPEG2000Lossless, uid.JPEG2000), "jpeg2k"),
    **dict.fromkeys((uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K), "jpeg2k"),
}
DECODER_DEPENDENCIES = dict.fromkeys(DECODERS, ("imagecodecs",))


def is_available(syntax: str) -> bool:
    return syntax in DECODERS


def decode_frame(source: bytes, runner: Any) -> bytes:
    codec = DECODERS[runner.transfer_syntax]
    # Named alike, the two colour spaces leave the samples as stored, and pydicom converts them.
    options = {"colorspace": "RGB", "outcolorspace": "RGB"} if runner.samples_per_pixel == 3 else {}
    values = getattr(imagecodecs, f"{codec}_decode")(source, **options if codec == "jpeg" else {})
    if runner.samples_per_pixel > 1:
        runner.set_option("planar_configuration", int(values.shape[-1] != runner.samples_per_pixel))
    return np.ascontiguousarray(
        values, f"<{values.dtype.kind}{runner.bits_allocated // 8}"
    ).tobytes()


def read_dicom(path: Path, maker: PictureMaker, ignored_tags: Sequence[str] = ()) -> Frames:
    from pydicom import dcmread
    from pydicom.pixels import pixel_array
    from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian

    _add_codecs()
    file = dcmread(path, force=True)
    if "Rows" not in file or not {"PixelData", "FloatPixelData", "DoubleFloatPixelData"} & {
        *file.dir()
    }:
        raise ValueError("a DICOM file without an image")
    if "TransferSyntaxUID" not in file.file_meta:
        is_implicit = file.original_encoding[0]
        file.file_meta.TransferSyntaxUID = (
            ImplicitVRLittleEndian if is_implicit else ExplicitVRLittleEndian
        )
    for tag in ignored_tags:
        file.pop(tag, None)
    maker.admit(file.Rows * file.Columns)

    def read(frame: int) -> Picture:
        picture = _shown(pixel_array(file, index=frame), file, frame, maker)
        return replace(picture, patient=str(file.get("PatientID") or ""))

    return Frames(int(file.get("NumberOfFrames") or 1), read)


@cache
def _add_codecs() -> None:
    from pydicom.pixels import get_decoder

    for syntax in DECODERS:
        decoder = get_decoder(syntax)
        if "imagecodecs" not in decoder.available_plugins:
            decoder.add_plugin("imagecodecs", (__name__, "decode_frame"))


def _shown(values: np.ndarray, file: Any, frame: int, maker: PictureMaker) -> Picture:
    from pydicom.pixels import apply_color_lut, apply_modality_lut

    kind = file.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        values = apply_color_lut(values, file)[..., :3]
        values = values if values.dtype == np.uint8 else (values >> 8).astype(np.uint8)
    if values.ndim == 3:
        return maker.from_array(values)
    scale, view = (
        _tags(file, frame, name)
        for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence")
    )
    is_plain = values.dtype == np.uint8 and scale.get("RescaleSlope") in (None, 1)
    is_plain &= not (scale.get("RescaleIntercept") or scale.get("ModalityLUTSequence"))
    window = (0.0, 1.0 if file.get("BitsAllocated") == 1 else 255.0) if is_plain else None
    if None in (scale.get("RescaleSlope"), scale.get("RescaleIntercept")):
        scale.pop("RescaleSlope", None)
    is_inverted = kind == "MONOCHROME1" or (file.get("PresentationLUTShape") == "INVERSE")
    picture = Picture(apply_modality_lut(values, scale), own_window=window, inverted=is_inverted)
    return _in_own_window(picture, view, file)


def _tags(file: Any, frame: int, sequence: str) -> Any:
    """Return the frame's tags, or those that all frames share, or else the file's own."""
    own = (file.get("PerFrameFunctionalGroupsSequence") or [])[frame : frame + 1]
    groups = [*own, *(file.get("SharedFunctionalGroupsSequence") or [])]
    return next((group[sequence][0] for group in groups if group.get(sequence)), file)


def _in_own_window(picture: Picture, view: Any, file: Any) -> Picture:
    from pydicom import Dataset
    from pydicom.pixels import apply_voi, apply_windowing

    values = np.asarray(picture.content)
    tags = Dataset()
    if (tables := view.get("VOILUTSequence")) and tables[0].get("LUTData"):
        tags.VOILUTSequence = tables
        tags.file_meta = file.file_meta
        top = 2.0 ** tables[0].LUTDescriptor[2] - 1
        return replace(
            picture, own_values=apply_voi(values.round().astype(int), tags), own_window=(0, top)
        )
    if view.get("WindowCenter") is None or view.get("WindowWidth") is None:
        return picture
    centre, width = (float(np.ravel(view[f"Window{k}"].value)[0]) for k in ("Center", "Width"))
    function = view.get("VOILUTFunction")
    if function in ("SIGMOID", "LINEAR_EXACT") and width > 0:
        tags.WindowCenter = centre
        tags.WindowWidth = width
        tags.VOILUTFunction = function
        tags.PhotometricInterpretation = "MONOCHROME2"
        tags.BitsStored = 8
        tags.PixelRepresentation = 0
        return replace(picture, own_values=apply_windowing(values, tags), own_window=(0, 255))
    # The linear function of the standard, part 3, C.11.2.1.2.
    linear = centre - width / 2, centre + width / 2 - 1
    return replace(picture, own_window=linear) if width > 1 else picture
