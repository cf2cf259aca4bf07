"""Sources with files that the folders do not explain. Each is read rightly, or the command asks."""

import json

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy.io import savemat

import fedsap_app
from fedsap_app import InputError
from fedsap_app.data.table import TEST, UNLABELLED
from tests.data.layouts import ROWS, check, opened, refusal, suggested, table, write
from tests.pictures import picture, put

PAIRED = {
    "yolo": ("{site}/labels/{n}.txt", "{digit} 0.5{n} 0.5 0.8 0.7{n}\n"),
    "yolo beside": ("{site}/images/{n}.txt", "{digit} 0.5 0.5 0.8 0.7\n"),
    "voc": ("Annotations/{n}.xml", "<annotation><name>{label}</name><x>{n}</x></annotation>"),
    "labelme": ("{site}/json/{n}.json", '{{"shapes": [{{"label": "{label}", "x": {n}}}]}}'),
    "kitti": ("{site}/label_2/{n}.lab", "{label} 0.00 {n}.5 1.20\n"),
    "arrays": ("{site}/targets/{n}.npy", "\0{digit}"),
}


def texts(root, template, content):
    for row in ROWS:
        path = root / template.format(**row)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content.format(**row))


def census(source, *words):
    return fedsap_app.inspect("own-images", [f"data.source={source}", *words])


def mask(number):
    image = Image.new("L", (96, 96))
    ImageDraw.Draw(image).ellipse((number, 10, number + 30, 40), 255)
    return image


@pytest.mark.parametrize("kind", PAIRED)
def test_paired_files_that_may_hold_the_labels_stop_the_command(tmp_path, kind):
    truth = write(tmp_path, "{site}/images/{n}.png")
    texts(tmp_path, *PAIRED[kind])
    text = refusal(tmp_path)
    assert "pair with the images" in text
    assert "Write a table" in text
    check(opened(tmp_path, "data.layout=class"), truth, label="site")


@pytest.mark.parametrize(
    ("template", "content"),
    [
        ("images/{label}/{n}.txt", "{digit} 0.5{n} 0.5 0.8 0.7{n}\n"),
        ("notes/{label}/{n}.xml", "<annotation><name>{label}</name><x>{n}</x></annotation>"),
        ("images/{label}/{n}.txt", "Scan number {n}"),
        ("images/{label}/{n}.xmp", "<camera>{site}</camera>"),
        ("masks/{label}/{n}.npy", "\0{n}"),
    ],
)
def test_paired_files_that_agree_or_say_nothing_are_passed(tmp_path, template, content):
    truth = write(tmp_path, "images/{label}/{n}.png")
    texts(tmp_path, template, content)
    check(opened(tmp_path), truth)


def test_lists_for_each_class_get_advice_to_write_a_table(tmp_path):
    write(tmp_path, "JPEGImages/{n}.png")
    texts(tmp_path, *PAIRED["voc"])
    for name in "zero", "one", "two":
        lines = [f"{row['n']} {1 if row['label'] == name else -1}\n" for row in ROWS]
        (tmp_path / f"{name}_train.txt").write_text("".join(lines))
    text = refusal(tmp_path)
    assert "Write a table" in text
    assert "Choose one" not in text


@pytest.mark.parametrize("name", ["imagelabels.mat", "y_train.npy", "annotations.pkl"])
def test_an_unreadable_file_of_labels_is_named(tmp_path, name):
    write(tmp_path, "jpg/{n}.png")
    savemat(tmp_path / name, {"labels": [row["digit"] for row in ROWS]}, appendmat=False)
    assert f"{name} may hold the labels" in refusal(tmp_path)
    assert (opened(tmp_path, f"data.exclude={name}").splits == UNLABELLED).all()


@pytest.mark.parametrize("name", ["no_label", "Unsorted", "not-labeled", "unlabeled images"])
def test_a_folder_that_may_mean_no_label_is_asked_about(tmp_path, name):
    write(tmp_path, "{label}/{n}.png", ROWS[:30])
    write(tmp_path, name + "/{n}.png", ROWS[30:])
    assert f"data.aliases.{name}=unlabelled" in refusal(tmp_path)
    found = census(tmp_path, f"data.aliases.{name}=unlabelled")
    assert (len(found.counts["0"]), found.unlabelled) == (3, {"0": 6})
    assert "names no class" not in str(found)
    assert len(opened(tmp_path, "data.layout=class").classes) == 4


@pytest.mark.parametrize("name", ["{}.png", "{}_lbl.png", "{}-anno.bmp"])
def test_masks_beside_their_images_are_known_by_their_few_values(tmp_path, name):
    for n in range(24):
        put(tmp_path / "ab"[n % 2] / f"{n}.jpg", picture(n))
        put(tmp_path / "ab"[n % 2] / name.format(n), mask(n))
    found = opened(tmp_path)
    assert [path[-3:] for path in found.origins] == ["jpg"] * 24
    assert "leaving out 24 masks" in found.layout


def test_other_pictures_with_the_same_numbers_are_no_masks(tmp_path):
    for n in range(24):
        put(tmp_path / "ab"[n % 2] / f"{n // 2}.jpg", picture(n))
        put(tmp_path / "ab"[n % 2] / f"{n // 2}.png", picture(n + 50))
    assert len(opened(tmp_path)) == 48


@pytest.mark.parametrize(("name", "other"), [("{}", mask), ("s{0}{0}x", lambda n: picture(n + 50))])
def test_a_parallel_folder_of_masks_or_of_another_form_is_no_class(tmp_path, name, other):
    for n in range(14):
        put(tmp_path / "scans" / f"{name.format(n)}.png", picture(n))
        put(tmp_path / "manual" / f"{name.format(n)}.png", other(n))
    assert "pair by name" in refusal(tmp_path)


@pytest.mark.parametrize("spelling", ["{}.0", "{}E+00", "00{}", "{},0"])
def test_an_id_is_one_group_however_each_table_writes_it(tmp_path, spelling):
    rows = [row | {"patient": place // 2} for place, row in enumerate(ROWS)]
    write(tmp_path, "{n}.png")
    header, tested = ["path", "label", "patient_id", "site"], rows[1:12:2]
    table(tmp_path / "test.csv", header, ["{n}.png", "{digit}", "{patient}", "1"], tested)
    cells = ["{n}.png", "{digit}.0", spelling.replace("{}", "{patient}"), "1.0"]
    table(tmp_path / "train.csv", header, cells, [row for row in rows if row not in tested])
    found = census(tmp_path, "data.labels=train.csv,test.csv")
    assert list(found.counts) == ["1"]
    assert list(found.counts["1"]) == ["0", "1", "2"]
    assert found.totals["1"][TEST] == 12


def test_letters_keep_their_case_or_the_setting_is_named(tmp_path):
    rows = [row | {"letter": "AaBbEe"[n % 6]} for n, row in enumerate(ROWS)]
    write(tmp_path, "{n}.png")
    table(tmp_path / "t.csv", ["image", "label"], ["{n}.png", "{letter}"], rows)
    text = refusal(tmp_path, "data.labels=t.csv")
    assert "for 6 classes" in text
    assert len(suggested(text)[0].classes) == 6
    merged = census(tmp_path, "data.labels=t.csv", "data.columns.path=image")
    assert "data.match-case=true" in str(merged)


def test_a_class_named_like_a_gap_can_be_kept(tmp_path):
    rows = [row | {"ion": ["K", "NA", "CL"][row["digit"]]} for row in ROWS]
    write(tmp_path, "{n}.png")
    table(tmp_path / "t.csv", ["path", "label"], ["{n}.png", "{ion}"], rows)
    assert "hold NA, which counts as no label. If it is a class, data.classes=K,NA,CL" in str(
        census(tmp_path / "t.csv")
    )
    assert len(opened(tmp_path / "t.csv", "data.classes=K,NA,CL")) == 36


def test_a_quoted_line_break_is_text_unless_it_swallows_rows(tmp_path):
    truth = write(tmp_path, "{n}.png")
    cells = ["{n}.png", "{label}", "case\n{n}", "first line\r\nsecond, line"]
    table(tmp_path / "t.csv", ["path", "label", "group", "Our\nnote"], cells)
    check(opened(tmp_path / "t.csv"), truth)
    (tmp_path / "t.csv").write_text('path,label,note\n0.png,a,"so\n1.png,b,so"\n2.png,b,\n')
    assert "close each quote" in refusal(tmp_path / "t.csv")


def test_a_set_that_trains_on_one_class_stops_and_names_a_way_on(tmp_path):
    for n in range(40):
        folder = "train/good" if n < 20 else f"test/{['good', 'broken'][n % 2]}"
        put(tmp_path / "bottle" / folder / f"{n:03}.png", picture(n))
        if "broken" in folder:
            put(tmp_path / "bottle/ground_truth/broken" / f"{n:03}_mask.png", mask(n))
    with pytest.raises(InputError, match=r"only good has training images.*data\.test-share=0\.2"):
        census(tmp_path)
    assert census(tmp_path, "data.test-share=0.2").counts["bottle"]["broken"][0] > 2


def test_an_array_with_its_images_last_is_read(tmp_path):
    images = np.stack([np.asarray(picture(n, side=16).convert("RGB")) for n in range(20)])
    np.savez(
        tmp_path / "a.npz", x_train=np.moveaxis(images, 0, -1), y_train=np.arange(20)[:, None] % 2
    )
    assert np.array_equal(np.load(opened(tmp_path / "a.npz").store), images)


def test_a_long_list_goes_to_a_file_and_paths_are_short(tmp_path):
    write(tmp_path, "{label}/{n}.png")
    for n in range(30):
        (tmp_path / "one" / f"note{n:02}.pdf").write_text(json.dumps(n))
    (note,) = census(tmp_path).notes()[:1]
    *_, shown, last = note.splitlines()
    assert shown.startswith("  one/note04.pdf: ")
    with open(last.rpartition(" in ")[2]) as file:  # noqa: PTH123
        assert len(file.readlines()) == 30
