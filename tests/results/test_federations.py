"""A deployment's folders after a run of two rounds, as each release left them.

They lack the private keys and the images, which are digits in 16 bits. `expected.json` has what
that release predicted, and its bank after one more round.
"""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import fedsap_app
from fedsap_app import Classifier
from fedsap_app.deploy.layout import read_machine, read_site
from fedsap_app.deploy.records import audit_lines
from fedsap_app.deploy.site_status import choose_model
from fedsap_app.federation.engines.serving import serve
from fedsap_app.privacy.policy import Policy
from fedsap_app.results.folder import RunFolder
from fedsap_app.results.migrations.runs import stored_progress, stored_settings
from tests.support import NAMES, ROOT, FaultyGrid, checkpoint, digits, small_run


@pytest.fixture(params=["2e3a025", "72fd4a2"])
def root(request, tmp_path):
    stored = ROOT / "tests/stored" / f"federation-{request.param}"
    root, (images, labels) = shutil.copytree(stored, tmp_path / "f", symlinks=True), digits()
    for path in [*root.rglob("share.json"), *root.rglob("images.csv")]:
        path.write_text(path.read_text().replace("/srv/federation", str(root)))
    for number, site in enumerate("ab"):
        for digit in number, number + 1:
            (folder := root / "sites" / site / "data" / NAMES[digit]).mkdir(parents=True)
            for row in np.flatnonzero(labels == digit)[10 * number :][:10]:
                Image.fromarray(images[row].astype(np.uint16) * 12).save(folder / f"{row}.png")
    return root


def expected(root):
    return json.loads((root / "expected.json").read_text())


def check_predictions(root):
    found = Classifier(root / "sites/a/state/latest").predict(root / "sites/b/data")
    assert {each.path.name: [each.label, each.confidence] for each in found} == {
        name: [label, pytest.approx(confidence, abs=1e-4)]
        for name, (label, confidence) in expected(root)["predictions"].items()
    }


def test_its_folders_open_and_its_model_predicts_alike(root):
    site = root / "sites/a"
    assert read_machine(root / "server", {}).port == 8443
    assert read_site(site).policy.model_copy(update={"models": ()}) == Policy(models=())
    check_predictions(root)
    assert "1 (in use)" in choose_model(site, {}, None, False)[1]
    check_predictions(root)
    assert len(fedsap_app.review(site / "state/latest")) == 20
    assert ("round 2, result" in "".join(audit_lines(site, False))) == (site / "audit").exists()
    assert "fedsap" in fedsap_app.write_report(root / "server/first").read_text()
    assert fedsap_app.load_settings(root / "server/first/config.yaml").model.features == 4


def test_its_run_goes_on_to_the_same_bank(root, caplog):
    run, policy = RunFolder(root / "server/first"), {"classes": "*", "single-uploads": True}
    places = {"data-path": "data", "state": "state", "records": "audit"}
    nodes = [
        {"site": name, "device": "cpu", "policy": json.dumps(policy)}
        | {key: str(root / "sites" / name / place) for key, place in places.items()}
        for name in "ab"
    ]
    with FaultyGrid(nodes).running() as grid:
        serve(grid, run.settings_to_resume(["rounds=3", "wait=5"]), run.path, True)
    bank = expected(root)["prototypes after round 3"]
    assert np.allclose(checkpoint(run.path)["prototypes"], bank, atol=1e-3)
    uploads = sum(row["bytes"]["up"] for row in run.read_metrics())
    assert run.read_summary()["bytes_total"]["up"] == uploads
    assert "has changed" not in caplog.text
    assert Classifier(root / "sites/a/state/models/2").predict(root / "sites/b/data")
    choose_model(root / "sites/a", {}, 1, False)
    check_predictions(root)


def test_a_white_level_becomes_a_window():
    data = stored_settings({"data": {"white-level": 4095}})["data"]
    assert fedsap_app.load_settings(None, {"data": data}).data.window == (0, 4095)


def test_a_fedpac_run_of_the_first_release_keeps_its_rate_and_revision(tmp_path):
    (tmp_path / "config.yaml").write_text("method: fedpac")
    assert "revision" not in stored_progress({"pending": {}}, tmp_path)
    assert stored_progress({"method": "fedpac"}, tmp_path)["revision"] == 2
    stored = {"fedpac": {"alignment": 1}, "train": {"lr": 0.02}}
    assert stored_settings(stored)["fedpac"]["head-lr"] == 0.02


def test_a_resume_says_when_its_method_has_changed(tmp_path, monkeypatch, capsys):
    run = small_run(tmp_path / "run", {"clients": 2, "rounds": 1})
    monkeypatch.setattr(fedsap_app.FedSAP, "revision", 2)
    fedsap_app.resume(run.folder, ["rounds=2"])
    assert "fedsap has changed since this run began" in capsys.readouterr().out
