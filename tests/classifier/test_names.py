"""Names of any kind stay text, in CSV and in figures."""

import csv
import io
import warnings

from PIL import Image

from fedsap_app import Classifier
from fedsap_app.common.names import escaped, unescaped
from fedsap_app.report.chart import Chart, drawing, shown
from tests.commands import cli
from tests.support import small_run, write_class

CLASSES = ["a\\b", "caf\udce9", "line\nbreak|", "_rest", "猫", "x" * 220]


def test_odd_names_pass_through_run_report_evaluate_and_predict(tmp_path):
    for site in "é" * 120, "%" * 100:
        for digit, label in enumerate(CLASSES):
            write_class(tmp_path / "data" / site / label, digit, 5, start=5 * (site[0] == "%"))
    settings = {"data.source": tmp_path / "data", "data.partition": "auto", "clients": 2}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph|constrained_layout")
        run = small_run(tmp_path / "run", settings | {"rounds": 1, "report": True})
    model = run.folder / "clients" / ("é" * 120)
    scored = Classifier(model).evaluate(model / "images.csv", include_training=True)
    assert (scored.images, scored.skipped, scored.unknown_classes) == (30, [], [])
    (tmp_path / "new").mkdir()
    for name in "a\r=cmd.png", "\x1b[2J.png":
        Image.new("L", (8, 8)).save(tmp_path / "new" / name)
    Image.new("1", (9000, 9000)).save(tmp_path / "new/huge.png")
    done = cli("predict", model, "new", cwd=tmp_path)
    paths = [row[0] for row in csv.reader(io.StringIO(done.stdout))]
    assert paths == ["path", "new/\\x1b[2J.png", "new/a\\r=cmd.png"]
    assert "huge.png: over 80 megapixels" in done.stderr


def test_escaping_can_be_undone():
    assert escaped("C:\\new\u00a0猫.png") == "C:\\new\u00a0猫.png"
    for name in "a\\n\n", "\udce9\\udce9", "\u202egnp.exe\x9b":
        assert escaped(name).isprintable() and unescaped(escaped(name)) == name


def test_a_legend_keeps_names_that_start_with_an_underscore():
    with drawing():
        chart = Chart("", "", "")
        chart.panels(1)[0].plot([0], label=shown("_rest"))
        chart.legend()
    assert chart.figure.legends[0].get_texts()[0].get_text().endswith("_rest")
    assert shown("猫") in ("猫", "\\u732b")
