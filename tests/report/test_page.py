import csv
import json
import re
from statistics import fmean, stdev

import pytest

import fedsap_app
from fedsap_app.report.board import write_tensorboard
from fedsap_app.report.results import tabulate
from fedsap_app.report.subject import Entry, Group, Subject
from fedsap_app.results.folder import RunFolder
from fedsap_app.results.tables import gains
from tests.commands import cli
from tests.support import RESNET, TUNED, small_run


def test_a_runs_page_is_self_contained_and_keeps_names_as_text(sites, tmp_path):
    hostile = sites.rename(tmp_path / "<img src=x>")
    overrides = {"data.source": hostile, "data.partition": "natural", "clients": 3}
    run = small_run(tmp_path / "run", overrides | {"data.aliases.one": r"=$\bad$ <script>"})
    page = fedsap_app.write_report(run.folder).read_text()
    assert "<script" not in page
    assert {source[:15] for source in re.findall(r'<img[^>]*src="?(.*)', page)} == {
        "data:image/png;"
    }
    sections = page.split("<h2>")[1:]
    opening = [
        "How good is each site",
        "Which classes does each site name",
        "Did each site gain",
        "Each client",
        "Each class",
        "Confusion matrix",
        "ROC curves",
        "Can the confidence",
        "By rule",
    ]
    assert all(map(str.startswith, sections, opening))
    assert all(str(gain) in sections[2] for gain in gains(run.summary).values())
    assert f"{100 * run.summary['accuracy']['head']:.1f}" in sections[8]
    figures = run.folder / "figures"
    expected = "accuracy calibration confusion curriculum gains gradients holdings losses "
    expected += "roc rules silhouette similarity tsne"
    assert " ".join(sorted(path.stem for path in figures.glob("*.pdf"))) == expected
    with (figures / "accuracy.csv").open() as file:
        drawn = [float(row["accuracy"]) for row in csv.DictReader(file)]
    assert drawn == [100 * row["accuracy"]["head"] for row in RunFolder(run.folder).read_metrics()]
    assert "'=$" in (figures / "holdings.csv").read_text()
    assert list(write_tensorboard(run.folder).glob("run/events.*"))


@pytest.mark.parametrize("method", ["local", "fedavg"])
def test_figures_that_a_method_has_nothing_for_are_left_out(tmp_path, method):
    run = small_run(tmp_path, {"method": method, "clients": 1, "rounds": 2})
    titles = re.findall("<h2>(.*)</h2>", fedsap_app.write_report(run.folder).read_text())
    assert "Loss terms" in titles
    assert not {"Curriculum", "Prototype similarity", "The maturity gap"} & set(titles)


def test_an_ablation_is_paired_with_its_first_row_and_repeats_no_baseline(tmp_path):
    def group(method, scaling, name, probes):
        runs = [RunFolder(tmp_path / f"{name}-{seed}") for seed in range(2)]
        for run, probe in zip(runs, probes, strict=True):
            summary = {"accuracy": {"head": 0.9, "all_classes": None}, "seconds_per_round": 1}
            summary |= {"bytes_per_round": {}, "representation": {"linear_probe": probe}}
            run.path.mkdir(exist_ok=True)
            run.summary.write_text(json.dumps(summary | {"format": 1, "model": None}))
        names = [run.path.name for run in runs]
        entry = Entry(method=method, varied={"ssd.scaling": scaling}, runs=names)
        return Group(entry, dict(enumerate(runs)), "linear_probe")

    groups = [group("ssd", "1", "on", [0.4, 0.6]), group("local", "1", "local", [None] * 2)]
    groups += [group("ssd", "0", "off", [0.38, 0.58]), group("local", "0", "local", [None] * 2)]
    table = tabulate(Subject(tmp_path, groups, {}, is_comparison=True))
    column = table.header.index("Minus first row")
    assert [(row[0], row[column]) for row in table.rows] == [
        ("ssd (ssd.scaling=1)", "-"),
        ("ssd (ssd.scaling=0)", "-2.0 (-2.0 to -2.0)"),
        ("local", "-"),
    ]
    assert len(table.numbers) == 4


def test_mistakes_are_shown_only_when_asked_for(tmp_path):
    run = small_run(tmp_path / "run", {"clients": 2, "rounds": 1, "eval-every": 9})
    page = fedsap_app.write_report(run.folder, mistakes=True).read_text()
    with (run.folder / "figures" / "mistakes.csv").open() as file:
        rows = list(csv.DictReader(file))
    wrong = sum(row["images"] - row["correct"] for row in run.summary["per_class"]["head"].values())
    assert len(rows) == min(wrong, 24) > 0
    assert all(row["label"] != row["said"] for row in rows)
    assert rows == sorted(rows, key=lambda row: -float(row["confidence"]))
    assert "confident mistakes" in page
    assert "confident mistakes" not in fedsap_app.write_report(run.folder).read_text()
    assert not list(run.folder.glob("figures/mistakes.*"))


def test_a_comparison_gives_tidy_scores_a_booktabs_table_and_column_figures(tmp_path):
    class Here(fedsap_app.FedSAP):  # Runs in this process, which saves four starts.
        pass

    settings, vary = {"clients": 2, "rounds": 2, "device": "cpu"}, {"fedsap.scale": ["32", "8"]}
    fedsap_app.compare(None, settings, methods=[Here], seeds=2, vary=vary, out=tmp_path, quiet=True)
    entries = json.loads((tmp_path / "comparison.json").read_text())["entries"]
    method = entries[0]["method"]
    with (tmp_path / "scores.csv").open() as file:
        rows = list(csv.DictReader(file))
    wanted = {"method": method, "fedsap.scale": "32", "seed": "1", "round": "2", "client": "1"}
    wanted |= {"measure": "accuracy", "rule": "prototype"}
    (row,) = (row for row in rows if wanted.items() <= row.items())
    summaries = [RunFolder(tmp_path / run).read_summary() for run in entries[0]["runs"]]
    assert float(row["value"]) == summaries[1]["per_client"]["1"]["accuracy"]["prototype"]
    assert {row["fedsap.scale"] for row in rows if row["method"] == "local"} == {""}

    with (tmp_path / "figures" / "paper-by-fedsap.scale.csv").open() as file:
        (point,) = (row for row in csv.DictReader(file) if row["fedsap.scale"] == "32")
    seeds = [100 * summary["accuracy"]["head"] for summary in summaries]
    assert (float(point["accuracy"]), float(point["sd"])) == pytest.approx(
        (fmean(seeds), stdev(seeds))
    )
    assert b"/MediaBox [ 0 0 237.6 " in (tmp_path / "figures" / "paper-rounds.pdf").read_bytes()
    with (tmp_path / "figures" / "gains.csv").open() as file:
        assert all(
            float(r["low"]) < float(r["gain"]) < float(r["high"]) for r in csv.DictReader(file)
        )

    for path in tmp_path.glob("runs/*/state/*/answers.json"):  # As older runs are.
        path.unlink()
    names = ["--name", f"{method}=Ours & co", "--name", "local=Alone"]
    assert cli("report", tmp_path, "--columns", "minus-local,accuracy", *names).returncode == 0
    assert (tmp_path / "figures" / "gains.csv").read_text().count("\n") == 1 + 2 * 2
    lines = (tmp_path / "table.tex").read_text().splitlines()
    assert lines[1:4] == [r"\toprule", r"Method & Minus Alone & Accuracy \\", r"\midrule"]
    assert lines[4].startswith(r"Ours \& co (fedsap.scale=32) & ")
    with pytest.raises(fedsap_app.InputError, match="Did you mean accuracy"):
        fedsap_app.write_report(tmp_path, columns=["acuracy"])


def test_clients_that_end_with_features_of_different_widths_are_reported(tmp_path):
    encoders = {"model.name": [TUNED["model.name"], RESNET], "data.image-size": 28, "report": True}
    run = small_run(tmp_path, encoders | {"method": "local", "clients": 2, "rounds": 1})
    assert (run.folder / "figures" / "tsne.pdf").exists()
