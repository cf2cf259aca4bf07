"""Federations on which a plausible score is a wrong one."""

import csv
import io
import json
import re

import numpy as np
import pytest

import fedsap_app
from fedsap_app import Classifier, InputError
from fedsap_app.classifier.folder import read_card
from fedsap_app.results.folder import RunFolder
from tests.commands import cli
from tests.pictures import picture, put, put_thrice, view
from tests.support import FROZEN, NAMES, FaultyGrid, site_node, write_class, write_sites

SITES = "north", "south", "east"
REAL = FROZEN | {"method": "fedlda", "rounds": 1, "fedlda.trust": "auto"}


def own_images(source, overrides=None, quiet=True):
    settings = FROZEN | {"data.source": source} | (overrides or {})
    return fedsap_app.run("own-images", settings, out=source.parent / "run", quiet=quiet)


def warned(summary, kind):
    return {warning["site"] for warning in summary["warnings"] if warning["kind"] == kind}


def listed(model):
    with (model / "images.csv").open() as file:
        return list(csv.DictReader(file))


def test_clean_data_gets_no_warning_and_no_word_of_rules(sites, capsys):
    run = own_images(sites, {"report": True}, quiet=False)
    said = capsys.readouterr().out.replace(str(run.folder.parent), "")
    assert run.summary["warnings"] == []
    assert "commonest class" in said
    page = re.sub("base64,[^>]*", "", (run.folder / "report.html").read_text())
    assert not re.search(r"Warning|\bhead\b|\b[Rr]ule\b|all.classes", said + page.split("<pre>")[0])


def test_patients(tmp_path):
    random, rows = np.random.default_rng(0), ["path,label,site,patient_id"]
    for patient, number in np.ndindex(36, 20):
        name = f"scans/{patient}_{number}.png"
        put(tmp_path / "data" / name, view(picture(patient, patient % 2), random, 24))
        rows.append(f"{name},{NAMES[patient % 2]},{SITES[patient // 12]},P{patient}")
    (tmp_path / "data/labels.csv").write_text("\n".join(rows))
    run = own_images(tmp_path / "data", {"data.labels": "labels.csv"})
    for name, site in run.summary["per_client"].items():
        images = listed(run.folder / "clients" / name)
        assert len({(row["path"].rpartition("_")[0], row["split"]) for row in images}) == 12
        model, (low, high) = site["model"], site["model"]["intervals"]["accuracy"]
        assert model["test_images"] == 20 * model["test_groups"] > 0
        assert high - low > 0.35
        assert site["choices"]["trust"] > 0
    assert not warned(run.summary, "copies")


def test_the_sharing_minimum_counts_patients(tmp_path, caplog):
    write_sites(tmp_path / "data", {"a": (0, 1), "b": (0, 1)})
    write_class(tmp_path / "data/a/rare", 7, 20)
    rows = [f"{path},P{n % 2}" for n, path in enumerate(tmp_path.glob("data/a/rare/*"))]
    rows += [f"{path}," for path in tmp_path.glob("data/a/[oz]*/*")]
    (tmp_path / "data/a/patients.csv").write_text("\n".join(["path,patient", *rows]))
    nodes = [site_node(tmp_path, name) for name in "ab"]
    run = RunFolder(FaultyGrid(nodes).serve(tmp_path / "run", REAL))
    assert run.read_summary()["per_client"]["a"]["class_counts"]["rare"] == 0
    assert "a shares nothing of rare" in caplog.text
    named = Classifier(tmp_path / "state/b/latest").predict(tmp_path / "data/a/rare")
    assert "rare" not in {each.label for each in named}


def test_copies(tmp_path):
    random = np.random.default_rng(0)
    for number in range(80):
        folder = tmp_path / "data" / SITES[number // 40] / "ab"[number % 2]
        put_thrice(folder, number, picture(number), random)
    summary = own_images(tmp_path / "data").summary
    assert summary["model"]["accuracy"] < 0.65
    assert summary["model"]["test_images"] == 3 * summary["model"]["test_groups"]
    assert warned(summary, "copies") == {"north", "south"}


def test_copies_at_two_sites(tmp_path):
    for number in range(80):
        for site, quality in ("north", 95), ("south", 80):
            path = tmp_path / "data" / site / "ab"[number % 2] / f"{number}.jpg"
            put(path, picture(number), quality=quality)
    summary = own_images(tmp_path / "data").summary
    assert warned(summary, "copies") == {"north", "south"}
    assert all(site["gain"]["low"] < 0 for site in summary["per_client"].values())
    assert summary["model"]["accuracy"] < 0.75


def test_no_skill(tmp_path, capsys):
    for number in range(450):
        label = "defect" if number % 5 == 0 else "good"
        put(tmp_path / "data" / SITES[number % 3] / label / f"{number}.png", picture(number))
    run = own_images(tmp_path / "data", {"report": True}, quiet=False)
    assert warned(run.summary, "no-skill") == set(SITES)
    assert run.summary["model"]["baseline"] > 0.7
    said, page = capsys.readouterr().out, (run.folder / "report.html").read_text()
    assert f"{100 * run.summary['model']['baseline']:.1f}%" in said
    for text in said, page.split("<h2>")[0]:
        assert text.count("better than always naming the commonest class") == 3


def test_one_class_tested(tmp_path, capsys):
    for number, site in enumerate(SITES):
        write_class(tmp_path / "data" / site / "sick", 0, 50, 50 * number)
        write_class(tmp_path / "data" / site / "healthy", 1, 3, 3 * number)
    summary = own_images(tmp_path / "data", quiet=False).summary
    assert warned(summary, "untested-class") == set(SITES)
    for scores in summary, *summary["per_client"].values():
        assert scores["model"]["balanced_accuracy"] is scores["model"]["auroc"] is None
        assert scores["balanced_accuracy"]["head"] is None
        assert scores["model"]["baseline"] == 1
    assert re.search(
        r"Mean .* undefined .*\(\d+ to 100\) +undefined +100.0%", capsys.readouterr().out
    )


@pytest.mark.parametrize("is_real", [False, True])
def test_swapped(tmp_path, is_real):
    data = write_sites(tmp_path / "data", dict.fromkeys(SITES, (0, 1, 4)), count=40)
    for old, new in ("zero", "x"), ("four", "zero"), ("x", "four"):
        (data / "east" / old).rename(data / "east" / new)
    if is_real:
        grid = FaultyGrid([site_node(tmp_path, name) for name in SITES])
        summary = RunFolder(grid.serve(tmp_path / "run", REAL)).read_summary()
    else:
        summary = own_images(data).summary
    (warning,) = summary["warnings"]
    assert (warning["kind"], warning["site"]) == ("labels-disagree", "east")
    assert "of four look like the other sites' zero" in warning["text"]


@pytest.mark.parametrize("secure", [False, True])
def test_site_is_class(tmp_path, secure):
    write_class(tmp_path / "data/north/healthy", 0, 50)
    write_class(tmp_path / "data/south/sick", 0, 50, start=50)
    run = own_images(tmp_path / "data", {"data.layout": "site-class", "privacy.secure-sum": secure})
    assert warned(run.summary, "site-is-class") == {"north", "south"}


@pytest.mark.parametrize(
    "overrides",
    [{}, {"privacy.epsilon": 1}, {"method": "fedsap", "rounds": 1, "model.adapter": 0}],
)
def test_few_classes_each(tmp_path, overrides):
    holdings = {site: range(3 * n, 3 * n + 4) for n, site in enumerate(SITES)}
    run = own_images(write_sites(tmp_path / "data", holdings, 50), overrides)
    for name, site in run.summary["per_client"].items():
        model = run.folder / "clients" / name
        truth = {row["path"]: row["label"] for row in listed(model) if row["split"] == "test"}
        named = Classifier(model).predict(*truth)
        assert np.mean([p.label == truth[str(p.path)] for p in named]) == site["model"]["accuracy"]
        ours, alone = (each["model"]["balanced_accuracy"] for each in (site, site["alone"]))
        assert site["gain"]["difference"] == pytest.approx(ours - alone)
    ours, alone = run.summary["model"], run.summary["alone"]["model"]
    if "privacy.epsilon" in overrides:  # So few images are drowned, and must do no harm.
        assert ours["all_classes"] > alone["all_classes"] - 0.1
        assert warned(run.summary, "class-not-named") == set(SITES)
    else:
        assert ours["all_classes"] > alone["all_classes"] + 0.3


def test_evaluate_and_predict_give_the_tables_figures_at_a_real_site(sites, tmp_path):
    grid = FaultyGrid([site_node(tmp_path, name) for name in "abc"])
    run = RunFolder(grid.serve(tmp_path / "run", REAL | {"report": True}))
    table, model = run.read_summary()["per_client"]["a"]["model"], tmp_path / "state/a/latest"
    listed = model.with_name(run.progress().experiment) / "images.csv"
    done = cli("evaluate", model, listed, "--split", "test", "--json")
    for name in "accuracy", "balanced_accuracy", "auroc", "baseline", "test_groups":
        assert json.loads(done.stdout)[name] == pytest.approx(table[name])
    assert json.loads(done.stdout)["intervals"]["auroc"] == pytest.approx(
        table["intervals"]["auroc"]
    )

    rows = list(
        csv.DictReader(io.StringIO(cli("predict", model, sites / "a", "--probabilities").stdout))
    )
    for row in rows:
        shares = {name[2:]: float(cell) for name, cell in row.items() if name.startswith("p_")}
        assert (len(shares), max(shares, key=shares.get)) == (4, row["label"])
        assert sum(shares.values()) == pytest.approx(1, abs=1e-5)
    for images, confidence, _ in run.read_summary()["per_client"]["a"]["calibration"]:
        assert confidence == round(confidence, 2 if images < 5 else 1)  # No image's own score.
    page = (run.path / "report.html").read_text()
    assert not re.search(
        "digits|partition|shots|engine|workers|>-<", re.sub("base64,[^>]*", "", page)
    )


def test_a_real_site_tells_no_figure_of_a_class_that_it_withholds(sites, tmp_path):
    write_class(sites / "a" / "seven", 7, 16)
    grid = FaultyGrid([site_node(tmp_path, name) for name in "ab"])
    run = grid.serve(tmp_path / "run", REAL | {"data.share-minimum": 15})
    summary = RunFolder(run).read_summary()
    assert "seven" in read_card(tmp_path / "state/a/latest").scores.model.per_class
    site = summary["per_client"]["a"]
    told = site["model"]["per_class"], site["alone"]["model"]["per_class"], summary["histograms"]
    for figures in *told, *summary["per_class"].values():
        assert "zero" in figures and "seven" not in figures


def test_evaluate_leaves_out_what_the_model_trained_on(tmp_path):
    for number in range(80):
        path = tmp_path / "data" / SITES[number // 40] / NAMES[number % 2] / f"{number}.png"
        put(path, picture(number, number % 2))
    run = own_images(tmp_path / "data")
    model = run.folder / "clients/north"
    rows = [row for site in SITES[:2] for row in listed(run.folder / "clients" / site)]
    trained = [row for row in rows if row["split"] == "train"]
    result = Classifier(model).evaluate(tmp_path / "data")
    assert (result.images, result.training_images_left_out) == (80 - len(trained), len(trained))
    assert f"Left out {len(trained)} images that the model trained on" in result.notes[-1]
    done = cli("evaluate", model, tmp_path / "data", "--include-training", "--json")
    assert json.loads(done.stdout)["images"] == 80
    assert "flattered" in done.stderr

    for row in trained:
        number = int(row["path"].rpartition("/")[2].removesuffix(".png"))
        put(tmp_path / "again" / row["label"] / f"{number}.jpg", picture(number, number % 2, 64))
    with pytest.raises(InputError, match="--include-training"):
        Classifier(model).evaluate(tmp_path / "again")
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    assert Classifier(model).evaluate(moved).images == result.images
    (model / "images.csv").unlink()
    assert "images.csv is not here" in Classifier(model).evaluate(moved).notes[-1]
