import csv
import re

import pytest

import fedsap_app
from fedsap_app.report.board import write_tensorboard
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
