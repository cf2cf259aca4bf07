"""`own-images` at sites that lack classes: simulated, and on real nodes under secure sums."""

import csv
import io
import json
import random
import shutil

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import fedsap_app
from fedsap_app import Classifier
from fedsap_app.classifier.explain import explain
from fedsap_app.classifier.folder import read_card
from fedsap_app.common.errors import InputError
from fedsap_app.federation.client import restored
from fedsap_app.federation.messages import arrays_of, to_record, to_tensors
from fedsap_app.training.examples import Patches
from tests.commands import cli
from tests.marks import marks_found, write_marked
from tests.support import NAMES, FaultyGrid, digits, site_node, write_class, write_sites

HOLDINGS = {"every": (0, 1, 2, 3), "single": (0,), "some": (1, 2)}
OWN = {"device": "cpu", "data.image-size": 56, "model.precision": "float32", "report": False}
OWN |= {"target.normal": "zero"}
ON_NODES = OWN | {"method": "fedlda", "fedlda.trust": "auto", "rounds": 5, "alone": False}
ON_NODES |= {"model.name": "hf/facebook/dinov2-small", "privacy.secure-sum": True}


def run(source, out, overrides=None):
    settings = OWN | {"engine": "inline", "data.source": source} | (overrides or {})
    return fedsap_app.run("own-images", settings, out=out, quiet=True)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("every")
    write_sites(root / "data", HOLDINGS)
    for digit in range(4):
        write_class(root / "new" / NAMES[digit], digit, 15, start=120)
    return root


@pytest.fixture(scope="module")
def simulated(root):
    return run(root / "data", root / "run", {"report": True})


def on_nodes(root, tmp_path, overrides=None, fault=None):
    nodes = [site_node(root, name, state=str(tmp_path / name)) for name in HOLDINGS]
    out = FaultyGrid(nodes, fault).serve(tmp_path / "run", ON_NODES | (overrides or {}))
    return json.loads((out / "summary.json").read_text())


def test_every_site_names_every_class_and_says_where_that_was_measured(root, simulated):
    summary = simulated.summary
    for name, site in summary["per_client"].items():
        found = Classifier(simulated.folder / "clients" / name).evaluate(root / "new")
        assert min(found.recall.values()) > 0.6
        assert found.balanced_accuracy > 0.8
        assert site["model"]["named"] == summary["classes"]
        here = {label for label, each in site["model"]["found"].items() if each["where"] == "here"}
        assert here == {NAMES[digit] for digit in HOLDINGS[name]}
    assert not {"class-not-named", "worse-than-alone"} & {w["kind"] for w in summary["warnings"]}
    assert summary["per_client"]["single"]["alone"]["model"]["named"] == []


def test_predict_gives_the_figures_of_the_run(simulated):
    for name, site in simulated.summary["per_client"].items():
        folder = simulated.folder / "clients" / name
        found = Classifier(folder).evaluate(folder / "images.csv", "test")
        for measure in "accuracy", "missed", "false_alarms":
            assert getattr(found, measure) == site["model"][measure]
    single, some = (simulated.summary["per_client"][name]["model"] for name in ("single", "some"))
    assert (single["missed"], some["false_alarms"]) == (None, None)
    assert single["false_alarms"] == pytest.approx(1 - single["accuracy"])


def test_the_report_names_the_data_and_opens_with_a_sentence_for_each_site(simulated):
    page = (simulated.folder / "report.html").read_text()
    opening = page[page.index("<h1>") : page.index("<table>")]
    assert "<h1>data: fedlda</h1>" in opening
    assert all(f"{name} is shown to name all 4 classes" in opening for name in HOLDINGS)
    assert opening.count("measured partly at other sites") == 2
    for table in page.split("<table>")[1:]:
        header = table[: table.index("</tr>")].split("<th>")
        assert len(header) == len(set(header))


def test_classes_limits_the_answers_of_predict_evaluate_and_onnx(root, simulated, tmp_path):
    folder = simulated.folder / "clients/single"
    printed = cli("predict", folder, root / "new", "--classes", "ONE, zero").stdout
    rows = list(csv.DictReader(io.StringIO(printed)))
    assert {row["label"] for row in rows} == {"zero", "one"}
    assert {row["unknown"] for row in rows} <= {"", "yes"}
    limited = Classifier(folder, classes=["zero", "one"])
    assert limited.evaluate(root / "new").recall["two"] == 0
    with pytest.raises(InputError, match="no class 'on'"):
        Classifier(folder, classes="on")
    limited.export_onnx(tmp_path / "model.onnx")
    images = np.stack([Image.fromarray(x).resize((56, 56)).convert("RGB") for x in digits()[0][:5]])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    shares, far = session.run(None, {"images": images.transpose(0, 3, 1, 2) / np.float32(255)})
    np.testing.assert_allclose(shares, limited.probabilities(images), atol=1e-3)
    np.testing.assert_allclose(far, limited.distances(images), atol=1e-3)


def test_an_image_unlike_any_other_is_marked_unasked(simulated, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (56, 56, 3), np.uint8)
    Image.fromarray(noise).save(tmp_path / "noise.png")
    printed = cli("predict", simulated.folder / "clients/every", tmp_path).stdout
    assert next(csv.DictReader(io.StringIO(printed)))["unknown"] == "yes"


def test_real_nodes_learn_the_same_under_secure_sums(root, tmp_path, simulated):
    summary = on_nodes(root, tmp_path)
    assert summary["privacy"]["secure_sum"]
    for name, site in summary["per_client"].items():
        assert site["model"]["named"] == summary["classes"]
        assert read_card(tmp_path / name / "latest").scores.model.named == summary["classes"]
        assert Classifier(tmp_path / name / "latest").evaluate(root / "new").balanced_accuracy > 0.8
    assert summary["per_client"]["single"]["model"]["found"]["three"]["where"] == "elsewhere"


def test_a_site_that_misses_the_rounds_of_parts_still_gets_a_classifier(root, tmp_path):
    def fault(grid, site, server_round, message):
        return [] if site == "some" and server_round in (1, 4) else None

    summary = on_nodes(root, tmp_path, {"deadline": 4}, fault)
    assert summary["per_client"]["some"]["model"]["named"] == summary["classes"]


@pytest.mark.parametrize(
    "overrides",
    [
        {"method": "fedsap", "model.name": "cnn", "rounds": 1, "data.image-size": 28},
        {"rounds": 1, "privacy.epsilon": 4, "data.classes": NAMES[:4], "data.image-size": 28},
    ],
)
def test_real_sites_are_warned_of_a_class_that_is_not_shown_to_be_named(root, tmp_path, overrides):
    warnings = on_nodes(root, tmp_path, overrides)["warnings"]
    assert {"single", "some"} <= {w["site"] for w in warnings if w["kind"] == "class-not-named"}


def test_a_resume_ends_with_the_same_models_after_the_cache_is_lost(root, tmp_path, cold_cache):
    def stop(number, figures):
        if number == 3:
            raise KeyboardInterrupt

    settings = OWN | {"engine": "inline", "data.source": root / "data", "alone": False}
    settings |= {"data.image-size": 28}
    whole = fedsap_app.run("own-images", settings, out=tmp_path / "whole", quiet=True)
    with pytest.raises(KeyboardInterrupt):
        fedsap_app.run("own-images", settings, out=tmp_path / "cut", quiet=True, on_round=stop)
    shutil.rmtree(cold_cache)
    restored.data.clear()
    resumed = fedsap_app.resume(tmp_path / "cut", quiet=True)
    assert resumed.summary["per_client"] == whole.summary["per_client"]


def test_patches_are_read_a_batch_at_a_time(root, tmp_path, monkeypatch):
    batches, sizes = Patches.batches, []

    def noted(self, rows):
        for places, tokens in batches(self, rows):
            sizes.append(len(tokens))
            yield places, tokens

    monkeypatch.setattr(Patches, "batches", noted)
    run(root / "data/every", tmp_path / "run", {"alone": False})
    assert max(sizes) == 32
    newest = next(reversed(restored.data.values()))[0]
    assert newest.patches and newest.nbytes == 0


def test_random_labels_are_not_shown_to_be_named(tmp_path):
    """Cross-validation must not see the labels again through the part prototypes."""
    write_class(tmp_path / "all", 5, 160)
    for number, path in enumerate(random.Random(0).sample(sorted(tmp_path.glob("all/*")), 160)):
        (folder := tmp_path / "data" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        path.rename(folder / path.name)
    summary = run(tmp_path / "data", tmp_path / "run", {"target.normal": None}).summary
    assert summary["per_client"]["0"]["model"]["overall"] < 0.62
    texts = [w["text"] for w in summary["warnings"] if w["kind"] == "class-not-named"]
    assert texts[0].startswith("This site's classifier is not shown to name")


def test_a_small_mark_is_found_and_explained_where_it_is(tmp_path):
    write_marked(tmp_path / "data", range(200))
    places = write_marked(tmp_path / "new", range(200, 220))
    settings = {"data.image-size": 112, "target.normal": "good", "alone": False}
    model = run(tmp_path / "data", tmp_path / "run", settings).folder / "clients/0"
    assert Classifier(model).evaluate(tmp_path / "new").balanced_accuracy >= 0.9
    assert marks_found(model, places) >= 8


def test_with_too_many_classes_for_parts_the_other_features_remain(root, tmp_path, monkeypatch):
    monkeypatch.setattr("fedsap_app.prototypes.parts.MOST_PARTS", 3)
    monkeypatch.setattr("fedsap_app.federation.client.enrolment._sizes", {})
    on_nodes(root, tmp_path)
    model = tmp_path / "single/latest"
    assert Classifier(model).evaluate(root / "new").balanced_accuracy > 0.8
    assert explain(model, next(root.glob("new/one/*"))).evidence.any()


def test_sites_that_share_nothing_or_have_no_labels_still_get_every_class(root, tmp_path):
    data = shutil.copytree(root / "data", tmp_path / "data")
    write_class(data / "tiny/zero", 0, 2, start=100)
    write_class(data / "bare/unlabelled", 1, 20, start=100)
    folder = run(data, tmp_path / "run", {"privacy.secure-sum": True}).folder
    for name in "tiny", "bare":
        assert Classifier(folder / "clients" / name).evaluate(root / "new").balanced_accuracy > 0.7
        assert len(read_card(folder / "clients" / name).scores.model.named) == 4


def test_a_server_refuses_sums_of_patches_that_no_images_could_give(root, tmp_path):
    def inflate(grid, site, server_round, message):
        if (site, server_round) != ("some", 2):
            return None
        reply = grid.deliver(message)
        arrays = arrays_of(reply)
        arrays["sums"] = to_record({"sums": to_tensors(arrays)["sums"] * 1000})["sums"]
        return [reply]

    on_nodes(root, tmp_path, {"privacy.secure-sum": False}, inflate)
    assert "sums of patches cannot come" in (tmp_path / "run/metrics.jsonl").read_text()
