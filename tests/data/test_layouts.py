"""Folders and label tables as data sets are published. Each must give the truth, or say why not."""

import json
import random
import shlex
from pathlib import Path

import pyarrow
import pytest
from pyarrow.parquet import write_table

import fedsap_app
from fedsap_app import InputError, load_settings
from fedsap_app.data.sources.opening import open_source
from tests.data.layouts import ROWS, check, opened, refusal, table, write
from tests.support import NAMES, FaultyGrid, site_node


@pytest.mark.parametrize("seed", range(60))
def test_generated_folders_give_the_truth(tmp_path, seed):
    draw = random.Random(seed)
    levels = ["{label}"]
    if sites := draw.random() < 0.5:
        levels.insert(0, "{site}")
    if splits := draw.random() < 0.6:
        spelt = draw.choice(
            ["{split}", "seg_{split}", "{split}_images", "{split}ing Set", "X_{split}"]
        )
        levels.insert(draw.randrange(len(levels)), "/".join([spelt] * draw.choice([1, 2])))
    for wrapper in draw.sample(
        ["images", "part_{part}", "data", "images_00{part}"], draw.randrange(3)
    ):
        levels.insert(draw.randrange(len(levels) + 1), wrapper)
    truth = write(tmp_path, "/".join([*levels, "{n}.png"]))
    if "images" in levels:
        masks = draw.choice(["masks", "Lung Masks", "ground_truth", "labels"])
        write(tmp_path, "/".join([*(masks if n == "images" else n for n in levels), "{n}.png"]))
    check(opened(tmp_path), truth, sites, splits)
    check(opened(tmp_path, f"data.layout={'site-' * sites}class"), truth, sites, splits)


@pytest.mark.parametrize("seed", range(60))
def test_generated_tables_give_the_truth_and_so_does_the_advice(tmp_path, seed):
    draw = random.Random(seed)
    folder = draw.choice(["", "input/", "part_{part}/", "scans/{site}/"])
    name, cell = draw.choice([("{n:05}", "{n}"), ("{n:05}", "{n:05}"), ("IMG_{n}", "IMG_{n}")])
    truth = write(tmp_path, f"{folder}{name}.png")
    cell += draw.choice(["", ".png"])
    rows = [row | {name: int(row["label"] == name) for name in NAMES[:3]} for row in ROWS]
    labels = draw.choice([["dx"], NAMES[:3]])
    header = ["image", *labels, "center", "fold", "age"]
    cells = [
        cell,
        *("{label}" if n == "dx" else f"{{{n}}}" for n in labels),
        "{site}",
        "{split}",
        "7",
    ]
    path = tmp_path / f"truth.{draw.choice(['csv', 'tsv', 'jsonl', 'parquet'])}"
    records = [{k: c.format(**row) for k, c in zip(header, cells, strict=True)} for row in rows]
    if path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, records)))
    elif path.suffix == ".parquet":
        write_table(pyarrow.Table.from_pylist(records), path)
    else:
        table(path, header, cells, rows, delimiter=draw.choice(",;") if seed % 2 else "\t")
    columns = {"path": "image", "label": ",".join(labels), "site": "center", "split": "fold"}
    words = [f"data.labels={path.name}", *(f"data.columns.{k}={v}" for k, v in columns.items())]
    check(opened(tmp_path, *words), truth, sites=True, splits=True)
    for text in refusal(tmp_path), refusal(tmp_path, words[0]):
        assert f"Its columns are {', '.join(header)}" in text
        check(opened(tmp_path, *shlex.split(text.splitlines()[-1])[3:]), truth, True, True)


def test_tables_that_need_no_setting(tmp_path):
    truth = write(tmp_path, "{site}/{split}/{n}.png")
    for site in "north", "south":
        for split in "train", "test":
            rows = [row for row in ROWS if (row["site"], row["split"]) == (site, split)]
            folder = tmp_path / site / split
            if site == "north":
                marked = [row | {k: int(row["label"] == k) for k in NAMES[:3]} for row in rows]
                cells = ["{n}.png", " {zero}", " {one}", " {two}"]
                table(folder / "_classes.csv", ["filename", " zero", " one", " two"], cells, marked)
            elif split == "train":
                table(folder / "metadata.csv", ["file_name", "label"], ["{n}.png", "{label}"], rows)
            else:
                lines = (
                    json.dumps({"file_name": f"{r['n']}.png", "label": r["label"]}) for r in rows
                )
                (folder / "metadata.jsonl").write_text("\n".join(lines))
    check(opened(tmp_path), truth, sites=True, splits=True)


@pytest.mark.parametrize("site", ["{site}", "007"])
def test_a_template_finds_ids_that_lost_their_zeros(tmp_path, site):
    truth = write(tmp_path, f"{site}/patch_{{n:03}}.png")
    table(tmp_path / "t.csv", ["", "at", "x", "label"], ["0", site.lstrip("0"), "{n}", "{label}"])
    check(opened(tmp_path, "data.labels=t.csv", "data.columns.path={at}/patch_{x}"), truth)
    if site == "007":
        assert "data.columns.path={at}/patch_{x}.png" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        (None, "zero,one,two"),
        ("names.txt", "zero\r\none\r\ntwo\r\n"),
        ("names.csv", "name\nzero\none\ntwo"),
        ("names.csv", "name,id\ntwo,2\nzero,0\none,1"),
        ("names.csv", "id,name\n2,two\n0,zero\n1,one"),
        ("names.json", '{"0": "zero", "1": "one", "2": "two"}'),
        ("names.json", '{"two": 2, "zero": 0, "one": 1}'),
    ],
)
def test_a_headerless_list_with_names_for_its_numbers(tmp_path, file, content):
    truth = write(tmp_path, "my images/{n} copy.png")
    lines = [f"my images/{row['n']} copy.png {row['digit']}\n" for row in ROWS]
    (tmp_path / "list.txt").write_text("".join(lines))
    check(opened(tmp_path / "list.txt"), truth, label="digit")
    if file:
        (tmp_path / file).write_text(content)
    check(opened(tmp_path / "list.txt", f"data.class-names={file or content}"), truth)
    assert "no name for '2'" in refusal(tmp_path / "list.txt", "data.class-names=a,b")


@pytest.mark.parametrize("cell", ["zero|two", "zero, two", "zero two", "['zero', 'two']", "3 17"])
def test_several_labels_are_refused_unless_they_name_a_class(tmp_path, cell):
    write(tmp_path, "{n}.png")
    rows = [*ROWS[:-1], ROWS[-1] | {"label": cell}]
    table(tmp_path / "t.csv", ["path", "label"], ["{n}", "{label}"], rows)
    assert "line 37 has several labels" in refusal(tmp_path / "t.csv")
    settings = load_settings(None, {"data.source": tmp_path / "t.csv", "data.classes": [cell]})
    assert cell in open_source(settings.data).classes


def test_several_marks_in_one_hot_columns_are_refused(tmp_path):
    write(tmp_path, "{n}.png")
    table(tmp_path / "_classes.csv", ["filename", "a", "b"], ["{n}.png", "1", "1"])
    assert "line 2 has several labels (a, b)" in refusal(tmp_path)


def test_an_id_that_fits_two_files_is_refused_until_one_is_excluded(tmp_path):
    truth = write(tmp_path, "large/{n}.png")
    write(tmp_path, "thumbnails/{n}.png")
    table(tmp_path / "t.csv", ["path", "label"], ["{n}", "{label}"])
    assert "data.exclude" in refusal(tmp_path, "data.labels=t.csv")
    check(opened(tmp_path, "data.labels=t.csv", "data.exclude=thumb*"), truth)


def test_a_table_beside_class_folders_stops_the_run_only_if_it_disagrees(tmp_path):
    truth = write(tmp_path, "{label}/{n}.png")
    table(tmp_path / "t.csv", ["file", "class"], ["{n}", "{digit}"])
    table(tmp_path / "metadata.csv", ["file_name", "text"], ["{label}/{n}.png", "Scan {n}"])
    check(opened(tmp_path), truth)
    table(tmp_path / "t.csv", ["file", "class"], ["{n}", "{site}"])
    assert "data.labels=t.csv" in refusal(tmp_path)
    check(opened(tmp_path, "data.layout=class"), truth)


@pytest.mark.parametrize(
    ("template", "setting"),
    [
        ("{label}/patient{n}/1.png", "data.layout=class"),
        ("{split}/{label}.{n}.png", "data.labels=FILE"),
        ("{split}{part}/{label}.{n}.png", "data.labels=FILE"),
        ("archive/{site}/{label}/{n}.png", "data.source"),
    ],
)
def test_an_ambiguous_tree_is_refused(tmp_path, template, setting):
    write(tmp_path, template)
    assert setting in refusal(tmp_path)


@pytest.mark.parametrize(
    "classes",
    [
        ["mask", "no_mask", "with_mask"],
        ["bullet_train", "test_tube", "train"],
        ["Cat images", "a", "b"],
        ["bullet_train", "gas_mask", "Ford GT"],
        ["stain_image", "shipping_label", "train"],
    ],
)
def test_classes_that_sound_like_structure_stay_classes(tmp_path, classes):
    rows = [row | {"label": classes[row["digit"]]} for row in ROWS]
    truth = write(tmp_path, "{label}/{n}.png", rows)
    check(opened(tmp_path), truth)


@pytest.mark.parametrize(
    "classes",
    [["part_1", "part_2", "part_3"], ["masks", "gloves", "hats"], ["text", "image", "table"]],
)
def test_the_layout_setting_makes_them_classes(tmp_path, classes):
    rows = [row | {"label": classes[row["digit"]]} for row in ROWS]
    truth = write(tmp_path, "{label}/{n}.png", rows)
    with pytest.raises(InputError, match=r"data\.layout=class"):
        fedsap_app.inspect("own-images", {"data.source": tmp_path})
    check(opened(tmp_path, "data.layout=class"), truth)


def test_what_is_left_out_is_said(tmp_path):
    truth = write(tmp_path, "train/{label}/images/{n}.png")
    write(tmp_path, "train/{label}/images/{n}_mask.png")
    write(tmp_path, "val/images/v{n}.png", ROWS[:4])
    table(tmp_path / "val/boxes.txt", None, ["v{n}.png", "{label}", "0"], ROWS[:4], delimiter="\t")
    (tmp_path / "train/three").mkdir()
    words = [f"data.source={tmp_path}", "data.aliases.tree=three", "data.exclude=*.gif"]
    check(opened(tmp_path, *words), truth)
    text = str(fedsap_app.inspect("own-images", words))
    for part in (
        "as class/image, leaving out 36 masks",
        "v0.png: not inside",
        "boxes.txt is not used",
    ):
        assert part in text
    for part in "train/three.", "names no class that is here: tree", "*.gif matches nothing":
        assert part in text


def test_a_real_site_reads_its_own_table_and_never_the_servers_columns(tmp_path):
    nodes = []
    for name, header in ("north", ["id", "dx", "name"]), ("south", ["file", "class", "name"]):
        rows = [row for row in ROWS if row["site"] == name]
        write(tmp_path / "data" / name, "{n}.png", rows)
        table(tmp_path / "data" / name / "t.csv", header, ["{n}", "{label}", "Smith{n}"], rows)
        own = {"labels": "t.csv", "columns": {"path": header[0], "label": header[1]}}
        nodes.append(site_node(tmp_path, name, description=json.dumps(own)))
    run = FaultyGrid(nodes).serve(tmp_path / "run", {"rounds": 1, "data.columns.label": "name"})
    assert json.loads(Path(run, "summary.json").read_text())["classes"] == ["one", "two", "zero"]


@pytest.mark.parametrize(("twin", "word"), [("{label}/mask", "mask"), ("set/{label}/scan", "set")])
def test_a_folder_that_mirrors_another_is_asked_about(tmp_path, twin, word):
    truth = write(tmp_path / "set", "{label}/scan/{n}.png" if word == "mask" else "{label}/{n}.png")
    write(tmp_path / "set", f"{twin.removesuffix('/scan')}/{{n}}.png")
    with pytest.raises(InputError, match=r"data\.layout=class"):
        opened(tmp_path / "set")
    check(opened(tmp_path / "set", f"data.exclude={word}", "data.layout=class"), truth)


def test_a_table_for_each_split_and_a_missing_file_finds_no_namesake(tmp_path):
    rows = [row | {"id": place % 24} for place, row in enumerate(ROWS)]
    truth = write(tmp_path, "{split}/{id}.png", rows)
    for split in "train", "test":
        own = [row for row in rows if row["split"] == split]
        table(tmp_path / f"{split}.csv", ["path", "label"], ["{id}", "{label}"], own)
    (tmp_path / "train/3.png").unlink()
    del truth[str(tmp_path / "train/3.png")]
    check(opened(tmp_path, "data.labels=train.csv,test.csv"), truth, splits=True)
    table(tmp_path / "test.csv", ["path", "label"], ["{id}", "-1"], own)
    assert "-1" not in opened(tmp_path, "data.labels=train.csv,test.csv").classes


def test_gaps_and_floats_as_r_and_pandas_write_them(tmp_path):
    write(tmp_path, "{n}.png")
    rows = [row | {"digit": f"{row['digit']}{'.0' * (row['n'] % 2)}"} for row in ROWS]
    rows[0]["digit"], rows[1]["digit"] = "NA", "<NA>"
    cells = ["{n}", "C:\\Users\\me\\{n}.png", "{digit}", "NA"]
    table(tmp_path / "t.tsv", ["path", "label", "group"], cells, rows, delimiter="\t")
    found = opened(tmp_path / "t.tsv")
    assert (list(found.classes), set(found.group_names), len(found.skipped)) == (
        ["0", "1", "2"],
        {""},
        2,
    )
