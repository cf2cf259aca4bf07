"""Every kind of TIFF shows its picture, and nothing else that the file holds is learned from."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from sklearn.datasets import load_sample_image

from fedsap_app.data.pixels import decode, decode_frames
from fedsap_app.data.window import Rendering

PHOTO = Image.fromarray(load_sample_image("flower.jpg")).resize((128, 128))
SHAPE = (32, 32, 3)


def difference(pixels, image=PHOTO):
    return np.abs(pixels - np.asarray(image.convert("RGB").resize((32, 32)), float)).mean()


@pytest.mark.parametrize(
    "options",
    [
        *({"compression": name} for name in ("jpeg", "jpeg2000", "jpegxl", "lerc", "webp", "lzw")),
        {"bigtiff": True, "byteorder": ">"},
        {"tile": (32, 32), "compression": "zstd"},
    ],
)
def test_every_compression_is_read(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", np.asarray(PHOTO), **options)
    assert difference(decode(tmp_path / "a.tif", SHAPE)) < 3


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        *((mode, None) for mode in ("1", "L", "LA", "P", "RGBA", "CMYK", "YCbCr", "LAB")),
        *(("1", name) for name in ("group3", "group4", "tiff_ccitt", "packbits")),
        *((mode, "jpeg") for mode in ("L", "RGB", "YCbCr", "CMYK")),
    ],
)
def test_what_pillow_writes_is_read_as_pillow_reads_it(tmp_path, mode, compression):
    written = PHOTO.convert(mode)
    written.save(tmp_path / "a.tif", compression=compression)
    expected = Image.open(tmp_path / "a.tif") if compression == "jpeg" else written
    assert difference(decode(tmp_path / "a.tif", SHAPE), expected) < 1


@pytest.mark.parametrize("compression", ["jpeg", "zlib"])
@pytest.mark.parametrize("is_flagged", [True, False])
def test_a_pyramid_with_a_thumbnail_and_a_label_is_one_image(tmp_path, compression, is_flagged):
    options = {"compression": compression, "metadata": None}
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(np.asarray(PHOTO.resize((20, 14))), subfiletype=int(is_flagged), **options)
        for level in range(3):
            smaller = np.asarray(PHOTO.reduce(2**level))
            file.write(smaller, subfiletype=int(is_flagged and level > 0), tile=(16, 16), **options)
        file.write(np.zeros((100, 120, 3), "u1"), description="Scanner\nlabel 120x100", **options)
    ((pixels, _),) = decode_frames(tmp_path / "a.tif", SHAPE, Rendering())
    assert difference(pixels) < 3


def test_twelve_bit_colour_in_jpeg_2000_looks_as_it_does_in_png(tmp_path):
    deep = np.asarray(PHOTO).astype("u2") * 16
    (tmp_path / "a.jp2").write_bytes(imagecodecs.jpeg2k_encode(deep, level=0))
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(deep))
    assert np.array_equal(*(decode(tmp_path / name, SHAPE) for name in ("a.jp2", "a.png")))
    assert difference(decode(tmp_path / "a.jp2", SHAPE)) < 1
