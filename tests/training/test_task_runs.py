import csv
import io
import json
import re
import shlex
import shutil

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import fedsap_app
from fedsap_app import Classifier
from fedsap_app.common.errors import InputError
from fedsap_app.data.pixels import conform
from fedsap_app.report.page import write_report
from tests.commands import cli
from tests.support import FROZEN, ROOT, TUNED, models, same, write_class, write_sites
from tests.training.task_data import (
    LABELS,
    SITES,
    unmarked,
    write_leaves,
    write_parts,
    write_table,
)

MULTI = {"data.task": "multi-label"}
SCREEN = {"data.unit": "group", "target.class": "cracked", "target.sensitivity": 0.9}


def run(out, source, overrides=None, preset="own-images"):
    usual = (TUNED if preset == "own-images-tuned" else FROZEN) | {"model.precision": "float32"}
    settings = usual | {"data.source": str(source)} | (overrides or {})
    return fedsap_app.run(preset, settings, out=out, quiet=True)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("tasks")
    rows = write_leaves(root)
    write_table(root / "truth.csv", rows)
    write_table(root / "farms.csv", unmarked(rows))
    for seed, site in enumerate(SITES):
        write_parts(root / "parts" / site, seed=seed)
    write_parts(root / "new-parts", 10, seed=9)
    return root


@pytest.fixture(scope="module")
def farms(root):
    return run(root / "farms", root / "farms.csv", MULTI | {"target.sensitivity": 0.9})


@pytest.fixture(scope="module")
def screen(root):
    return run(root / "screen", root / "parts", SCREEN)


def phoma_at_east(root, done):
    return Classifier(done.folder / "clients/east").evaluate(root / "truth.csv").per_class["phoma"]


def test_a_site_learns_a_label_that_it_never_marked(root, farms):
    east = farms.summary["per_client"]["east"]
    assert "phoma" not in east["model"]["per_class"]
    assert (east["model"]["classes_named"], east["alone"]["model"]["classes_named"]) == (3, 2)
    assert east["thresholds"]["phoma"]["source"] == "pooled"
    found = phoma_at_east(root, farms)
    assert found.auroc > 0.9
    assert found.sensitivity > 0.7


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("own-images", {"method": "fedsap", "rounds": 4}),
        ("own-images", {"method": "fedproto", "rounds": 2, "alone": False}),
        ("own-images", {"fedlda.trust": "pooled"}),
        ("own-images-tuned", {"target.specificity": 0.8}),
    ],
)
def test_so_it_does_under_the_other_methods(root, tmp_path, preset, overrides):
    done = run(tmp_path / "run", root / "farms.csv", MULTI | overrides, preset)
    assert min(done.summary["model"]["auroc"], phoma_at_east(root, done).auroc) > 0.8
    if "method" in overrides:
        assert "Each class" in write_report(done.folder).read_text()


def test_fedsap_from_scratch_has_two_prototypes_for_each_label(root, tmp_path):
    settings = {"data.source": str(root / "farms.csv"), "data.partition": "natural", "rounds": 4}
    settings |= MULTI | {"engine": "inline", "device": "cpu", "data.image-size": 16}
    done = fedsap_app.run(None, settings, out=tmp_path / "run", quiet=True)
    assert done.summary["model"]["auroc"] > 0.9
    assert "no phoma" in (done.folder / "figures/similarity.csv").read_text()


@pytest.mark.parametrize("name", ["farms", "screen"])
def test_evaluate_repeats_the_runs_figures(request, name):
    done = request.getfixturevalue(name)
    model = done.folder / "clients/north"
    again, reported = (
        Classifier(model).evaluate(model / "images.csv", "test"),
        done.summary["per_client"]["north"]["model"],
    )
    for measure in "accuracy", "auroc", "sensitivity", "specificity", "test_images", "test_cases":
        assert getattr(again, measure) == pytest.approx(reported[measure])
    assert "sensitivity" in str(again)
    page = write_report(done.folder, mistakes=True).read_text()
    assert "Operating points" in page
    assert "Thresholds aim at a sensitivity of 90%" in page


def test_predict_names_the_labels_past_their_thresholds(root, farms):
    classifier = Classifier(farms.folder / "clients/north")
    least, found = classifier.class_thresholds, classifier.predict(root / "leaves")
    assert set(least) == set(LABELS)
    assert {len(each.labels) for each in found} >= {0, 1, 2}
    for each in found:
        shares = dict(zip(classifier.classes, each.probabilities, strict=True))
        assert each.label == "|".join(name for name in shares if shares[name] >= least[name])
    with pytest.raises(InputError, match="--probabilities"):
        classifier.predict(root / "leaves", top=2)
    with pytest.raises(InputError, match="Leave out --rule"):
        Classifier(farms.folder / "clients/north", rule="all-classes")


def test_predict_gives_a_row_for_a_group_and_the_image_that_decided(root, screen, tmp_path):
    classifier = Classifier(screen.folder / "clients/north")
    found = classifier.predict(root / "new-parts")
    assert screen.summary["model"]["auroc"] > 0.95
    assert [each.images for each in found] == [5] * 10
    assert sum(each.label == each.path.parts[-3] for each in found) >= 9
    assert all("crack" in each.path.name for each in found if each.path.parts[-3] == "cracked")

    rows = []
    for number, path in enumerate(sorted((root / "new-parts").rglob("*.png"))):
        shutil.copy(path, tmp_path / f"{number}.png")
        rows.append({"file": f"{number}.png", "patient_id": path.parent.name})
    expected = {each.path.parent.name: pytest.approx(each.confidence, abs=1e-4) for each in found}
    for given in write_table(tmp_path / "parts.csv", rows), tmp_path:
        assert {each.group: each.confidence for each in classifier.predict(given)} == expected


@pytest.mark.parametrize("name", ["farms", "screen"])
def test_onnx_decides_as_predict_does(request, root, tmp_path, name):
    classifier = Classifier(request.getfixturevalue(name).folder / "clients/north")
    classifier.export_onnx(tmp_path / "model.onnx")
    folder = root / ("leaves" if name == "farms" else "new-parts/cracked/part-9-1")
    files, session = (
        sorted(folder.iterdir())[:20],
        onnxruntime.InferenceSession(tmp_path / "model.onnx"),
    )
    pixels = np.stack([conform(np.asarray(Image.open(f)), (32, 32, 3)) for f in files])
    names = [output.name for output in session.get_outputs()]
    values = session.run(None, {"images": pixels.transpose(0, 3, 1, 2).astype(np.float32) / 255})
    outputs, found = dict(zip(names, values, strict=True)), classifier.predict(*files)
    assert np.allclose(outputs["probabilities"], [each.probabilities for each in found], atol=1e-3)
    assert [tuple(np.array(classifier.classes)[row]) for row in outputs["decision"]] == [
        each.labels for each in found
    ]
    assert (
        json.loads(session.get_modelmeta().custom_metadata_map["class_thresholds"])
        == classifier.class_thresholds
    )
    if name == "screen":
        assert files[outputs["deciding"].item()] == found[0].path


def test_a_resume_and_secure_sums_give_the_same_thresholds(root, farms, tmp_path):
    settings = MULTI | {"target.sensitivity": 0.9, "privacy.secure-sum": True}
    masked = run(tmp_path / "run", root / "farms.csv", settings)
    before, folder = models(masked.folder), masked.folder / "clients/east"
    expected = Classifier(farms.folder / "clients/east").class_thresholds
    assert Classifier(folder).class_thresholds == pytest.approx(expected, rel=1e-3)
    shutil.rmtree(masked.folder / "clients")
    fedsap_app.resume(masked.folder, quiet=True)
    assert same(before, models(masked.folder))
    assert Classifier(folder).class_thresholds == pytest.approx(expected, rel=1e-3)


def test_too_few_cases_are_warned_of(root, screen, tmp_path):
    strict = run(tmp_path / "run", root / "parts", SCREEN | {"target.sensitivity": 0.99})
    assert "few-positives" not in {each["kind"] for each in screen.summary["warnings"]}
    assert any("It needs 300" in each["text"] for each in strict.summary["warnings"])


def test_groups_and_a_target_under_tuning_and_under_noise(root, tmp_path):
    tuned = run(tmp_path / "tuned", root / "parts", SCREEN, "own-images-tuned")
    noise = {"privacy.epsilon": 8, "data.classes": "good,cracked"}
    noisy = run(tmp_path / "noisy", root / "parts", SCREEN | noise)
    assert min(each.summary["model"]["auroc"] for each in (tuned, noisy)) > 0.85
    sites = noisy.summary["per_client"].values()
    assert {site["thresholds"]["cracked"]["source"] for site in sites} == {"own"}


def test_a_site_that_lacks_the_targets_class_still_finds_it(tmp_path):
    write_sites(tmp_path / "data", {"a": (0, 1, 2), "b": (0, 1, 2), "c": (1, 2)}, 40)
    write_class(tmp_path / "new/zero", 0, 30, start=130)
    done = run(
        tmp_path / "run", tmp_path / "data", {"target.class": "Zero", "target.sensitivity": 0.9}
    )
    assert Classifier(done.folder / "clients/c").evaluate(tmp_path / "new").accuracy > 0.7


@pytest.mark.parametrize("trust", ["auto", "pooled"])
def test_unseen_is_what_the_site_would_get_without_labels(tmp_path, trust):
    write_sites(tmp_path / "data", dict.fromkeys("abc", (1, 3, 8, 9)), 40)
    everyone = run(tmp_path / "all", tmp_path / "data", {"fedlda.trust": trust})
    (tmp_path / "data/c").rename(tmp_path / "labelled")
    shutil.copytree(tmp_path / "labelled", tmp_path / "data/c/unlabelled")
    without = run(tmp_path / "without", tmp_path / "data", {"fedlda.trust": trust})
    (tmp_path / "labelled").rename(tmp_path / "data/c/labelled")
    table = (everyone.folder / "clients/c/images.csv").read_text().replace("/c/", "/c/labelled/")
    (tmp_path / "c.csv").write_text(table)
    real = Classifier(without.folder / "clients/c").evaluate(tmp_path / "c.csv", "test")
    unseen = everyone.summary["per_client"]["c"]["unseen"]
    assert 0.5 < real.accuracy < 1
    assert (real.accuracy, real.auroc) == pytest.approx(
        (unseen["accuracy"], unseen["auroc"]), abs=1e-3
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (MULTI | {"method": "fedavg"}, "cannot do data.task=multi-label. These can: fedsap, "),
        (MULTI | {"privacy.epsilon": 4}, "privacy.epsilon does not cover"),
        (MULTI | {"target.sensitivity": 0.9, "target.class": "rost"}, "rost is no class.*rust"),
        ({"target.sensitivity": 0.9}, "Set target.class"),
        (MULTI | {"target.sensitivity": 0.9, "target.specificity": 0.9}, "Set one"),
        (MULTI | {"data.unit": "group"}, "names no groups"),
    ],
)
def test_what_cannot_be_done_is_refused(root, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        run(tmp_path / "run", root / "farms.csv", overrides)
    assert not (tmp_path / "run").exists()


def test_every_form_of_table_gives_the_same_marks_by_the_suggested_command(root, tmp_path):
    with (root / "farms.csv").open() as file:
        rows = list(csv.DictReader(file))

    def present(row):
        return [name for name in LABELS if row[f"label:{name}"] == "1"] or ["No Finding"]

    def plain(row):
        return {"path": row["path"], "site": row["site"]}

    forms = [
        [plain(row) | {n: row[f"label:{n}"] or "-1.0" for n in LABELS} for row in rows],
        [plain(row) | {"Finding Labels": "|".join(present(row))} for row in rows],
        [plain(row) | {"label": name} for row in rows for name in present(row)],
    ]
    expected = str(
        fedsap_app.inspect("own-images", MULTI | {"data.source": str(root / "farms.csv")})
    )
    assert "phoma at east" in expected
    for form in forms:
        with pytest.raises(InputError) as refusal:
            fedsap_app.inspect(
                "own-images", {"data.source": str(write_table(tmp_path / "t.csv", form))}
            )
        _, _, preset, *settings = shlex.split(str(refusal.value).splitlines()[-1])
        assert (
            str(fedsap_app.inspect(preset, settings)).splitlines()[2:] == expected.splitlines()[2:]
        )


def test_capitals_and_formatted_numbers_in_a_table_of_marks(root, tmp_path):
    header, rows = (root / "farms.csv").read_text().split("\n", 1)
    rows = re.sub(r"(?m),([01])(?=,|$)", r",\1.00E+00", rows)
    (tmp_path / "t.csv").write_text(f"{header.replace('label:', 'Label: ')}\n{rows}")
    first, second = (
        fedsap_app.inspect("own-images", MULTI | {"data.source": str(table)}).counts
        for table in (root / "farms.csv", tmp_path / "t.csv")
    )
    assert "E+00" in rows and first == second


def test_the_manuals_recipes(root, tmp_path):
    for name in "leaves", "parts", "new-parts":
        shutil.copytree(root / name, tmp_path / name)
    (tmp_path / "leaves.csv").write_text((root / "farms.csv").read_text().replace("label:", ""))
    write_sites(tmp_path / "photos", {"a": (0, 1), "b": (0, 1)})
    write_class(tmp_path / "photos/new/unlabelled", 1, 20, start=100)
    small, outputs = [f"{key}={value}" for key, value in FROZEN.items()], []
    for line in re.findall(
        r"^fedsap (.*)", (ROOT / "docs/how-to/tasks.md").read_text(), re.MULTILINE
    ):
        words = shlex.split(line, comments=True)
        done = cli(*words, *small * (words[0] == "run"), cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        outputs.append(done.stdout + done.stderr * (words[0] == "run"))
    leaves, parts, new = (list(csv.DictReader(io.StringIO(outputs[n]))) for n in (1, 3, 7))
    assert any("|" in row["label"] for row in leaves)
    assert [row["images"] for row in parts] == ["5"] * 10
    assert "pooled cases" in outputs[4]
    assert "groups" in outputs[5]
    assert "unseen" in outputs[6]
    assert [row["label"] for row in new].count("one") >= 19
