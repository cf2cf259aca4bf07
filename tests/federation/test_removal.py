"""`deploy remove-site`, with the real Strategy and ClientApp on a server's real folder."""

from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from fedsap_app import Classifier, InputError
from fedsap_app.common.names import KEYS_VARIABLE
from fedsap_app.deploy.credentials import as_flower_has_it
from fedsap_app.deploy.status import remove_site
from fedsap_app.federation.server import quorum
from fedsap_app.results.folder import RunFolder
from tests.deploy.machines import init
from tests.support import FROZEN, FaultyGrid, checkpoint, same, site_node, write_sites


@pytest.fixture
def server(tmp_path, monkeypatch):
    write_sites(tmp_path / "data", {"a": (0, 1, 2), "b": (1, 2, 3), "c": (0, 4)})
    folder = init(tmp_path / "fed", ["a", "b", "c"])
    monkeypatch.setenv(KEYS_VARIABLE, str(folder / "keys"))
    return folder


def grid_of(server, names, fault=None):
    grid = FaultyGrid([site_node(server.parent.parent, name) for name in names], fault)
    keys = [as_flower_has_it(server / f"keys/{name}.pub") for name in names]
    infos = [
        SimpleNamespace(node_id=n, public_key=k) for n, k in zip(grid.nodes, keys, strict=True)
    ]
    grid.get_nodes = lambda: infos
    return grid


def model(tmp_path, run, name):
    return tmp_path / "state" / name / RunFolder(run).progress().experiment / "model"


@pytest.mark.parametrize(
    "extra",
    [
        {"method": "fedlda", "rounds": 1},
        {"method": "fedlda", "rounds": 1, "privacy.secure-sum": True},
        {"method": "fedsap", "rounds": 2, "alone": False},
    ],
    ids=str,
)
def test_behind_a_frozen_encoder_it_equals_a_fresh_run_without_the_site(server, tmp_path, extra):
    run = grid_of(server, "abc").serve(server / "first", FROZEN | extra)
    assert "four" in Classifier(model(tmp_path, run, "a")).classes
    assert "fedsap resume" in [*remove_site(server, "C")][1]
    grid_of(server, "ab").serve(run, FROZEN | extra, resume=True)
    fresh = grid_of(server, "ab").serve(server / "fresh", FROZEN | extra)
    assert same(checkpoint(run), checkpoint(fresh))
    ours, theirs = (RunFolder(folder).read_summary() for folder in (run, fresh))
    assert (ours["per_client"], ours["removed_sites"]) == (theirs["per_client"], [])
    for name in "ab":
        assert same(
            *(load_file(model(tmp_path, f, name) / "model.safetensors") for f in (run, fresh))
        )
        assert "four" not in Classifier(model(tmp_path, run, name)).classes


@pytest.mark.parametrize("method", ["fedsap", "fedpac"])
def test_a_run_under_way_drops_it_from_the_bank_and_the_quorum(server, method, caplog):
    def fault(grid, site, server_round, message):
        if (site, server_round) == ("c", 2):
            assert "a fresh run is needed" in [*remove_site(server, "c")][1]
            del grid.nodes[message.metadata.dst_node_id]
            return []

    settings = {
        "method": method,
        "quorum": 1.0,
        "deadline": 3,
        "data.image-size": 8,
        "alone": False,
    }
    run = RunFolder(grid_of(server, "abc", fault).serve(server / "run", settings))
    assert [row["left_out"] for row in run.read_metrics()] == [{}] * 3
    assert checkpoint(run.path)["present"].tolist() == [False, True, True, True, True]
    assert (run.read_summary()["clients"], run.read_summary()["removed_sites"]) == (2, ["c"])
    assert "a fresh run is needed" in caplog.text


def test_a_reply_that_will_never_come_is_not_waited_for_once_its_site_is_removed(server):
    pulls = []

    def fault(grid, site, server_round, message):
        if (site, server_round) == ("c", 2):
            list(remove_site(server, "c"))
            del grid.nodes[message.metadata.dst_node_id]
            pull = grid.pull_messages
            grid.pull_messages = lambda ids: pulls.append(ids) or pull(ids)
            lost.append(message.metadata.message_id)
            return []

    lost = []
    run = grid_of(server, "abc", fault).serve(server / "run", {"deadline": 5})
    assert RunFolder(run).read_summary()["removed_sites"] == ["c"]
    assert pulls and not any(lost[0] in ids for ids in pulls)


def test_an_unknown_name_removes_nothing(server):
    with pytest.raises(InputError, match="no site named d"):
        list(remove_site(server, "d"))
    assert len(list(server.glob("keys/*"))) == 3


def test_a_message_that_vanishes_is_found_by_a_ping_and_sent_again(server, monkeypatch):
    monkeypatch.setattr(quorum, "FIRST_PING_SECONDS", 0.05)
    monkeypatch.setattr(quorum, "RETRY_SECONDS", 0.01)
    lost = []

    def fault(grid, site, server_round, message):
        if (site, server_round) == ("b", 2) and not lost:
            lost.append(message)
            return []

    settings = {"quorum": 1.0, "deadline": 30, "data.image-size": 8, "alone": False}
    run = grid_of(server, "ab", fault).serve(server / "run", settings)
    assert lost
    assert same(checkpoint(run), checkpoint(grid_of(server, "ab").serve(server / "calm", settings)))


def test_a_noisy_run_starts_over_from_the_same_releases(server, tmp_path):
    settings = FROZEN | {"method": "fedlda", "rounds": 1, "privacy.secure-sum": True}
    settings |= {"privacy.epsilon": 8, "data.classes": "zero,one,two,three,four"}
    run = grid_of(server, "abc").serve(server / "first", settings | {"fedlda.shrinkage": 1})
    before = checkpoint(run)["counts"].sum()
    assert "fedsap resume" in [*remove_site(server, "c")][1]
    grid_of(server, "ab").serve(run, settings | {"fedlda.shrinkage": 1}, resume=True)
    assert checkpoint(run)["counts"].sum() < before - 20
    assert len([*tmp_path.glob("state/a/*/noisy/*/*.safetensors")]) == 1


@pytest.mark.parametrize(
    "extra", [{"method": "fedmps"}, {"method": "fedsap"}, {"privacy.secure-sum": True}], ids=str
)
def test_no_bank_keeps_it_even_if_the_run_had_finished(server, tmp_path, extra):
    settings = {"rounds": 2, "data.image-size": 8, "alone": False} | extra
    run = grid_of(server, "abc").serve(server / "run", settings)
    list(remove_site(server, "c"))
    grid_of(server, "ab").serve(run, settings, resume=True)
    state = checkpoint(run)
    assert not [name for name in state if name.endswith("/c")]
    for bank in (name for name in state if name.endswith("prototypes")):
        assert state[bank].any(1).tolist() == [False, True, True, True, True]  # Only c had `four`.
    if "privacy.secure-sum" in extra:
        assert state["total/latest/weight"].flatten().tolist() == [0, 2, 1, 2, 1]


def test_a_model_that_learned_from_it_gives_way_once(server, tmp_path):
    def in_use():
        return int((tmp_path / "state/a/latest").resolve().name)

    settings = FROZEN | {"method": "fedlda", "rounds": 1, "alone": False}
    run = grid_of(server, "abc").serve(server / "first", settings)
    list(remove_site(server, "c"))
    grid_of(server, "ab").serve(run, settings, resume=True)
    assert in_use() == 2 and "four" not in Classifier(tmp_path / "state/a/latest").classes
    grid_of(server, "a").serve(server / "fewer classes", settings)
    assert in_use() == 2
