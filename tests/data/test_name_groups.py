"""Groups that only file names or turned copies give away, and names that are no groups."""

import hashlib

import numpy as np
import pytest
from PIL import Image, ImageOps

import fedsap_app
from fedsap_app import InputError
from fedsap_app.data.name_groups import NamePart, part_that_gives
from fedsap_app.data.table import TEST, TRAIN
from tests.data.layouts import refusal, suggested
from tests.data.test_groups import divided, sets_among
from tests.pictures import picture, put


def stained(case, number):
    """Different pictures, which have the tint of their case."""
    tint = np.random.default_rng(case).uniform(0.4, 1, 3)
    grey = np.asarray(picture(100 * case + number, side=32))
    return Image.fromarray((grey[..., None] * tint).astype("u1"))


def write_cases(root, name, cases=30, each=4, draw=stained):
    truth = {}
    for case, n in np.ndindex(cases, each):
        digest = hashlib.md5(bytes([case, n])).hexdigest()
        facts = {"case": case, "n": n, "digest": digest, "all": each * case + n}
        path = root / "ab"[case % 2] / name.format(**facts, letter="bcdfghjklm"[case % 10])
        truth[str(put(path, draw(case, n)))] = case
    return truth


def is_grouped_as(images, truth):
    pairs = {
        (truth[path], group) for path, group in zip(images.origins, images.groups, strict=True)
    }
    return len(pairs) == len(set(truth.values())) == len(set(images.groups))


def unlike(case, number):
    return picture(100 * case + number, side=32)


@pytest.mark.parametrize(
    "name",
    [
        "C{case}P{case}ThinF_IMG_2015{all:04}_cell_{n}.png",
        "IMG_{case}_jpg.rf.{digest}.png",
        "{case}_{n}.png",
        "{case}v{n}.png",
        "{digest}_B{case:02}.png",
    ],
)
def test_a_part_that_repeats_among_like_images_is_the_group(tmp_path, name):
    truth = write_cases(tmp_path, name)
    assert is_grouped_as(images := divided(tmp_path).images, truth)
    assert "120 images lie in 30 groups" in images.description
    assert len(set(divided(tmp_path, {"data.columns.group": ""}).images.groups)) == 120


def test_a_patient_is_the_group_even_if_the_views_are_unlike(tmp_path):
    truth = write_cases(tmp_path, "patient{case:03}_view{n}.png", draw=unlike)
    assert is_grouped_as(divided(tmp_path).images, truth)


@pytest.mark.parametrize("name", ["frame_{case}_{n}.png", "{all}.png", "exp{n}_num_{all}.png"])
def test_running_numbers_are_no_groups_and_inspect_says_so(tmp_path, name):
    write_cases(tmp_path, name, draw=unlike)
    assert len(set(divided(tmp_path).images.groups)) == 120
    assert "no named groups" in str(fedsap_app.inspect("own-images", {"data.source": tmp_path}))


def test_class_names_and_numbers_that_restart_in_each_class_are_no_groups(tmp_path):
    for label, n in np.ndindex(6, 20):
        put(tmp_path / f"kind{label}" / f"{label:03}_{n:04}.png", stained(label, n))
    assert len(set(divided(tmp_path).images.groups)) == 120


def test_a_few_like_sets_are_asked_about_and_the_advice_gives_them(tmp_path):
    truth = write_cases(tmp_path, "clip-{letter}_{n}.png", cases=8, each=12)
    text = refusal(tmp_path)
    assert "may belong together" in text
    assert is_grouped_as(suggested(text)[0], truth)


def test_files_that_are_named_in_another_way_are_not_taken_for_one_group(tmp_path):
    truth = write_cases(tmp_path, "person{case}_virus_{all}.png", draw=unlike)
    truth |= {str(put(tmp_path / f"a/IMG_{n}.png", unlike(n, 9))): n for n in range(1000, 1040)}
    assert is_grouped_as(divided(tmp_path).images, truth)


def test_groups_whose_numbers_restart_in_each_class(tmp_path):
    truth = {}
    for label, track, frame in np.ndindex(4, 6, 5):
        path = tmp_path / f"sign{label}" / f"{track:05}_{frame:05}.png"
        truth[str(put(path, stained(6 * label + track, frame)))] = label, track
    assert is_grouped_as(divided(tmp_path).images, truth)


def test_people_who_are_the_sites_are_no_groups(tmp_path):
    for person, n in np.ndindex(12, 8):
        put(
            tmp_path / f"subject{person}" / "ab"[n % 2] / f"subject{person}_{n}.png",
            unlike(person, n),
        )
    assert len(set(divided(tmp_path, {"data.layout": "site-class"}).images.groups)) == 96


def test_one_id_at_two_sites_is_one_group(tmp_path):
    truth = {}
    for side, part in np.ndindex(2, 30):
        path = tmp_path / ("top", "side")[side] / "ab"[part % 2] / f"SN{7000 + part}.png"
        truth[str(put(path, unlike(part, side)))] = part
    assert is_grouped_as(divided(tmp_path).images, truth)


@pytest.mark.parametrize("where", ["folder", "second table", "serial"])
def test_groups_beside_a_table_of_labels_are_not_passed_over(tmp_path, where):
    name = "patient{case:05}/study{n}/view.png" if where == "folder" else "{all}.png"
    truth = write_cases(tmp_path, name, draw=unlike)
    rows = [
        f"{path},{case % 2},{case if where == 'serial' else ''}" for path, case in truth.items()
    ]
    (tmp_path / "t.csv").write_text("\n".join(["path,label,serial_number", *rows]))
    if where == "second table":
        rows = [f"{path},{case}" for path, case in truth.items()]
        (tmp_path / "people.csv").write_text("\n".join(["image,patient_id", *rows]))
    images = divided(tmp_path, {"data.labels": "t.csv"}).images
    if where == "serial":
        assert "data.columns.group=serial_number" in images.notes[-1]
    else:
        assert is_grouped_as(images, truth)


def test_inferred_groups_decide_nothing_under_noise(tmp_path):
    write_cases(tmp_path, "{case}_{n}.png")
    noisy = {"privacy.epsilon": 4}
    inferred, plain = (
        divided(tmp_path, noisy),
        divided(tmp_path, noisy | {"data.columns.group": ""}),
    )
    assert np.array_equal(inferred.splits, plain.splits)
    assert np.array_equal(inferred.images.units, plain.images.units)


def test_the_part_that_gives_known_groups_is_found():
    paths = [f"a/lot7_part{n // 3}_side{n % 3}.png" for n in range(12)]
    assert part_that_gives(paths, np.arange(12) // 3).of("x/lot9_part41_side0.png") == "lot9_part41"
    assert part_that_gives(paths, np.arange(12) % 2) is None
    assert NamePart(0, 1, is_cut=True).of("C100P61ThinF_IMG.png") == "c100"


@pytest.mark.parametrize("angle", [0, 12, 90, 137])
def test_mirrored_and_turned_copies_are_found(angle):
    images = [picture(number) for number in range(80)]
    turned = [image.rotate(angle or 180, Image.BILINEAR) for image in images[:20]]
    mirrored = [ImageOps.mirror(image).rotate(angle, Image.BILINEAR) for image in images[20:40]]
    sets = sets_among([*images, *turned, *mirrored])
    assert (sets[:40] == sets[80:]).mean() >= 0.9
    assert len(set(sets[:80])) == 80


def patients_at_two_sites(root, label_of):
    lines = ["path,label,site,patient_id"]
    for site, patient in np.ndindex(2, 14):
        if site == 0 or patient < 9:
            put(root / f"{site}-{patient}.png", unlike(site, patient))
            lines.append(f"{site}-{patient}.png,{label_of(site, patient)},s{site},{patient}")
    (root / "t.csv").write_text("\n".join(lines))
    return root / "t.csv"


def test_one_patient_at_two_sites_is_never_trained_on_and_tested(tmp_path):
    source = patients_at_two_sites(tmp_path, lambda site, patient: patient % 2)
    for seed in range(12):
        parts = divided(source, {"seed": seed})
        used = parts.owners >= 0
        trained, tested = (
            set(parts.images.group_names[used & (parts.splits == s)]) for s in (TRAIN, TEST)
        )
        assert tested
        assert not trained & tested


def test_sites_that_number_their_own_patients_keep_them_apart(tmp_path):
    images = divided(patients_at_two_sites(tmp_path, lambda site, n: (site + n) % 2)).images
    assert len(set(images.groups)) == 23
    assert "each holds within its site" in images.description


def test_a_pattern_without_a_label_adds_groups_to_class_folders(tmp_path):
    truth = write_cases(tmp_path, "{case}-{n}.png", draw=unlike)
    assert is_grouped_as(divided(tmp_path, {"data.layout": "*/{group}-*"}).images, truth)
    with pytest.raises(InputError, match="does not fit"):
        divided(tmp_path, {"data.layout": "*/{group}_*"})
