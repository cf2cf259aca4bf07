"""Deep images: one window for a source, in every format, and kept with the model."""

import struct
import subprocess
import sys

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image
from pillow_heif import from_pillow
from sklearn.datasets import load_sample_image

import fedsap_app
from fedsap_app import Classifier, InputError, load_settings
from fedsap_app.config.keys import DataSettings
from fedsap_app.data.partitions import whole
from fedsap_app.data.pixels import decode, load_pixels
from fedsap_app.data.sources.opening import open_source
from fedsap_app.data.window import Rendering, common_range, value_range, window_for
from fedsap_app.results.migrations.images import with_rendering
from tests.commands import cli
from tests.support import digits, small_run

PHOTO = Image.fromarray(load_sample_image("china.jpg")).resize((48, 32))
IMAGES, LABELS = (array[:40] for array in digits())


def write_dicom(path, values, kind="MONOCHROME2", **tags):
    file = pydicom.Dataset()
    file.SOPClassUID = pydicom.uid.CTImageStorage
    file.set_pixel_data(values, kind, 8 * values.itemsize)
    file.update(tags)
    file.save_as(path, enforce_file_format=True)


def colour(values):
    return np.dstack([values] * 3)


WRITERS = {
    "grey.png": lambda path, v: Image.fromarray(v).save(path),
    "colour.png": lambda path, v: path.write_bytes(imagecodecs.png_encode(colour(v))),
    "alpha.png": lambda path, v: path.write_bytes(
        imagecodecs.png_encode(np.dstack([v, v, v, np.full_like(v, 65535)]))
    ),
    "colour.ppm": lambda path, v: path.write_bytes(
        b"P6 8 8 65535\n" + colour(v).astype(">u2").tobytes()
    ),
    "lzw.tif": lambda path, v: tifffile.imwrite(
        path, colour(v), photometric="rgb", compression="lzw"
    ),
    "planar.tif": lambda path, v: tifffile.imwrite(
        path, np.stack([v] * 3), photometric="rgb", planarconfig="separate", byteorder=">"
    ),
    "white-is-zero.tif": lambda path, v: tifffile.imwrite(path, ~v, photometric="miniswhite"),
    "signed.tif": lambda path, v: tifffile.imwrite(path, v.astype("i4") - 70000),
    "double.tif": lambda path, v: tifffile.imwrite(path, v * 1e-7),
    "signed.dcm": lambda path, v: write_dicom(path, v, RescaleSlope=2, RescaleIntercept=-1024),
    "inverted.dcm": lambda path, v: write_dicom(path, ~v, "MONOCHROME1"),
}


def decoded(source, **settings):
    """Each file's pixels by its number, and the data set."""
    own = load_settings(
        None, {"data.source": source} | {f"data.{k}": v for k, v in settings.items()}
    )
    divided = whole(open_source(own.data), "", own)
    images = divided.table_of(divided.rows(0))
    order = np.argsort([int(origin.split("/")[-1].split("-")[0]) for origin in images.origins])
    return load_pixels(images, (8, 8, 1))[order, ..., 0].astype(int), divided.images


def write_source(root, name, images, labels=LABELS):
    for number, (values, label) in enumerate(zip(images, labels, strict=True)):
        (root / str(label % 2)).mkdir(parents=True, exist_ok=True)
        WRITERS[name](root / str(label % 2) / f"{number}-{name}", values)
    return root


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_every_depth_and_format_gives_the_8_bit_picture(tmp_path, name, bits):
    values = np.rint(IMAGES * ((2**bits - 1) / 255)).astype(np.uint16)
    values[np.random.default_rng(bits).integers(40), 0, 0] = 65535  # A hot pixel.
    pixels, _ = decoded(write_source(tmp_path, name, values))
    assert np.abs(pixels - IMAGES)[:, 1:].max() <= 1


def test_the_window_by_hand():
    assert window_for((40, 3900)) == (0, 4095)
    assert window_for((-0.01, 1.02)) == (0, 1)
    assert window_for((5000, 9000)) == (0, 16383)
    assert window_for((5000, 6000)) == (5000, 6000)
    assert window_for((-900, -100)) == (-900, -100)
    assert common_range([(0, 100)] * 20 + [(-50, 350), (0, 60000)]) == (-50, 350)


def test_infinity_and_a_stray_file_cost_no_contrast(tmp_path):
    values = (IMAGES / 255).astype(np.float32)
    values[0, 0, :3], values[1] = (np.inf, np.nan, 1.02), values[1] * 60000
    for number, image in enumerate(values):
        (tmp_path / str(number % 2)).mkdir(exist_ok=True)
        tifffile.imwrite(tmp_path / str(number % 2) / f"{number}-.tif", image)
    pixels, dataset = decoded(tmp_path)
    assert (pixels[2:] == IMAGES[2:]).all()
    assert pixels[0, 0, :3].tolist() == [255, 0, 255]
    assert "1 images are on another scale than the window 0,1" in dataset.notes[0]
    assert (decoded(tmp_path, window="0,2")[0][2:] == np.rint(values[2:] * 127.5)).all()
    assert "nearly flat" in decoded(tmp_path, window="0,100")[1].notes[0]


def test_dicom_rescale_window_and_patients(tmp_path):
    stored = np.tile(np.array([0, 432, 482, 532, 582, 632, 700, 2000], np.int16), (8, 1))
    tags = {"RescaleSlope": 2, "RescaleIntercept": -1024, "WindowCenter": [40, 0]}
    for number in range(8):
        (tmp_path / str(number % 2)).mkdir(exist_ok=True)
        path = tmp_path / str(number % 2) / f"{number}-IM"
        write_dicom(path, stored, WindowWidth=[401, 9], PatientID=f"P{number // 2}", **tags)
    pixels, dataset = decoded(tmp_path)
    # −1024, −160, −60, 40, 140, 240, … in a window from −160.5 to 239.5.
    assert pixels[0, 0].tolist() == [0, 0, 64, 128, 192, 255, 255, 255]
    assert decoded(tmp_path, window="-60,40")[0][0, 0].tolist() == [0, 0, 0, *[255] * 5]
    assert np.unique(dataset.groups, return_counts=True)[1].tolist() == [2, 2, 2, 2]


def test_heic_and_a_mistyped_exif_tag(tmp_path):
    from_pillow(PHOTO).save(tmp_path / "x.heic", quality=95)
    tags = struct.pack("<HHHIHH", 2, 0x0112, 3, 1, 6, 0) + struct.pack(
        "<HHI4s", 0x011A, 2, 3, b"72"
    )
    exif = b"Exif\0\0II*\0\x08\0\0\0" + tags + bytes(4)
    PHOTO.rotate(90, expand=True).save(tmp_path / "x.jpg", exif=exif, quality=95)
    for name in "x.heic", "x.jpg":
        assert np.abs(decode(tmp_path / name, (32, 48, 3)) - np.asarray(PHOTO, int)).mean() < 6


def test_the_centre_crop(tmp_path):
    PHOTO.save(tmp_path / "x.png")
    cropped = decode(tmp_path / "x.png", (32, 32, 3), Rendering(crop=True))
    assert (cropped == np.asarray(PHOTO)[:, 8:40]).all()


def test_a_model_without_a_window_decodes_as_it_was_trained(tmp_path):
    values = np.full((8, 8), 4000, np.uint16)
    for name, white, expected in (
        ("grey.png", 4095, 249),
        ("grey.png", 65535, 16),
        ("colour.png", 4095, 15),
    ):
        WRITERS[name](tmp_path / name, values)
        stored = with_rendering({"white_level": white})["rendering"]
        assert decode(tmp_path / name, (8, 8, 1), stored)[0, 0, 0] == expected


def test_the_model_keeps_its_window_and_warns_outside_it(tmp_path):
    source = write_source(tmp_path / "12", "grey.png", IMAGES.astype(np.uint16) * 16)
    other = write_source(tmp_path / "16", "grey.png", IMAGES.astype(np.uint16) * 257)
    settings = {"data.source": source, "data.partition": "auto", "clients": 1, "data.crop": True}
    assert "data.window=0,4095" in str(fedsap_app.inspect(None, settings))
    model = small_run(tmp_path / "run", settings).folder / "clients/0"
    assert not any(each.outside_window for each in Classifier(model).predict(source))
    assert len(Classifier(model).evaluate(other).outside_window) == 40
    assert (
        "40 images lie outside this model's window, 0,4095" in cli("predict", model, other).stderr
    )


def test_the_preview_shows_the_images_and_replaces_only_itself(sites, tmp_path):
    for _ in range(2):
        fedsap_app.inspect(
            None, {"data.source": sites, "data.partition": "auto"}, preview=tmp_path / "p.png"
        )
    assert (np.asarray(Image.open(tmp_path / "p.png").convert("L")) < 30).mean() > 0.1
    with pytest.raises(InputError, match="no earlier preview"):
        fedsap_app.inspect(preview=next(sites.rglob("*.png")))


def test_two_very_large_deep_images_take_under_a_gigabyte(tmp_path):
    ramp = np.arange(8900, dtype=np.uint16)
    content = imagecodecs.png_encode(np.ascontiguousarray(np.broadcast_to(ramp, (8900, 8900))), 1)
    for label in "ab":
        (tmp_path / label).mkdir()
        (tmp_path / label / "x.png").write_bytes(content)
    script = """
import pathlib, sys
from fedsap_app.config.keys import DataSettings
from fedsap_app.data.pixels import decode
from fedsap_app.data.sources.opening import open_source
found = open_source(DataSettings(source=sys.argv[1]))
each = [decode(pathlib.Path(path), (8, 8, 3), found.rendering) for path in found.origins]
print(sum(pixels.max() > 100 for pixels in each))
print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    read, kilobytes = map(int, done.stdout.split())
    assert read == 2 and kilobytes < 10**6


def test_padding_stays_out_of_the_window_and_small_bright_spots_are_pointed_out(tmp_path):
    padded = np.pad(IMAGES[0] / 255, 2, constant_values=-9999)
    assert window_for(value_range(padded)) == (0, 1)
    noise = np.random.default_rng(0).integers(280, 320, (4, 128, 128), np.uint16)
    noise[:, :3, :3] = 4000
    notes = open_source(
        DataSettings(source=str(write_source(tmp_path, "grey.png", noise, range(4))))
    ).notes
    assert "set data.window=280,4000" in notes[0]
