import csv
import json
import re

import pytest

import fedsap_app
from fedsap_app.report.board import write_tensorboard
from fedsap_app.report.results import tabulate
from fedsap_app.report.subject import Entry, Group, Subject
from fedsap_app.runs.folder import RunFolder
from tests.support import small_run


def test_a_runs_page_is_self_contained_and_keeps_names_as_text(sites, tmp_path):
    hostile = sites.rename(tmp_path / "<img src=x>")
    overrides = {"data.source": hostile, "data.partition": "natural", "clients": 3}
    run = small_run(tmp_path / "run", overrides | {"data.aliases.one": r"=$\bad$ <script>"})
    page = fedsap_app.write_report(run.folder).read_text()
    assert "<script" not in page
    assert {source[:15] for source in re.findall(r'<img[^>]*src="?(.*)', page)} == {
        "data:image/png;"
    }
    assert f"{100 * run.summary['accuracy']['head']:.1f}" in page.split("<h2>")[0]
    figures = run.folder / "figures"
    expected = (
        "accuracy confusion curriculum gains gradients holdings losses silhouette similarity tsne"
    )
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
            run.summary.write_text(json.dumps(summary | {"format": 1}))
        names = [run.path.name for run in runs]
        entry = Entry(method=method, varied={"ssd.scaling": scaling}, runs=names)
        return Group(entry, dict(enumerate(runs)), "linear_probe")

    groups = [group("ssd", "1", "on", [0.4, 0.6]), group("local", "1", "local", [None] * 2)]
    groups += [group("ssd", "0", "off", [0.38, 0.58]), group("local", "0", "local", [None] * 2)]
    table = tabulate(Subject(tmp_path, groups, {}, is_comparison=True))
    column = table.header.index("Minus first row")
    assert [(row[0], row[column]) for row in table.rows] == [
        ("ssd (ssd.scaling=1)", "-"),
        ("ssd (ssd.scaling=0)", "-2.0 ± 0.0"),
        ("local", "-"),
    ]
    assert len(table.numbers) == 4
