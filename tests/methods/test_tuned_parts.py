"""`own-images-tuned` with rounds enough to tune through part prototypes."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import fedsap_app
from fedsap_app import Classifier, InputError, RunError
from fedsap_app.classifier.stored_model import StoredModel
from fedsap_app.models.network import FrozenTokens, build_front, build_network
from fedsap_app.prototypes.parts import SUMMARIES
from fedsap_app.results.folder import RunFolder
from tests.marks import marks_found, write_marked
from tests.support import TUNED, FaultyGrid, digits, models, site_node, small_run

RUN = TUNED | {"method": "fedsap-tuned", "rounds": 10, "alone": False, "eval-every": 4}
RUN |= {"fedsap-tuned.alignment": 0, "data.common-per-class": 4}


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    root = tmp_path_factory.mktemp("marked")
    write_marked(root / "data/a", range(50))
    write_marked(root / "data/b", range(50, 100))
    places = write_marked(root / "new", range(100, 120))
    settings = {"data.source": root / "data", "data.partition": "natural", "clients": 2}
    run = small_run(root / "run", RUN | settings | {"data.image-size": 112, "alone": True})
    return run, root / "new", places


def test_the_parts_come_first_and_only_adapters_are_averaged(marked):
    folder = RunFolder(marked[0].folder)
    rows = folder.read_metrics()
    assert [row["round"] for row in rows if row["loss_weights"]] == [6, 7, 8]
    stored = models(folder.path)
    whitenings = [tensor for name, tensor in stored.items() if name.endswith("whitening")]
    assert len(whitenings) == 2 and whitenings[0].any() and torch.equal(*whitenings)


def test_a_small_mark_is_found_also_alone_and_explained_where_it_is(marked):
    run, new, places = marked
    model = run.folder / "clients/a"
    assert Classifier(model).evaluate(new).balanced_accuracy >= 0.9
    assert run.summary["alone"]["model"]["balanced_accuracy"] >= 0.8
    assert marks_found(model, places) >= 8


def test_predict_and_onnx_give_the_figures_of_the_run(marked, tmp_path):
    run, new, _ = marked
    folder = run.folder / "clients/b"
    classifier = Classifier(folder)
    found = classifier.evaluate(folder / "images.csv", "test")
    assert found.accuracy == run.summary["per_client"]["b"]["model"]["accuracy"]
    classifier.export_onnx(tmp_path / "model.onnx")
    images = np.stack([Image.open(path) for path in sorted(new.glob("*/*"))[8:12]])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    shares, far = session.run(None, {"images": images.transpose(0, 3, 1, 2) / np.float32(255)})
    np.testing.assert_allclose(shares, classifier.probabilities(images), atol=1e-3)
    np.testing.assert_allclose(far, classifier.distances(images), atol=1e-3)


@pytest.mark.parametrize("blocks", ["2", "4", "5", "all"])
def test_untrained_adapters_give_the_frozen_tokens(marked, blocks):
    model = StoredModel(marked[0].folder / "clients/a", device="cpu")
    blueprint, images = model.card.blueprint.tuned_in(blocks), torch.rand(2, 3, 112, 112)
    encoder = build_network(blueprint, 2, model.weights).encoder
    tokens = encoder.tokens(build_front(blueprint, model.weights)(images))
    assert tokens.shape == (2, SUMMARIES + 64, 384)
    frozen = FrozenTokens(blueprint, model.weights)(images)
    torch.testing.assert_close(tokens, frozen, atol=2e-3, rtol=0)


def test_real_sites_stop_among_the_rounds_of_parts_and_resume_exactly(sites, tmp_path):
    def outage(grid, site, server_round, message):
        if server_round == 3:
            raise RunError("the server died")

    def nodes(state):
        return [site_node(tmp_path, name, state=str(tmp_path / state / name)) for name in "abc"]

    settings = RUN | {"privacy.secure-sum": True}
    whole = FaultyGrid(nodes("whole")).serve(tmp_path / "first", settings)
    with pytest.raises(RunError, match="died"):
        FaultyGrid(nodes("cut"), outage).serve(tmp_path / "second", settings)
    with pytest.raises(InputError, match="Set rounds=10 or more"):
        fedsap_app.resume(tmp_path / "second", ["rounds=9"], quiet=True)
    FaultyGrid(nodes("cut")).serve(tmp_path / "second", settings, resume=True)
    images = digits()[0][:20]
    first, second = (Classifier(tmp_path / state / "a/latest") for state in ("whole", "cut"))
    np.testing.assert_array_equal(first.probabilities(images), second.probabilities(images))
    assert json.loads((whole / "summary.json").read_text())["privacy"]["secure_sum"]
    assert first.evaluate(sites / "b").recall["three"] > 0.5
