"""Groups from a table's column and from copies, and what they do to the splits."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

import fedsap_app
from fedsap_app import InputError, load_settings
from fedsap_app.data import groups
from fedsap_app.data.partitions import partition
from fedsap_app.data.sources.opening import open_source
from fedsap_app.data.table import TEST, TRAIN
from tests.pictures import picture, put, put_thrice, view
from tests.support import digits


def divided(source, overrides=None):
    settings = load_settings("own-images", {"data.source": source} | (overrides or {}))
    return partition(open_source(settings.data), settings)


def by_picture(parts, column):
    """File names start with their picture's number."""
    found = defaultdict(set)
    for origin, value, owner in zip(parts.images.origins, column, parts.owners, strict=True):
        found[Path(origin).name.split("_")[0]] |= {value} if owner >= 0 else set()
    return found


def files_in(parts, split):
    return set(parts.images.origins[(parts.splits == split) & (parts.owners >= 0)])


def sets_among(images):
    return groups.find_copies(np.stack([groups.thumbnail(image) for image in images]))


def test_copies_of_every_kind_are_one_group_in_one_split(tmp_path):
    random = np.random.default_rng(0)
    for number in range(45):
        put_thrice(tmp_path / "ab"[number % 2], number, picture(number), random)
    parts = divided(tmp_path)
    assert len(set(parts.images.groups)) == 45
    assert all(len(each) == 1 for each in by_picture(parts, parts.images.groups).values())
    assert all(len(each) == 1 for each in by_picture(parts, parts.splits).values())
    assert len(fedsap_app.inspect("own-images", {"data.source": tmp_path}).copies) == 45


def test_a_16_bit_export_is_a_copy_of_its_8_bit_one(tmp_path):
    for number in range(12):
        put(tmp_path / "ab"[number % 2] / f"{number}_0.png", picture(number))
    deep = np.asarray(picture(0)).astype(np.uint16) * 16
    put(tmp_path / "a/0_1.tif", Image.fromarray(deep))
    assert len(set(divided(tmp_path).images.groups)) == 12


@pytest.mark.parametrize("count", [16, 80])
def test_one_product_on_a_line_is_not_a_burst(count):
    random, parts = np.random.default_rng(0), []
    for number in range(count):
        part = view(picture(0).rotate(random.uniform(-2, 2), Image.BICUBIC), random)
        if number % 4 == 0:
            x, y = random.integers(10, 70, 2)
            ImageDraw.Draw(part).line((x, y, x + 9, y + 5), 255)
        noisy = np.asarray(part) + random.normal(0, 5, part.size)
        parts.append(Image.fromarray(noisy.clip(0, 255).astype(np.uint8)))
    assert len(set(sets_among(parts))) == count


def test_handwritten_digits_are_not_copies_of_one_another():
    enlarged = [Image.fromarray(image).resize((28, 28), Image.BICUBIC) for image in digits()[0]]
    assert len(set(sets_among(enlarged))) > 0.99 * len(enlarged)


def test_the_approximate_search_finds_the_copies_too(monkeypatch):
    monkeypatch.setattr(groups, "LEAF", 100)
    random = np.random.default_rng(0)
    sets = sets_among([view(picture(n // 2), random) for n in range(600)]).reshape(-1, 2)
    assert (sets[:, 0] == sets[:, 1]).mean() > 0.98
    assert len(set(sets[:, 0])) == 300


def test_old_test_images_stay_test_images_when_copies_are_added(tmp_path):
    for number in range(60):
        put(tmp_path / "ab"[number % 2] / f"{number}_0.png", picture(number))
    tested = files_in(divided(tmp_path), TEST)
    for number in range(60):
        put(tmp_path / "ab"[number % 2] / f"{number}_1.jpg", picture(number).resize((64, 64)))
    assert len(tested) > 5
    assert tested < files_in(divided(tmp_path), TEST)


def test_long_bursts_leave_most_images_to_train_on(tmp_path):
    random = np.random.default_rng(0)
    for number, frame in np.ndindex(30, 10):
        image = view(picture(number), random)
        put(tmp_path / "ab"[number % 2] / f"{number}_{frame}.jpg", image, quality=85 + frame)
    parts = divided(tmp_path)
    assert len(set(parts.images.groups)) == 30
    assert len(files_in(parts, TRAIN)) > 150


@pytest.mark.parametrize("overrides", [{}, {"privacy.epsilon": 4}])
def test_no_site_is_tested_on_a_picture_that_any_site_trains_on(tmp_path, overrides):
    for number in range(50):
        for site, quality in ("north", 95), ("south", 75):
            path = tmp_path / site / "ab"[number % 2] / f"{number}_.jpg"
            put(path, picture(number), quality=quality)
    parts = divided(tmp_path, overrides)
    splits = by_picture(parts, parts.splits).values()
    assert any(TEST in each for each in splits)
    assert not any({TRAIN, TEST} <= each for each in splits)


def test_under_noise_a_copy_moves_no_training_image(tmp_path):
    for number in range(40):
        put(tmp_path / "ab"[number % 2] / f"{number}_0.png", picture(number))
    trained = files_in(divided(tmp_path, {"privacy.epsilon": 4}), TRAIN)
    for number in range(40):
        put(tmp_path / "ab"[number % 2] / f"{number}_1.jpg", picture(number))
    after = files_in(divided(tmp_path, {"privacy.epsilon": 4}), TRAIN)
    assert {path for path in after if path.endswith("png")} == trained


def test_an_arrays_official_test_image_is_not_scored_if_its_copy_trains(tmp_path):
    images = np.stack([np.asarray(picture(number, side=48)) for number in range(40)])
    test = np.concatenate([images[30:], images[:6] // 2 + 20])
    arrays = {"x_train": images[:30], "y_train": np.arange(30) % 2, "x_val": images[:0]}
    np.savez(tmp_path / "x", **arrays, y_val=[], x_test=test, y_test=np.arange(16) % 2)
    parts = divided(tmp_path / "x.npz")
    trained = {int(name.split(":")[1]) for name in files_in(parts, TRAIN)}
    expected = {f"test:{n}" for n in range(16) if n < 10 or n - 10 not in trained}
    assert files_in(parts, TEST) == expected
    assert len(expected) < 16


def write_table(root, columns, in_folders=False):
    """24 patients of three pictures each. A column is a function of the patient and the picture."""
    lines = [",".join(["path", *["label"] * (not in_folders), *columns])]
    for patient, number in np.ndindex(24, 3):
        label = "ab"[patient % 2]
        name = f"{label if in_folders else 'scans'}/{patient}_{number}.png"
        put(root / name, picture(3 * patient + number, side=24))
        cells = [str(cell(patient, number)) for cell in columns.values()]
        lines.append(",".join([name, *[label] * (not in_folders), *cells]))
    (root / "table.csv").write_text("\n".join(lines))
    return root if in_folders else root / "table.csv"


def of_patient(patient, number):
    return f"P{patient}"


@pytest.mark.parametrize("in_folders", [False, True])
@pytest.mark.parametrize(
    "title", ["patient_id", "Patient ID", "PatientID", "subjectid", "slide", "seq_id", "lesion_id"]
)
def test_a_column_that_plainly_names_groups_is_used(tmp_path, title, in_folders):
    columns = {"patient_age": lambda p, n: 40 + p % 7, title: of_patient}
    layout = {"data.layout": "class"} if in_folders else {}  # The age might be the label.
    parts = divided(source := write_table(tmp_path, columns, in_folders), layout)
    assert len(set(parts.images.groups)) == 24
    assert all(len(each) == 1 for each in by_picture(parts, parts.splits).values())
    assert title in parts.images.description
    ignored = divided(source, layout | {"data.columns.group": ""})
    assert len(set(ignored.images.groups)) == 72


def test_the_patient_is_the_group_beside_their_studies(tmp_path):
    columns = {"study_id": lambda p, n: f"{p}-{n // 2}", "patient": of_patient}
    assert len(set(divided(write_table(tmp_path, columns)).images.groups)) == 24


@pytest.mark.parametrize(
    "columns",
    [
        {"sequence": lambda p, n: f"T{n}"},
        {"slide_id": of_patient, "case_id": lambda p, n: (p + n) % 12},
    ],
)
def test_a_doubtful_column_stops_the_command(tmp_path, columns):
    with pytest.raises(InputError, match=r"belong together.*data\.columns\.group"):
        divided(write_table(tmp_path, columns))
    first = next(iter(columns))
    assert first in divided(tmp_path / "table.csv", {"data.columns.group": first}).images.layout


def test_a_blank_slice_that_every_patient_has_joins_none(tmp_path):
    table = write_table(tmp_path, {"patient": of_patient})
    for patient in range(24):
        put(tmp_path / f"scans/{patient}_0.png", Image.new("L", (24, 24)))
    assert len(set(divided(table).images.groups)) == 24


@pytest.mark.parametrize("seed", range(8))
def test_a_site_with_few_patients_trains_on_three_of_a_class_and_is_tested(tmp_path, seed):
    columns = {"patient": of_patient, "site": lambda patient, number: f"s{patient // 8}"}
    counts = divided(write_table(tmp_path, columns), {"seed": seed}).group_counts
    assert (counts[..., TRAIN] >= 3).all()
    assert counts[..., TEST].sum(1).all()
