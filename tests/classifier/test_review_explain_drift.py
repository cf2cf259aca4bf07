import csv
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageFilter

import fedsap_app
from fedsap_app import InputError
from fedsap_app.classifier.classifier import unknown_note
from tests.commands import cli
from tests.pictures import picture, put
from tests.privacy.sites import LDA, default_nodes, serve
from tests.support import FROZEN, NAMES, digits, write_class, write_sites
from tests.training.task_data import write_leaves, write_parts, write_table

MARKUP = "<img src=x onerror=alert(1)>'\"&<\\script><!--"


def run(out, source, **overrides):
    settings = FROZEN | {"data.source": str(source), "alone": False} | overrides
    return fedsap_app.run("own-images", settings, out=out, quiet=True).folder / "clients"


def mislabel(site, true, given, count):
    paths = sorted((site / true).iterdir())[:count]
    return {str(path.rename(site / given / path.name)) for path in paths}


def test_review_at_a_real_site(sites, tmp_path):
    wrong, nodes = mislabel(sites / "a", "zero", "one", 3), default_nodes(tmp_path, "abc")
    serve(nodes, tmp_path / "run", LDA)
    done = cli("review", tmp_path / "state/a/latest")
    rows = list(csv.DictReader(io.StringIO(done.stdout)))
    assert len(rows) == 90
    assert {(row["path"], row["label"], row["suggested"]) for row in rows[:3]} == {
        (p, "one", "zero") for p in wrong
    }
    assert {each.doubted_by for each in fedsap_app.review(tmp_path / "state/a/latest")[:3]} == {
        "both"
    }
    assert list(rows[0]) == ["path", "label", "suggested", "score"]
    assert float(rows[2]["score"]) > 0.5 > float(rows[9]["score"])
    shutil.copytree(tmp_path / "state/a/latest", tmp_path / "copy")
    with pytest.raises(InputError, match="not beside its site's list"):
        fedsap_app.review(tmp_path / "copy")


def test_the_other_sites_catch_a_mistake_that_is_made_throughout(tmp_path):
    data = write_sites(tmp_path / "data", dict.fromkeys("abc", (0, 1, 4)), 40)
    wrong = mislabel(data / "a", "four", "one", 40)
    (data / "a/four").rmdir()
    first = fedsap_app.review(run(tmp_path / "run", data) / "a")[:40]
    assert len(wrong & {each.path for each in first}) >= 28
    assert sum(each.doubted_by == "other sites" for each in first) >= 20


def test_review_of_several_labels_and_of_groups(tmp_path):
    rows = write_leaves(tmp_path)
    rows[0]["label:rust"] = 1 - rows[0]["label:rust"]
    table = write_table(tmp_path / "t.csv", rows)
    ranked = fedsap_app.review(
        run(tmp_path / "several", table, **{"data.task": "multi-label"}) / "north"
    )
    assert rows[0]["path"] in [each.path for each in ranked[:4]]
    parts = write_parts(tmp_path / "parts")
    (parts / "cracked/part-0-1").rename(parts / "good/part-0-1")
    settings = {"data.unit": "group", "data.layout": "class"}
    first, *rest = fedsap_app.review(run(tmp_path / "groups", parts, **settings) / "0")
    assert (len(rest), len(first.rows), first.suggested) == (39, 5, "cracked")
    assert "part-0-1/" in first.path


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_a_browser_with_2000_images_and_markup_in_their_names(tmp_path):
    from playwright.sync_api import sync_playwright

    (images, labels), names = digits(), [MARKUP, "=1+1", *NAMES[2:]]
    for number in range(2000):
        pixels, label = images[number % 1797] + np.uint8(0), labels[number % 1797]
        pixels[0, 0] = number // 1797
        put(tmp_path / "data" / names[label] / f"{MARKUP}{number}.png", Image.fromarray(pixels))
    (wrong,) = mislabel(tmp_path / "data", "=1+1", "six", 1)
    model = run(tmp_path / "run", tmp_path / "data") / "0"
    assert cli("review", model, "--html", tmp_path / "review.html").returncode == 0
    assert "no earlier review" in cli("review", model, "--html", model / "images.csv").stderr
    with sync_playwright() as driver:
        page, events = (
            driver.chromium.launch(executable_path=shutil.which("chromium")).new_page(),
            [],
        )
        for kind in "dialog", "pageerror", "requestfailed":
            page.on(kind, lambda event: events.append(event))
        page.goto((tmp_path / "review.html").as_uri())
        page.evaluate("() => { while (!more.hidden) more.click(); }")
        assert page.locator("article").count() == 2000
        assert page.evaluate("() => [...document.images].slice(0, 200).every(i => i.naturalWidth)")
        assert MARKUP in page.locator("article .path").first.inner_text()
        page.locator("article", has_text=wrong.rpartition("/")[2]).first.locator(
            "select"
        ).select_option("=1+1")
        page.locator("article").nth(1999).locator("select").select_option(label="Leave it out")
        page.locator("article:not(.changed) .accept").first.click()
        with page.expect_download() as saving:
            page.get_by_text("Save corrections (3)").click()
        saving.value.save_as(tmp_path / "data/corrections.csv")
    assert not events
    again = run(tmp_path / "again", tmp_path / "data", **{"data.corrections": "corrections.csv"})
    after = {each.path: each.label for each in fedsap_app.review(again / "0")}
    assert (len(after), after[wrong], set(after.values())) == (1999, "=1+1", set(names))


def in_a_corner(digit, number):
    """Only the top left corner tells the class."""
    image = picture(number, 8, 48)
    image.paste(Image.fromarray(digits()[0][digits()[1] == digit][number]).resize((20, 20)), (0, 0))
    return image


@pytest.mark.parametrize("encoder", [FROZEN["model.name"], "hf/facebook/dinov2-small"])
def test_explain_marks_the_part_that_tells_the_class(tmp_path, encoder):
    for digit in 0, 1:
        for number in range(90):
            put(tmp_path / "data" / NAMES[digit] / f"{number}.png", in_a_corner(digit, number))
    model = (
        run(tmp_path / "run", tmp_path / "data", **{"model.name": encoder, "data.image-size": 96})
        / "0"
    )
    found = fedsap_app.explain(model, put(tmp_path / "new.png", in_a_corner(0, 99)))
    assert found.label == "zero"
    quarters = found.evidence.reshape(2, 48, 2, 48).mean((1, 3)).flatten()
    assert quarters[0] > max(quarters[1:].max(), 1.5 * quarters[1:].mean())
    assert len(found.neighbours) == 4
    against = fedsap_app.explain(model, tmp_path / "new.png", "one")
    assert (found.is_named, against.is_named) == (True, False)
    assert np.allclose(against.evidence, -found.evidence, atol=1e-3)
    if encoder == FROZEN["model.name"]:
        shutil.copytree(model, tmp_path / "copy")
        both = tmp_path / "new.png", put(tmp_path / "other/new.png", in_a_corner(1, 99))
        done = cli("explain", tmp_path / "copy", *both, "--out", tmp_path / "why")
        assert ("new.png: zero," in done.stdout, "new.png: one," in done.stdout) == (True, True)
        assert done.stderr == ""
        assert [Image.open(path).width > 800 for path in (tmp_path / "why").iterdir()] == [True] * 2


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    root = tmp_path_factory.mktemp("drift")
    write_new(root / "data", range(300), in_classes=True)
    return run(root / "run", root / "data") / "0"


def write_new(folder, numbers, change=lambda image: image, digits=(0, 1), in_classes=False):
    for number in numbers:
        digit = digits[number % len(digits)]
        put(
            folder / (NAMES[digit] * in_classes) / f"{number}.png",
            change(picture(number, digit, 32)),
        )
    return folder


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"change": lambda image: image.point(lambda v: 0.6 * v)},
            "darker: their brightness is 59%",
        ),
        ({"change": lambda image: image.filter(ImageFilter.GaussianBlur(1))}, "more blurred"),
        ({"digits": (1, 1, 1, 1, 1, 0)}, "are named one, where it was"),
        ({"digits": (4, 7)}, "To the model they look different"),
    ],
)
def test_drift_says_what_moved(watched, tmp_path, options, words):
    assert words in str(
        fedsap_app.drift(watched, write_new(tmp_path, range(1000, 1100), **options))
    )


def test_drift_exits_with_3_only_after_a_change(watched, tmp_path):
    same = write_new(tmp_path / "same", range(1000, 1100))
    other = write_new(tmp_path / "other", range(100), digits=(4, 7))
    calm, alarm = cli("drift", watched, same), cli("drift", watched, other, "--json")
    assert (calm.returncode, alarm.returncode) == (0, 3)
    assert "features" in [change["kind"] for change in json.loads(alarm.stdout)["changes"]]
    shutil.copytree(watched, tmp_path / "copy")
    with pytest.raises(InputError, match="--reference"):
        fedsap_app.drift(tmp_path / "copy", other)
    assert fedsap_app.drift(tmp_path / "copy", other, same).changes
    with pytest.raises(InputError, match="0 usable images or groups are too few"):
        fedsap_app.drift(watched, watched.parents[2] / "data")


def test_drift_counts_a_group_or_a_set_of_copies_once(watched, tmp_path):
    write_new(tmp_path, range(1000, 1040))
    for number in range(80):
        shutil.copy(tmp_path / "1001.png", tmp_path / f"copy-{number}.png")
    patient = sorted(write_new(tmp_path / "p", range(2000, 2080), digits=(1,)).iterdir())
    assert fedsap_app.drift(watched, tmp_path).changes
    rows = [{"path": p, "group": "p" if p in patient else p.stem} for p in tmp_path.rglob("*.png")]
    write_table(tmp_path / "groups.csv", [row for row in rows if "copy" not in row["path"].name])
    found = fedsap_app.drift(watched, tmp_path)
    assert (found.new_groups, found.changes) == (41, [])


def test_the_note_on_unknown_images_says_when_they_are_many():
    assert ["is usual" in unknown_note(n, 100) for n in (1, 7, 12)] == [False, False, True]


def test_tiny_sites_print_no_warning_of_a_library(tmp_path):
    data = write_sites(tmp_path / "data", {"a": (0, 1), "b": (0, 1)})
    write_class(data / "c/zero", 0, 2, start=100)
    write_class(data / "c/one", 1, 1, start=100)
    done = cli(
        "run",
        "own-images",
        f"data.source={data}",
        *(f"{k}={v}" for k, v in FROZEN.items()),
        "--out",
        tmp_path / "run",
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert len(fedsap_app.review(tmp_path / "run/clients/c")) == 3
