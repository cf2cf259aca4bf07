"""One meaning of alone, and a federation that does not fall below it."""

import shutil

import numpy as np
import pytest

import fedsap_app
from fedsap_app.federation.messages import arrays_of
from fedsap_app.results.folder import RunFolder
from tests.support import (
    FROZEN,
    NAMES,
    TUNED,
    FaultyGrid,
    digits,
    models,
    same,
    site_node,
    write_class,
)


def own_images(source, out, overrides=None, quiet=True):
    settings = FROZEN | {"data.source": source, "eval-every": 99} | (overrides or {})
    return fedsap_app.run("own-images", settings, out=out, quiet=quiet)


@pytest.fixture
def misled(tmp_path):
    """A small site, and a large one whose folders each bear the next digit's name."""
    for digit in range(3):
        write_class(tmp_path / "data" / "small" / NAMES[digit], digit, 40)
        write_class(tmp_path / "data" / "large" / NAMES[(digit + 1) % 3], digit, 130, start=40)
    write_class(tmp_path / "data" / "large" / "seven", 7, 60)
    return tmp_path / "data"


@pytest.mark.parametrize(
    ("method", "shared"), [("fedlda", {}), ("fedsap", {"rounds": 3}), ("fedsap-tuned", TUNED)]
)
def test_alone_is_what_local_scores(sites, tmp_path, method, shared):
    run = own_images(sites, tmp_path / "run", shared | {"method": method}).summary
    local = own_images(sites, tmp_path / "local", shared | {"method": "local"})
    for name, site in run["per_client"].items():
        theirs = local.summary["per_client"][name]["accuracy"]
        assert site["alone"]["accuracy"] == theirs
        assert site["alone"]["model"] == local.summary["per_client"][name]["model"]
        difference = (
            site["model"]["balanced_accuracy"] - site["alone"]["model"]["balanced_accuracy"]
        )
        assert site["gain"]["difference"] == pytest.approx(difference)
    model = local.folder / "clients" / "c"
    result = fedsap_app.Classifier(model, "head").evaluate(model / "images.csv", "test")
    assert result.accuracy == theirs["head"]


def test_a_site_that_pooling_hurts_is_told_so(misled, tmp_path, capsys):
    run = own_images(misled, tmp_path / "run", {"fedlda.trust": "pooled"}, quiet=False)
    assert run.summary["per_client"]["small"]["gain"]["high"] < 0
    said = capsys.readouterr().out
    assert "small does worse than alone" in said
    assert "more than chance" in said


def test_by_default_it_ignores_the_others_and_still_names_their_classes(misled, tmp_path):
    run = own_images(misled, tmp_path / "run")
    small = run.summary["per_client"]["small"]
    assert small["choices"]["trust"] == 0
    lost = small["alone"]["accuracy"]["head"] - small["accuracy"]["head"]
    assert round(lost * small["model"]["test_images"]) <= 1  # A near tie goes by the precision.
    assert small["gain"]["only_alone"] <= 1  # The price of naming sevens.
    recall = fedsap_app.Classifier(run.folder / "clients/small").evaluate(misled / "large").recall
    assert recall["seven"] > 0.7


def test_real_sites_choose_as_simulated_ones_do(misled, tmp_path, caplog):
    nodes = [site_node(tmp_path, name) for name in ("large", "small")]
    overrides = FROZEN | {"method": "fedlda", "rounds": 1, "fedlda.trust": "auto"}
    overrides["model.precision"] = "auto"
    real = RunFolder(FaultyGrid(nodes).serve(tmp_path / "real", overrides)).read_summary()
    simulated = own_images(misled, tmp_path / "simulated")
    for name, site in real["per_client"].items():
        assert all(
            site[key] == simulated.summary["per_client"][name][key] for key in ("gain", "choices")
        )
    shutil.copytree(tmp_path / "state/small/latest", tmp_path / "real/clients/small")
    ours = models(tmp_path / "real")
    assert same(ours, {name: models(simulated.folder)[name] for name in ours})


def test_a_site_that_was_left_out_does_not_subtract_itself(sites, tmp_path):
    def lose_b(grid, site, server_round, message):
        if server_round == 2:
            told[site] = "counted" in arrays_of(message)
        return [] if (site, server_round) == ("b", 1) else None

    told, nodes = {}, [site_node(tmp_path, name) for name in "abc"]
    overrides = FROZEN | {"method": "fedlda", "rounds": 1, "fedlda.trust": "auto", "deadline": 3}
    out = FaultyGrid(nodes, lose_b).serve(tmp_path / "run", overrides)
    assert told == {"a": True, "b": False, "c": True}
    assert RunFolder(out).read_summary()["per_client"]["b"]["accuracy"]["head"] > 0.7


def test_where_training_beats_the_closed_form_every_run_finds_the_same_alone(tmp_path, monkeypatch):
    """Each class is a mixture of five digits, which the nearest mean separates badly."""
    monkeypatch.setattr("fedsap_app.prototypes.adaptation.SHRINKAGES", (1.0,))
    monkeypatch.setattr("fedsap_app.prototypes.discriminant.usual_shrinkage", lambda *_: 1.0)
    images, labels = digits()
    arrays = {"x_train": images[:1000], "y_train": labels[:1000] % 2}
    np.savez(tmp_path / "parity", **arrays, x_val=images[1000:], y_val=labels[1000:] % 2)
    settings = {"clients": 1, "train.lr": 0.003, "train.optimizer": "adamw", "data.image-size": 16}
    results = [
        own_images(tmp_path / "parity.npz", tmp_path / str(number), settings | changes).summary
        for number, changes in enumerate(
            [{"rounds": 2, "alone": True}, {"method": "local", "rounds": 1}]
        )
    ]
    assert results[1]["per_client"]["0"]["choices"] == {}  # No shrinkage: it took the trained head.
    assert results[0]["alone"]["accuracy"] == results[1]["accuracy"]
