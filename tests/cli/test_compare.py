import csv
import json
import re
import shutil

import pytest

import fedsap_app
from fedsap_app import InputError, RunError, load_settings
from fedsap_app.cli.plan import plan, run_name
from fedsap_app.config.loading import as_text, load_study, override, presets, to_yaml
from fedsap_app.report.results import Estimate, with_deviation, with_interval
from fedsap_app.results.folder import RunFolder
from tests.commands import cli
from tests.support import ROOT


def test_an_axis_touches_only_the_methods_that_have_it():
    vary, tune = {"method.alignment": ["1", "10"]}, {"fedsap.scale": ["8", "32"]}
    cells = plan(load_settings(), ["fedsap", "fedproto"], 2, vary, tune)
    assert [(c.method, len(c.trials)) for c in cells[2:]] == [
        ("local", 1),
        ("fedsap", 2),
        ("fedproto", 1),
    ]
    assert cells[4].trials[0].runs[1].fedproto.alignment == 10
    runs = {run_name(run) for cell in cells for trial in cell.trials for run in trial.runs}
    assert len(runs) == 2 * (4 + 2 + 1)


def test_varying_one_methods_setting_repeats_no_other_method():
    vary = {"data.ways": ["3", "5"], "fedsap.scale": ["8", "32"]}
    cells = plan(load_settings(), ["fedsap", "fedproto"], 1, vary, {})
    assert [c.varied for c in cells if c.method == "fedproto"] == [{"data.ways": w} for w in "35"]
    assert len({run_name(cell.trials[0].runs[0]) for cell in cells}) == len(cells) == 4 + 2 + 2


def test_a_users_method_is_not_repeated_for_another_methods_setting():
    class Averaging(fedsap_app.FedAvg):
        pass

    class Separating(fedsap_app.FedSAP):
        pass

    methods = ["fedsap", as_text(Averaging), as_text(Separating)]
    cells = plan(load_settings(), methods, 1, {"fedsap.scale": ["8", "32"]}, {})
    assert [sum(cell.method == method for cell in cells) for method in methods] == [2, 1, 2]


def test_one_comparison_spans_presets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, ways in ("two", 2), ("five", 5):
        (tmp_path / f"{name}.yaml").write_text(f"preset: digits\ndata.ways: {ways}")
    vary = {"preset": ["two.yaml", "five.yaml"]}
    options = {"methods": ["fedproto"], "seeds": 2, "rule": "prototype", "quiet": True}
    root = fedsap_app.compare(None, ["clients=2", "rounds=4"], vary=vary, out="out", **options)

    def rows(name):
        return list(csv.DictReader((root / name).read_text().splitlines()))

    table = rows("results.csv")
    assert [row["preset"] for row in table] == ["two.yaml"] * 2 + ["five.yaml"] * 2
    for ours, alone in table[:2], table[2:]:
        gain = float(ours["accuracy"]) - float(alone["accuracy"])
        assert float(ours["minus_local"]) == pytest.approx(gain)
    assert {RunFolder(run).settings().data.ways for run in root.glob("runs/*")} == {2, 5}
    curves = {(row["run"], row["rule"]) for row in rows("figures/paper-rounds.csv")}
    assert {
        ("local (preset=two.yaml)", "head"),
        ("fedproto (preset=five.yaml)", "prototype"),
    } < curves

    assert cli("report", root, "--rounds", "2,3").returncode == 0
    assert {row["round"] for row in rows("figures/tsne.csv")} == {"2", "3"}
    assert "Choose from: 1, 2, 3" in cli("report", root, "--rounds", "9").stderr


def test_a_table_shows_the_deviation_and_a_differences_interval():
    estimate = Estimate.of([0.70, 0.72, 0.74])
    assert with_deviation(estimate) == "72.0 ± 2.0"
    assert with_interval(estimate) == "+72.0 (+67.0 to +77.0)"


def test_the_interval_is_students():
    estimate = Estimate.of([0.70, 0.72, 0.74])
    assert (estimate.mean, estimate.margin) == pytest.approx((72, 4.3027 * 2 / 3**0.5), rel=1e-4)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"methods": ["fedsapp"]}, "Did you mean fedsap"),
        ({"vary": {"data.shots": ["4", "900"]}}, "data.shots=900"),
        ({"tune": {"method.mu": ["1"]}}, "None of the methods"),
    ],
)
def test_an_impossible_study_is_refused_before_any_run(tmp_path, options, expected):
    with pytest.raises(InputError, match=expected):
        fedsap_app.compare(**{"methods": ["fedsap"], "out": tmp_path / "study"} | options)
    assert not (tmp_path / "study").exists()


def test_a_study_tunes_survives_a_failure_pairs_seeds_and_skips_finished_runs(tmp_path):
    settings = {"clients": 3, "rounds": 2, "device": "cpu"}
    with pytest.raises(RunError, match="1 runs failed"):
        fedsap_app.compare(
            None, settings, methods=["fedsap"], seeds=2, out=tmp_path, quiet=True,
            tune={"fedsap.separation": ["1e38", "0.1"]},
        )  # fmt: skip
    entries = json.loads((tmp_path / "comparison.json").read_text())["entries"]
    assert entries[0]["tuned"] == {"fedsap.separation": "0.1"}
    ours, alone = ([RunFolder(tmp_path / run).read_summary() for run in e["runs"]] for e in entries)
    holdings = [[c["class_counts"] for c in s["per_client"].values()] for s in (*ours, *alone)]
    assert holdings[:2] == holdings[2:]
    assert holdings[0] != holdings[1]
    gains = [
        a["accuracy"]["head"] - b["accuracy"]["head"] for a, b in zip(ours, alone, strict=True)
    ]
    with (tmp_path / "results.csv").open() as file:
        assert float(next(csv.DictReader(file))["minus_local"]) == pytest.approx(50 * sum(gains))
    for name in "results.md", "results.tex", "report.html":
        assert re.search(r"(?s)reconstruction.*failed", (tmp_path / name).read_text())

    words = [f"{key}={value}" for key, value in settings.items()]
    again = cli("compare", *words, "--methods", "fedsap", "--seeds", 2, "--out", tmp_path)
    assert again.returncode == 0, again.stderr
    assert "Finished" not in again.stdout
    assert "| fedsap" in again.stdout


def test_a_comparison_says_how_long_it_will_take_before_any_run_ends(tmp_path, capsys):
    settings = {"clients": 3, "rounds": 40, "eval-every": 40, "device": "cpu"}
    fedsap_app.compare(None, settings, methods=["local"], seeds=1, out=tmp_path)
    assert re.search(r"the rest will take 0:0\d:\d\d\.\nFinished", capsys.readouterr().out)


def test_every_study_preset_plans_and_tunes_on_equal_budgets():
    for name in (name for name in presets() if name.startswith("study-")):
        study = load_study(name)
        cells = plan(
            load_settings(name), study.methods, study.seeds, study.vary, study.tune, study.trials
        )
        assert len({len(cell.trials) for cell in cells if cell.method != "local"}) == 1, name
        assert len({run_name(cell.trials[0].runs[0]) for cell in cells}) > 2, name


def test_a_file_names_its_study_and_an_older_versions_runs_are_recognised(tmp_path):
    stored = RunFolder(ROOT / "tests" / "stored" / "format-1")
    settings = override(stored.settings(), {"alone": False, "engine": "inline"})
    study = "compare:\n  methods: fedsap\n  seeds: 1\n  rule: prototype\n"
    (tmp_path / "study.yaml").write_text(to_yaml(settings) + study)
    old = shutil.copytree(stored.path, tmp_path / "out" / "runs" / "an-older-name")
    text = re.sub("alone: .*", "alone: false", stored.config.read_text())
    (old / "config.yaml").write_text(re.sub("engine: .*", "engine: inline", text))
    (tmp_path / "out" / "comparison.json").write_text('{"format": 1, "rule": "head"}')
    fedsap_app.compare(tmp_path / "study.yaml", out=tmp_path / "out", quiet=True)
    result = json.loads((tmp_path / "out" / "comparison.json").read_text())
    assert (result["rule"], result["entries"][0]["runs"]) == ("prototype", ["runs/an-older-name"])
    assert len(list((tmp_path / "out" / "runs").iterdir())) == 2


@pytest.mark.parametrize(
    ("section", "expected"),
    [
        ("{method: fedsap}", "under compare: Unknown setting .method.*It holds methods"),
        ("{seeds: 2}", "Add --methods"),
        ("{methods: fedsap, vary: {seed: [1, 2]}}", "cannot be an axis"),
        ("{methods: fedsap, vary: {train.lrr: [1, 2]}}", "Did you mean train.lr"),
        ("{methods: fedsap, vary: {train.lr: []}}", "train.lr has no values"),
    ],
)
def test_a_faulty_study_file_is_explained(tmp_path, section, expected):
    (tmp_path / "study.yaml").write_text(f"compare: {section}")
    with pytest.raises(InputError, match=expected):
        fedsap_app.compare(tmp_path / "study.yaml", out=tmp_path / "out")


def test_an_axis_may_hold_null():
    cells = plan(load_settings(), ["local"], 1, {"data.image-size": ["null", "16"]}, {})
    assert [cell.trials[0].runs[0].data.image_size for cell in cells] == [None, 16]


def test_a_live_comparisons_folder_is_refused(tmp_path):
    (tmp_path / "comparison.json").write_text('{"rule": "head"}')
    with RunFolder(tmp_path).locked(), pytest.raises(InputError, match="in use"):
        fedsap_app.compare(methods=["fedsap"], out=tmp_path, quiet=True)
