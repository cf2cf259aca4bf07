"""Image folders and manifests as people really keep them."""

import os
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_image

import fedsap_app
from fedsap_app import InputError, load_settings
from fedsap_app.config.keys import DataSettings
from fedsap_app.config.schema import Settings
from fedsap_app.data.partitions import partition, whole
from fedsap_app.data.pixels import decode, load_pixels
from fedsap_app.data.sources.opening import open_source
from fedsap_app.data.table import TEST, TRAIN
from tests.support import small_run, write_class

PHOTO = Image.fromarray(load_sample_image("flower.jpg")).resize((96, 64))
GREY = np.asarray(PHOTO.convert("L"))


def census(source, **overrides):
    return fedsap_app.inspect("own-images", {"data.source": source, **overrides})


def splits_by_file(source):
    settings = load_settings("own-images", {"data.source": source})
    divided = partition(open_source(settings.data), settings)
    return dict(zip(divided.images.origins.tolist(), divided.splits.tolist(), strict=True))


@pytest.mark.parametrize(
    ("name", "image", "like"),
    [
        *((f"x.{suffix}", PHOTO, PHOTO) for suffix in ("JPG", "png", "bmp", "tiff", "webp", "ppm")),
        ("cmyk.jpg", PHOTO.convert("CMYK"), PHOTO),
        ("palette.png", PHOTO.quantize(), PHOTO),
        ("alpha.png", PHOTO.convert("RGBA"), PHOTO),
        ("clear.png", Image.new("LA", (9, 9), (0, 0)), Image.new("L", (9, 9), 255)),
        ("16.png", Image.fromarray(GREY.astype(np.uint16) * 257), PHOTO.convert("L")),
        ("12.tif", Image.fromarray(GREY.astype(np.uint16) * 16), PHOTO.convert("L")),
        ("float.tif", Image.fromarray(GREY.astype(np.float32) / 255), PHOTO.convert("L")),
    ],
)
def test_every_format_shows_the_same_picture(tmp_path, name, image, like):
    image.save(tmp_path / name)
    expected = np.asarray(like.convert("RGB").resize((32, 32)), float)
    assert np.abs(decode(tmp_path / name, (32, 32, 3)) - expected).mean() < 5  # JPEG is lossy.


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_exif_rotation(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    PHOTO.rotate(90, expand=True).save(tmp_path / f"x.{suffix}", exif=exif)
    assert (
        np.abs(decode(tmp_path / f"x.{suffix}", (64, 96, 3)) - np.asarray(PHOTO, float)).mean() < 8
    )


def test_deep_images_share_one_window(tmp_path):
    for name, value in ("dim", 200), ("bright", 4000):
        (tmp_path / name).mkdir()
        Image.fromarray(np.full((8, 8), value, np.uint16)).save(tmp_path / name / "x.png")

    def brightness(**settings):
        own = whole(open_source(DataSettings(source=str(tmp_path), **settings)), "", Settings())
        return sorted(load_pixels(own.table_of(own.rows(0)), (8, 8, 1))[:, 0, 0, 0])

    assert brightness() == [12, 249]
    assert brightness(window=(0, 65535)) == [1, 16]


def test_folders_below_a_class_are_asked_about(tmp_path):
    for digit in 0, 1:
        write_class(tmp_path / str(digit) / f"kind{digit}", digit, 3)
    (tmp_path / "info.json").write_text('{"num_samples": 6}')
    with pytest.raises(InputError, match=r"data\.layout=class"):
        census(tmp_path)
    assert set(census(tmp_path, **{"data.partition": "natural"}).counts) == {"0", "1"}
    assert set(census(tmp_path, **{"data.layout": "class"}).counts["0"]) == {"0", "1"}


def test_an_image_past_the_pixel_limit_costs_only_itself(sites):
    clean = census(sites).counts
    Image.new("1", (9000, 9000)).save(sites / "a" / "one" / "huge.png")
    assert census(sites).counts == clean
    assert "huge.png: over 80 megapixels" in census(sites).skipped[0]


def test_clutter_is_ignored_and_unreadable_files_are_named(sites):
    clean = census(sites).counts
    one = sites / "a" / "one"
    for clutter in (
        sites / ".DS_Store",
        one / "Thumbs.db",
        one / "._1.png",
        sites / "__MACOSX/a/one/1.png",
    ):
        clutter.parent.mkdir(parents=True, exist_ok=True)
        clutter.write_bytes(b"junk")
    PHOTO.save(one / "cut.jpg")
    (one / "cut.jpg").write_bytes((one / "cut.jpg").read_bytes()[:900])
    (one / "empty.png").touch()
    (one / "phone.heic").touch()
    (one / "dangling.png").symlink_to("nowhere")
    (one / "self.png").symlink_to("self.png")
    os.mkfifo(one / "pipe.png")
    (one / "loop").symlink_to(sites)
    PHOTO.save(sites / "a" / "stray.png")
    messy = census(sites)
    assert messy.counts == clean
    named = {entry.split(": ")[0].rsplit("/")[-1] for entry in messy.skipped}
    assert named == {
        "cut.jpg",
        "empty.png",
        "phone.heic",
        "dangling.png",
        "stray.png",
        "self.png",
        "pipe.png",
    }
    assert "Left out 7" in str(messy)


def test_classes_match_by_name_and_alias(tmp_path):
    decomposed = unicodedata.normalize("NFD", "Éosino phile")
    for folder, digit in {
        "a/Cat": 0,
        "b/cat": 0,
        "a/NEU": 1,
        "b/Neutrophil": 1,
        f"a/{decomposed}": 2,
        "b/éosino phile ": 2,
    }.items():
        write_class(tmp_path / folder, digit, 5, start=5 * (folder[0] == "b"))
    counts = census(tmp_path, **{"data.aliases": {"neu": "neutrophil"}}).counts
    assert set(counts["a"]) == set(counts["b"]) == {"cat", "neutrophil", "éosino phile"}
    assert "Cat" in census(tmp_path, **{"data.match-case": True}).counts["a"]


@pytest.mark.parametrize(
    "layout", ["{split}/{label}", "s/{split}/{label}", "{split}/s/{label}", "{label}/{split}"]
)
def test_official_splits_are_kept(tmp_path, layout):
    for split, count, start in ("Train", 9, 0), ("val", 2, 10), ("test", 3, 20):
        for digit, label in enumerate(["car", "train"]):
            write_class(tmp_path / layout.format(split=split, label=label), digit, count, start)
    assert list(census(tmp_path).counts.values()) == [{"car": (9, 2, 3), "train": (9, 2, 3)}]


def test_names_that_are_not_utf8_survive_a_run(tmp_path):
    for digit, label in enumerate(["caf\udce9", "tea"]):
        write_class(tmp_path / "data" / label, digit, 8)
    run = small_run(
        tmp_path / "run", {"data.source": tmp_path / "data", "data.partition": "auto", "clients": 1}
    )
    assert run.summary["classes"] == ["caf\\udce9", "tea"]


def test_a_class_may_be_called_train(tmp_path):
    for digit, label in enumerate(["test", "train"]):
        write_class(tmp_path / label, digit, 3)
    with pytest.raises(InputError, match="nothing names their classes"):
        census(tmp_path)
    counts = census(tmp_path, **{"data.layout": "class"}).counts
    assert counts == {"0": {"test": (3, 0, 0), "train": (3, 0, 0)}}


@pytest.mark.parametrize("seed", range(5))
def test_a_class_with_one_image_stays_in_training_and_is_named(sites, seed):
    write_class(sites / "a" / "rare", 7, 1)
    result = census(sites, seed=seed)
    assert result.counts["a"]["rare"] == (1, 0, 0)
    assert any("Too rare to test: rare" in warning for warning in result.warnings)
    assert any("not shared" in warning and "rare at a" in warning for warning in result.warnings)


def test_old_test_images_stay_test_images(tmp_path):
    tested = set()
    for step in range(12):
        for digit in range(min(2 + step, 6)):
            write_class(tmp_path / f"site{step % 3}" / str(digit), digit, 2, start=2 * step)
        now = {path for path, split in splits_by_file(tmp_path).items() if split == TEST}
        assert tested <= now
        tested = now
    assert len(tested) > 10


def test_the_duplicate_of_an_official_test_image_is_not_trained_on(tmp_path):
    for digit in 0, 1:
        write_class(tmp_path / "train" / str(digit), digit, 3)
        write_class(tmp_path / "test" / str(digit), digit, 3, start=3)
    shutil.copy(tmp_path / "train/0/0.png", tmp_path / "test/0/copy.png")
    found = census(tmp_path)
    assert any("Not trained on" in each and "0/0.png" in each for each in found.warnings)
    assert found.counts["0"]["0"] == (2, 0, 4)


def manifest_rows(sites):
    files = sorted(sites.rglob("*.png"))
    return [(str(f.relative_to(sites)), f.parent.name, f.parts[-3]) for f in files]


def test_a_manifest_saved_by_excel_equals_the_folders(sites):
    expected = census(sites).counts
    lines = ["Study 7;;;", ";;;", " Site ;Path;LABEL;note"]
    lines += [
        f'{site};"{path}"; {label} ;'.replace("/", "\\")
        for path, label, site in manifest_rows(sites)
    ]
    (sites / "m.csv").write_bytes("\r\n".join([*lines, ";;;", ""]).encode("utf-8-sig"))
    assert census(sites / "m.csv").counts == expected


def test_a_groups_images_stay_in_one_split(sites):
    rows = manifest_rows(sites)
    groups = {str(sites / path): f"{site}{i % 11}" for i, (path, _, site) in enumerate(rows)}
    lines = [f"{path},{label},{site},{groups[str(sites / path)]}" for path, label, site in rows]
    (sites / "m.csv").write_text("\n".join(["path,label,site,group", *lines]))
    seen = {(groups[path], split) for path, split in splits_by_file(sites / "m.csv").items()}
    assert len(seen) == 33
    assert {TRAIN, TEST} <= {split for _, split in seen}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"file,class\nx.png,a\n", "no header row with path and label"),
        ("path,label\né.png,a\n".encode("cp1252"), "CSV UTF-8"),
        (b"path,label\nx.png,a\nx.png,b\n", "line 3 has several labels .a, b."),
        (b"path,label\nx,y.png,a\n", "line 2: the cells do not match"),
        (b'path,label,note\nx.png,a,"blurry\ny.png,b,\n', "Check its quotes"),
        (b"path,label\nz.png,a\n", "No such file"),
    ],
)
def test_a_bad_manifest_is_explained(tmp_path, content, expected):
    (tmp_path / "m.csv").write_bytes(content)
    PHOTO.save(tmp_path / "x.png")
    with pytest.raises(InputError, match=expected):
        census(tmp_path / "m.csv")
