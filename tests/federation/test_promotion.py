"""Which model `state/latest` is."""

import shutil

import pytest

from fedsap_app import Classifier, InputError
from fedsap_app.classifier.history import ModelHistory
from fedsap_app.deploy.site_status import choose_model
from fedsap_app.results.folder import RunFolder
from tests.support import FROZEN, FaultyGrid, site_node, write_sites

GOOD = {"data.image-size": 8, "alone": False, "rounds": 4, "train.lr": 0.05}
GOOD |= {"method": "local"}
BAD = GOOD | {"rounds": 1, "train.lr": 1e-9}


@pytest.fixture
def site(tmp_path):
    write_sites(tmp_path / "data", {"a": (0, 1, 2, 3)}, count=60)
    (tmp_path / "site.yaml").write_text("site: a\nserver: x:1\nstate: state/a\n")
    return tmp_path


def train(site, name, settings, resume=False):
    return RunFolder(FaultyGrid([site_node(site, "a")]).serve(site / name, settings, resume))


def in_use(site):
    return int((site / "state/a/latest").resolve().name)


def test_a_clearly_worse_model_waits_for_its_owner(site, caplog):
    train(site, "good", GOOD)
    bad = train(site, "bad", BAD)
    assert in_use(site) == 1
    assert bad.read_summary()["per_client"]["a"]["choices"] == {"latest": "kept"}
    assert "The model in use stays at a" in caplog.text
    assert "held-out images it names" in "".join(choose_model(site, {}, 2, False))
    assert in_use(site) == 2
    train(site, "again", GOOD)
    assert in_use(site) == 3
    for expected in 2, 1:
        choose_model(site, {}, None, True)
        assert in_use(site) == expected
    train(site, "again", GOOD, resume=True)  # The same model again.
    assert in_use(site) == 1
    with pytest.raises(InputError, match="No other model"):
        choose_model(site, {}, None, True)
    with pytest.raises(InputError, match="It has: 1, 2, 3"):
        choose_model(site, {}, 4, False)


def test_images_that_the_present_model_trained_on_do_not_count_even_if_renamed(site):
    train(site, "first", GOOD)
    for path in list(site.glob("data/a/*/*.png")):
        path.rename(path.with_name(f"moved-{path.name}"))
    train(site, "second", GOOD | {"seed": 1})
    compared = int(ModelHistory(site / "state/a").models[1].comparison.split()[1])
    assert 10 < compared < 36  # About three in ten of its 70 or so.


@pytest.mark.parametrize("declared", [{}, {"data.classes": "zero,one,two,three,four,five"}])
def test_a_model_of_fewer_classes_waits_for_its_owner(site, caplog, declared):
    write_sites(site / "data", {"b": (4, 5)})
    settings = FROZEN | {"method": "fedlda", "rounds": 1, "fedlda.trust": "auto"} | declared
    FaultyGrid([site_node(site, name) for name in "ab"]).serve(site / "both", settings)
    train(site, "only a", settings)
    assert in_use(site) == 1
    assert "It cannot name five, four, and model 1 can." in caplog.text
    assert [line.split()[-1] for line in choose_model(site, {}, 2, False)[1:3]] == ["6", "4"]
    assert in_use(site) == 2


def test_a_patient_that_the_present_model_trained_on_does_not_count(site):
    train(site, "first", GOOD)
    files = sorted(site.glob("data/a/*/*.png"))
    rows = [f"{path},{number // 10}" for number, path in enumerate(files)]
    (site / "data/a/patients.csv").write_text("\n".join(["path,patient", *rows]))
    train(site, "second", GOOD)
    assert "trained on all of its held-out" in ModelHistory(site / "state/a").models[1].comparison


def test_an_older_sites_model_survives_the_resume_that_replaces_it(site):
    run = train(site, "run", GOOD)
    state = site / "state/a"
    shutil.rmtree(state / "models")
    (state / "latest").unlink()
    (state / "latest").symlink_to(f"{run.progress().experiment}/model")
    before = (state / "latest/model.safetensors").read_bytes()
    train(site, "run", GOOD | {"rounds": 5, "wait": 1}, resume=True)
    assert in_use(site) == 2
    choose_model(site, {}, None, True)
    assert (state / "latest/model.safetensors").read_bytes() == before
    assert len(Classifier(state / "latest").classes) == 4


def test_a_model_that_names_the_others_classes_replaces_one_that_is_always_right_at_home(tmp_path):
    write_sites(tmp_path / "data", {"a": (0,), "b": (0, 1)})
    for method in "local", "fedlda":
        grid = FaultyGrid([site_node(tmp_path, name) for name in "ab"])
        grid.serve(tmp_path / method, FROZEN | {"method": method, "rounds": 1})
    assert in_use(tmp_path) == 2
    assert ModelHistory(tmp_path / "state/a").models[1].comparison.startswith("It names one, and")
