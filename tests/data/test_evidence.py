"""Paths that say more than site and class, and files beside the images that name them."""

import json
import shlex
import tarfile

import numpy as np
import openpyxl
import pytest

from fedsap_app import InputError, load_settings
from fedsap_app.data.sources.masks import look_like_ids
from tests.data.layouts import ROWS, check, opened, refusal, suggested, table, write
from tests.support import FaultyGrid, site_node

PATIENTS = [row | {"patient": 9001 + place // 3} for place, row in enumerate(ROWS)]


def lines(path, template, rows=ROWS):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(template.format(**row) + "\n" for row in rows))


def of_split(split):
    return [row for row in ROWS if row["split"] == split]


def groups_are(dataset, truth, *keys):
    pairs = {
        (tuple(truth[path][key] for key in keys), group)
        for path, group in zip(dataset.origins, dataset.groups, strict=True)
    }
    return len(pairs) == len(dict(pairs)) == len(set(dataset.groups))


@pytest.mark.parametrize(
    ("template", "pattern", "has_splits"),
    [
        (
            "{split}/XR_{site}/patient{patient:05}/study1_{label}/{n}.png",
            "{split}/*/{group}/*_{label}",
            True,
        ),
        ("{patient}/{label}/{n}.png", "{group}/{label}", False),
        (
            "slides/organ/{label}/SOB/S_{label}_{patient}/{part}00X/{n}.png",
            "*/*/{label}/*/{group}",
            False,
        ),
        ("{split}/{label}.{n}.png", "{split}/{label}.*", True),
    ],
)
def test_a_tree_that_says_more_is_offered_its_pattern(tmp_path, template, pattern, has_splits):
    truth = write(tmp_path, template, PATIENTS)
    text = refusal(tmp_path)
    (found,) = (each for each in suggested(text) if each.layout.endswith(f" as {pattern}."))
    check(found, truth, splits=has_splits)
    assert "group" not in pattern or groups_are(
        found, truth, "patient", *["label"] * ("SOB" in template)
    )


def test_folders_inside_a_class_do_not_straddle_the_splits(tmp_path):
    truth = write(tmp_path, "{site}/{label}/patient{patient}/{n}.png", PATIENTS)
    for found in suggested(refusal(tmp_path))[-1], opened(tmp_path, "data.layout=site-class"):
        check(found, truth, sites=True)
        assert groups_are(found, truth, "patient")


@pytest.mark.parametrize(
    ("names", "are_ids"),
    [
        ("patient1 patient2", True),
        ("cam_a cam_b", True),
        ("pets-000000 pets-000001", True),
        ("8863 8864 8865 8867 8913", True),
        ("2024-01-05 2024-01-06", True),
        ("case control", False),
        ("00000 00001 00002 00041 00042", False),
        ("n01440764 n01443537 n01484850 n01491361 n01494475", False),
        ("101.Pelican 102.Pewee 103.Sayornis 104.Pipit 105.Whip_poor_Will", False),
        ("grade1 grade2 grade3 grade4 grade5", False),
        (" ".join(map(str, range(1000))), False),
    ],
)
def test_what_looks_like_ids(names, are_ids):
    assert look_like_ids(names.split()) == are_ids


def test_a_pattern_by_hand(tmp_path):
    truth = write(tmp_path, "a/b/{site}_{split}/big_{label}_{n}.png")
    write(tmp_path, "cover{n}.png", ROWS[:1])
    found = opened(tmp_path, "data.layout=**/{site}_{split}/big_{label}_*.PNG")
    check(found, truth, sites=True, splits=True)
    assert "does not fit data.layout" in found.skipped[0]
    table(tmp_path / "t.csv", ["path", "label"], ["big_{label}_{n}", "{label}"])
    check(opened(tmp_path, "data.labels=t.csv", "data.layout=*/*/{site}_*"), truth, True, True)
    assert "37 like" in refusal(tmp_path, "data.layout=x/{label}")
    for wrong, why in (
        ("{labels}/*", "Did you mean label"),
        ("classes", "Write class"),
        ("{label", "Write"),
    ):
        with pytest.raises(InputError, match=why):
            load_settings(None, [f"data.layout={wrong}"])


def test_a_real_site_takes_a_pattern_from_its_owner_only(tmp_path):
    nodes = []
    for name in "north", "south":
        write(tmp_path / "data" / name, "{patient}/{label}/{n}.png", PATIENTS)
        nodes.append(
            site_node(tmp_path, name, description=json.dumps({"layout": "{group}/{label}"}))
        )
    run = FaultyGrid(nodes).serve(tmp_path / "run", {"rounds": 1, "data.layout": "{label}"})
    assert json.loads((run / "summary.json").read_text())["classes"] == ["one", "two", "zero"]


def coco(rows):
    return {
        "images": [{"id": r["n"], "file_name": r["file"], "seq_id": r["patient"]} for r in rows],
        "categories": [{"id": r["digit"] + 1, "name": r["label"]} for r in rows[:3]],
        "annotations": [{"image_id": r["n"], "category_id": r["digit"] + 1} for r in rows],
    }


@pytest.mark.parametrize(
    "form",
    [
        coco,
        lambda rows: [{"image": r["file"], "species": r["label"]} for r in rows],
        lambda rows: {
            "version": 1,
            "data": [{"image": r["file"], "class": r["label"]} for r in rows],
        },
        lambda rows: {r["file"]: r["label"] for r in rows},
        lambda rows: {"labels": [[r["file"], r["label"]] for r in rows]},
        lambda rows: {
            n: [r["file"] for r in rows if r["label"] == n] for n in ("zero", "one", "two")
        },
    ],
)
def test_json_labels_win_over_folders_of_cameras(tmp_path, form):
    rows = [row | {"file": f"{row['site']}/{row['n']}.png"} for row in PATIENTS]
    truth = write(tmp_path, "images/{file}", rows)
    (tmp_path / "traps.json").write_text(json.dumps(form(rows)))
    text = refusal(tmp_path)
    assert "traps.json" in text
    check(found := suggested(text)[0], truth)
    assert form is not coco or groups_are(found, truth, "patient")


def test_an_excel_sheet_with_a_title_and_numbers(tmp_path):
    truth, book = write(tmp_path, "{site}/{n}.png"), openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet()
    for row in ["Our scans"], [], ["path", "label"], *([row["n"], row["digit"]] for row in ROWS):
        sheet.append(row)
    book.save(tmp_path / "labels.xlsx")
    check(suggested(refusal(tmp_path))[0], truth, label="digit")
    (tmp_path / "labels.xlsx").write_bytes(b"PK")
    assert "Cannot read" in refusal(tmp_path, "data.labels=labels.xlsx")


@pytest.mark.parametrize(
    ("name", "template", "encoding"),
    [
        ("notes.xml", '<i file="{n}.png" is="{label}"/>', "utf-8"),
        ("t.csv", "{n}.png,{label}", "utf-16"),
    ],
)
def test_a_file_that_names_the_images_and_cannot_be_read_stops(tmp_path, name, template, encoding):
    truth = write(tmp_path, "{site}/{n}.png")
    (tmp_path / name).write_text("\n".join(template.format(**row) for row in ROWS), encoding)
    assert f"{name} may hold the labels" in refusal(tmp_path)
    check(opened(tmp_path, "data.layout=class"), truth, label="site")


def test_labels_beside_each_image_and_their_archives(tmp_path):
    truth = write(tmp_path / "set", "pets-00000{part}/{n}.png")
    for path, row in truth.items():
        (tmp_path / path).with_suffix(".cls").write_text(row["label"])
    text = refusal(tmp_path / "set")
    assert "*.cls" in text
    check(suggested(text)[0], truth)
    (tmp_path / "packed").mkdir()
    with tarfile.open(tmp_path / "packed/pets.tar", "w") as archive:
        archive.add(tmp_path / "set")
    for source in "packed", "packed/pets.tar":
        assert "an archive; unpack it" in refusal(tmp_path / source)
    (tmp_path / "packed/pets.tar").rename(tmp_path / "packed/train_x.h5")
    assert "HDF5, which is not read; save its arrays in a .npz" in refusal(tmp_path / "packed")


@pytest.mark.parametrize("template", ["{label}/{n}.png", "{label}/{n}", "{n}.png {digit}"])
def test_lists_that_give_only_the_split(tmp_path, template):
    truth = write(tmp_path, "images/{label}/{n}.png")
    lines(tmp_path / "meta/trainval_list.txt", template, of_split("train"))
    lines(tmp_path / "meta/test_list.txt", template, of_split("test"))
    for words in (), ["data.layout=class"], ["data.layout=*/{label}"]:
        check(found := opened(tmp_path, *words), truth, splits=True)
        assert "Splits are from" in found.layout
        assert not found.skipped


def test_rival_lists_are_asked_about(tmp_path):
    truth = write(tmp_path, "{label}/{n}.png")
    for fold, names in (1, ("train", "test")), (2, ("test", "train")):
        for name, split in zip(names, ("train", "test"), strict=True):
            lines(tmp_path / f"{name}{fold}.txt", "{label}/{n}.png", of_split(split))
    check(suggested(refusal(tmp_path))[0], truth, splits=True)


def test_lists_that_are_joined_by_an_id(tmp_path):
    rows = [
        row | {"id": n + 1, "trains": int(row["split"] == "train")} for n, row in enumerate(ROWS)
    ]
    truth = write(tmp_path, "images/{label}/{label}_{n}.png", rows)
    lines(tmp_path / "images.txt", "{id} {label}/{label}_{n}.png", rows)
    lines(tmp_path / "image_class_labels.txt", "{id} {digit}", rows)
    lines(tmp_path / "train_test_split.txt", "{id} {trains}", rows)
    check(opened(tmp_path), truth, splits=True)


def test_where_nothing_marks_the_label_the_candidates_are_listed(tmp_path):
    truth = write(tmp_path, "train_images/{patient}/{n}.png", PATIENTS)
    header = ["site_id", "patient_id", "image_id", "annotator", "label_source", "finding_x"]
    table(
        tmp_path / "t.csv",
        header,
        ["{site}", "{patient}", "{n}", "{split}a", "{split}b", "{label}"],
        PATIENTS,
    )
    text = refusal(tmp_path)
    assert not suggested(text)
    _, base, _, *choices = text.splitlines()
    assert [line.split()[0] for line in choices] == [f"data.columns.label={n}" for n in header[3:]]
    for choice in choices:
        found = opened(tmp_path, *shlex.split(base), choice.split()[0])
    check(found, truth, sites=True)
    assert groups_are(found, truth, "patient")


def test_rows_with_several_labels_are_counted_and_can_be_left_out(tmp_path):
    truth = write(tmp_path, "images_00{part}/images/{n}.png")
    rows = [row | {"text": row["label"] + "|other" * (n % 6 == 1)} for n, row in enumerate(ROWS)]
    table(tmp_path / "entries.csv", ["path", "label"], ["{n}.png", "{text}"], rows)
    lines(tmp_path / "test_list.txt", "{n}.png", of_split("test"))
    text = refusal(tmp_path, "data.labels=entries.csv")
    assert "6 of the 36 images" in text
    assert np.sum(suggested(text)[0].marks == 1) == 42
    single = {path: row for n, (path, row) in enumerate(truth.items()) if n % 6 != 1}
    check(
        opened(tmp_path, "data.labels=entries.csv", "data.several-labels=skip"), single, splits=True
    )


def test_marks_for_a_gap_are_no_classes(tmp_path):
    write(tmp_path, "{n}.png")
    for labels, classes in ("ab?-", ["a", "b"]), ("+-+-", ["+", "-"]):
        rows = [row | {"label": labels[n % 4]} for n, row in enumerate(ROWS)]
        table(tmp_path / "t.csv", ["path", "label"], ["{n}", "{label}"], rows)
        assert list(opened(tmp_path / "t.csv").classes) == classes


@pytest.mark.parametrize("ending", [".png", ".mha"])
def test_a_source_stops_when_most_files_are_left_out(tmp_path, ending):
    for path in [*write(tmp_path, "{label}/{n}.png")][:27]:
        (tmp_path / path).rename(
            (tmp_path / path).with_name(f"bad{(tmp_path / path).stem}{ending}")
        ).write_bytes(b"?")
    assert "27 would be left out and only 9 used" in refusal(tmp_path)
    assert len(opened(tmp_path, "data.exclude=bad*").labels) == 9
