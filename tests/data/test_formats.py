"""Channels, frames, transparency and compression: nothing that a file holds is dropped."""

import csv
import io
import json
import warnings
from pathlib import Path

import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image, ImageOps
from pydantic import TypeAdapter
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi_lut

from fedsap_app import Classifier, InputError
from fedsap_app.data.formats.dicom import _add_codecs
from fedsap_app.data.formats.files import Decoder, UnreadableImage, opened
from fedsap_app.data.pixels import decode, decode_frames
from fedsap_app.data.window import Rendering
from fedsap_app.results.migrations.images import with_rendering
from tests.commands import cli
from tests.data import layouts
from tests.pictures import picture
from tests.support import NAMES, FaultyGrid, site_node, small_run

SHAPE = (24, 24, 3)
BANDS = np.stack([np.asarray(picture(n, side=24)) for n in range(13)])
DEEP = np.rint(BANDS * (4095 / 255)).astype("<u2")
FULL = Rendering((0, 4095))


def tags(**values):
    found = pydicom.Dataset()
    found.update(values)
    return found


def dicom(path, values, syntax=uid.ExplicitVRLittleEndian, encode=None, **further):
    file = tags(
        SOPClassUID=uid.CTImageStorage, SOPInstanceUID=uid.generate_uid(), Rows=24, Columns=24
    )
    file.update({"SamplesPerPixel": 1, "BitsAllocated": 16, "BitsStored": 12, "HighBit": 11})
    file.update({"PixelRepresentation": 0, "PhotometricInterpretation": "MONOCHROME2"})
    file.update({"NumberOfFrames": values.size // 24**2} | further)
    file.file_meta = pydicom.FileMetaDataset()
    file.file_meta.TransferSyntaxUID = syntax
    content = encapsulate([bytes(encode(values))]) if encode else values.tobytes()
    file.add_new("PixelData", "OB" if encode else "OW", content)
    path.parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)
    return path


def volume(path, slices):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(slices.T.astype("i2"), np.diag([-1, -1, 1, 1])), path)
    return path


def shows(pixels, bands, within=1):
    return np.abs(pixels.astype(int) - np.moveaxis(BANDS[bands], 0, -1)).max() <= within


def test_channels_as_pages_are_all_used(tmp_path):
    for count in 2, 3:
        tifffile.imwrite(tmp_path / "a.tif", DEEP[:count], imagej=True, metadata={"axes": "CYX"})
        assert shows(decode(tmp_path / "a.tif", SHAPE, FULL)[..., :count], [*range(count)])
    stored = with_rendering({"rendering": {"window": [0, 4095]}})["rendering"]
    assert shows(decode(tmp_path / "a.tif", SHAPE, stored), [0, 0, 0])


@pytest.mark.parametrize(("stored", "corner"), [({}, 255), ({"whole_file": True}, 0)])
def test_an_earlier_model_still_lays_a_white_shape_over_white(tmp_path, stored, corner):
    shape = np.full((16, 16, 4), 255, np.uint8)
    shape[:8, :8, 3] = 0
    Image.fromarray(shape).save(tmp_path / "a.png")
    given = with_rendering({"rendering": {"window": None, **stored}})["rendering"]
    rendering = TypeAdapter(Rendering).validate_python(given)
    assert decode(tmp_path / "a.png", (16, 16, 3), rendering)[0, 0, 0] == corner
    again = with_rendering({"rendering": vars(rendering)})["rendering"]
    assert type(TypeAdapter(Rendering).validate_python(again)) is type(rendering)


@pytest.mark.parametrize(
    ("bands", "options"),
    [
        (np.moveaxis(BANDS[:4], 0, -1), {"photometric": "minisblack", "planarconfig": "contig"}),
        (BANDS[:4], {"photometric": "minisblack", "planarconfig": "separate"}),
        (np.moveaxis(BANDS[:4], 0, -1), {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        (np.moveaxis(DEEP, 0, -1), {"photometric": "minisblack", "planarconfig": "contig"}),
    ],
)
def test_further_bands_need_a_choice(tmp_path, bands, options):
    for name in "ab":
        (tmp_path / name).mkdir()
        tifffile.imwrite(tmp_path / name / "1.tif", bands, **options)
    assert f"{min(bands.shape)} channels; choose up to three" in layouts.refusal(tmp_path)
    found = layouts.opened(tmp_path, "data.channels=4,3,2")
    assert shows(decode(tmp_path / "a/1.tif", SHAPE, found.rendering), [3, 2, 1])
    assert "names number 14" in layouts.refusal(tmp_path, "data.channels=14")


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_infrared_is_not_transparency(tmp_path, suffix):
    path, colour = tmp_path / f"a.{suffix}", np.moveaxis(BANDS[:3], 0, -1)
    Image.fromarray(np.dstack([colour, BANDS[3] // 2 + 60])).save(path)
    with pytest.raises(UnreadableImage, match=r"data\.channels"):
        decode(path, SHAPE)
    assert shows(decode(path, SHAPE, Rendering(channels=(1, 2, 3))), [0, 1, 2])


def test_a_picture_that_lies_in_its_transparency_stays_visible(tmp_path):
    seen = np.uint8(BANDS[0] > 127) * np.uint8(255)
    for ink, expected in (255, seen), (0, 255 - seen):
        Image.fromarray(np.dstack([np.full((24, 24, 3), ink, "u1"), seen])).save(tmp_path / "a.png")
        assert np.array_equal(decode(tmp_path / "a.png", SHAPE)[..., 0], expected)


def test_every_kind_of_stack_gives_its_frames(tmp_path):
    first, *rest = map(Image.fromarray, BANDS[:5])
    for name in "a.gif", "b.tif":
        first.save(tmp_path / name, save_all=True, append_images=rest)
    tifffile.imwrite(tmp_path / "c.tif", DEEP[:5], imagej=True, metadata={"axes": "ZYX"})
    dicom(tmp_path / "d.dcm", DEEP[:5])
    volume(tmp_path / "e.nii.gz", DEEP[:5])
    for path in tmp_path.iterdir():
        frames = [pixels for pixels, _ in decode_frames(path, SHAPE, FULL)]
        assert [shows(pixels, [n] * 3) for n, pixels in enumerate(frames)] == [True] * 5, path


def test_a_volumes_slices_are_one_group_from_run_to_predict(tmp_path):
    for number in range(40):
        shown = [picture(10 * number + n, None if n < 2 else number % 2, 24) for n in range(5)]
        volume(tmp_path / "data" / NAMES[number % 2] / f"{number}.nii.gz", np.stack(shown) * 16.0)
    settings = {"data.source": tmp_path / "data", "data.partition": "auto", "clients": 1}
    run = small_run(tmp_path / "run", settings | {"data.unit": "group", "rounds": 8})
    model, figures = run.folder / "clients/0", run.summary["model"]
    assert figures["test_images"] == 5 * figures["test_cases"]
    assert figures["accuracy"] > 0.8
    again = Classifier(model).evaluate(model / "images.csv", "test")
    assert (again.accuracy, again.test_images) == (figures["accuracy"], figures["test_images"])
    assert Classifier(model).evaluate(tmp_path / "data").test_cases < 20
    rows = list(csv.DictReader(io.StringIO(cli("predict", model, tmp_path / "data/one").stdout)))
    assert [(row["images"], row["group"]) for row in rows] == [("5", row["path"]) for row in rows]
    assert len(rows) == 20
    assert {row["frame"] for row in rows} <= set("12345")


def test_rescale_and_window_count_wherever_they_stand(tmp_path):
    scale, view = (
        {"RescaleSlope": 1, "RescaleIntercept": -1024},
        {"WindowCenter": 40, "WindowWidth": 401},
    )
    stored = np.rint(BANDS[0] * (400 / 255) - 160 + 1024).astype("<u2")
    group = [
        tags(PixelValueTransformationSequence=[tags(**scale)], FrameVOILUTSequence=[tags(**view)])
    ]
    places = (
        scale | view,
        {"SharedFunctionalGroupsSequence": group},
        {"PerFrameFunctionalGroupsSequence": group},
    )
    for place in places:
        for rendering in Rendering(), Rendering((-160, 240), is_set=True):
            assert shows(
                decode(dicom(tmp_path / "a.dcm", stored, **place), SHAPE, rendering), [0] * 3
            )


def test_a_lookup_table_and_a_sigmoid_are_pydicoms(tmp_path):
    table = tags(LUTDescriptor=[4096, 0, 16])
    table.add_new(
        "LUTData", "US", np.rint(np.linspace(0, 1, 4096) ** 0.5 * 65535).astype(int).tolist()
    )
    sigmoid = {"WindowCenter": 2000, "WindowWidth": 1500, "VOILUTFunction": "SIGMOID"}
    for view, top in ({"VOILUTSequence": [table]}, 65535), (sigmoid, 4095):
        file = pydicom.dcmread(path := dicom(tmp_path / "a.dcm", DEEP[0], **view))
        expected = apply_voi_lut(file.pixel_array, file) * (255 / top)
        assert np.abs(decode(path, SHAPE)[..., 0] - expected).max() <= 1


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (
            uid.JPEGLosslessSV1,
            lambda v: imagecodecs.jpeg8_encode(v, lossless=True, predictor=1, bitspersample=12),
        ),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (uid.JPEGExtended12Bit, lambda v: imagecodecs.jpeg8_encode(v, 100, bitspersample=12)),
    ],
)
def test_the_compression_of_hospital_archives(tmp_path, syntax, encode):
    assert shows(decode(dicom(tmp_path / "a.dcm", DEEP[0], syntax, encode), SHAPE, FULL), [0] * 3)


def test_further_formats(tmp_path):
    for name in "a.avif", "a.jp2", "a.qoi", "a.tga":
        Image.fromarray(BANDS[0]).convert("RGB").save(tmp_path / name, quality=100)
    (tmp_path / "a.jxl").write_bytes(imagecodecs.jpegxl_encode(DEEP[0], lossless=True))
    assert all(shows(decode(path, SHAPE, FULL), [0] * 3, 3) for path in tmp_path.iterdir())


def bundled_files():
    files = Path(pydicom.__file__).parent.glob("data/test_files/*.dcm")
    with warnings.catch_warnings(action="ignore"):
        return sorted(path for path in files if "PixelData" in pydicom.dcmread(path, force=True))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("path", bundled_files(), ids=lambda path: path.name)
def test_pydicoms_own_files_decode_as_its_pipeline_does(path):
    def ours():
        with opened(path, Decoder(10**5)) as frames:
            return np.stack([np.asarray(frames.read(n).content) for n in range(frames.length)])

    _add_codecs()
    file = pydicom.dcmread(path, force=True)
    try:
        expected = file.pixel_array
    except Exception:
        with pytest.raises(UnreadableImage) as refusal:
            ours()
        assert len(refusal.value.reason) > 10
        return
    if file.PhotometricInterpretation == "PALETTE COLOR":
        expected = apply_color_lut(expected, file) >> 8
    elif file.SamplesPerPixel == 1:
        expected = apply_modality_lut(expected, file)
    assert np.array_equal(ours().squeeze(), expected.squeeze())


def test_sites_with_different_windows_do_not_pool(tmp_path, caplog):
    for site, top in ("north", 1023), ("south", 4095):
        for n in range(24):
            (folder := tmp_path / "data" / site / NAMES[n % 2]).mkdir(parents=True, exist_ok=True)
            tifffile.imwrite(
                folder / f"{n}.tif", (np.asarray(picture(n, n % 2, 24)) * (top / 255)).astype("u2")
            )
    nodes = [site_node(tmp_path, site) for site in ("north", "south")]
    with pytest.raises(InputError, match=r"Set data\.window=0,4095"):
        FaultyGrid(nodes).serve(tmp_path / "run", {"rounds": 1})
    FaultyGrid(nodes).serve(tmp_path / "one", {"rounds": 1, "data.window": "0,4095"})
    assert "another window" not in caplog.text
    owned = [
        node | {"description": json.dumps({"window": [0, top]})}
        for node, top in zip(nodes, (1023, 4095), strict=True)
    ]
    FaultyGrid(owned).serve(tmp_path / "two", {"rounds": 1})
    assert "another window" in caplog.text


def test_the_onnx_files_description_is_enough_to_repeat_predict(sites, tmp_path):
    import onnxruntime

    run = small_run(
        tmp_path / "run",
        {"data.source": sites, "data.partition": "auto", "clients": None, "data.crop": True},
    )
    classifier, exif = Classifier(run.folder / "clients/a"), Image.Exif()
    classifier.export_onnx(tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    steps = session.get_modelmeta().custom_metadata_map["preprocessing"]
    for words in (
        "draft(None, (64, 64))",
        "exif_transpose",
        "central square",
        "32x32",
        "BICUBIC",
        "antialias",
        "MONOCHROME1",
    ):
        assert words in steps
    exif[0x0112] = 6
    picture(1, 1).resize((600, 401)).convert("RGB").save(tmp_path / "a.jpg", exif=exif)
    with Image.open(tmp_path / "a.jpg") as image:
        image.draft(None, (64, 64))
        upright = ImageOps.exif_transpose(image)
    top = (upright.height - upright.width) // 2
    square = upright.crop((0, top, upright.width, top + upright.width)).resize(
        (32, 32), Image.BICUBIC
    )
    images = np.asarray(square, np.float32).transpose(2, 0, 1)[None] / 255
    expected = classifier.predict(tmp_path / "a.jpg")[0].probabilities
    assert np.allclose(
        session.run(["probabilities"], {"images": images})[0][0], expected, atol=1e-5
    )
