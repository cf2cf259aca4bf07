"""A pydicom plug-in that decodes the compression of hospital archives through imagecodecs."""

from typing import Any

import imagecodecs
import numpy as np
from pydicom import uid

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
