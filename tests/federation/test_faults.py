"""The real Strategy and ClientApp, with faults injected between them."""

import errno
import json
import os

import numpy as np
import pytest
import torch
from flwr.app import Array, Error, Message
from flwr.common.constant import ErrorCode
from PIL import Image

from fedsap_app import Classifier, FedSAP, InputError, RunError, load_settings
from fedsap_app.federation.client import restored as memory_cache
from fedsap_app.federation.client.restored import Snapshots
from fedsap_app.federation.client.site import describe
from fedsap_app.federation.engines.grids import FIRST_NODE_ID, simulated_nodes
from fedsap_app.federation.messages import arrays_of
from fedsap_app.federation.server import quorum
from fedsap_app.models.weights import locate_weights
from fedsap_app.results.folder import RunFolder
from tests.support import (
    FROZEN,
    RESNET,
    FaultyGrid,
    checkpoint,
    models,
    same,
    site_node,
    small_run,
    told,
    write_class,
)

QUICK = {"data.image-size": 8, "alone": False}


@pytest.fixture
def nodes(sites, tmp_path, monkeypatch):
    monkeypatch.setattr(quorum, "RETRY_SECONDS", 0.01)
    return [site_node(tmp_path, name) for name in "abc"]


def left_out(out):
    return [row["left_out"] for row in RunFolder(out).read_metrics()]


def at(site, server_round, fault):
    return lambda grid, s, r, message: (
        fault(grid, message) if (s, r) == (site, server_round) else None
    )


def tampered(name, change):
    def fault(grid, message):
        reply = grid.deliver(message)
        arrays_of(reply)[name] = Array(
            change(arrays_of(reply).get(name, Array(np.ones(1))).numpy())
        )
        return [reply]

    return fault


def test_real_sites_give_the_simulations_bank_with_one_message_a_round(nodes, sites, tmp_path):
    grid = FaultyGrid(nodes[::-1])
    out = grid.serve(tmp_path / "real", {"data.image-size": 8, "data.source": "/not/the/sites"})
    overrides = {
        "data.source": sites,
        "data.partition": "natural",
        "clients": 3,
        "data.image-size": 8,
    }
    simulated = small_run(tmp_path / "simulated", overrides)
    assert same(checkpoint(out), checkpoint(simulated.folder))
    assert [r for site, r, _ in grid.log if site == "a"] == [0, 1, 2, 3, 4]
    assert {path.name for path in out.iterdir()} <= {
        "config.yaml",
        "checkpoint.safetensors",
        "metrics.jsonl",
        "scores.csv",
        "summary.json",
        ".lock",
    }
    assert Classifier(tmp_path / "state/a/latest").classes == ["one", "three", "two", "zero"]
    summary = RunFolder(out).read_summary()
    assert summary["accuracy"]["all_classes"] is None
    assert summary["alone"]["accuracy"]["head"] == simulated.summary["alone"]["accuracy"]["head"]


@pytest.mark.parametrize(
    ("name", "change", "expected"),
    [
        ("prototypes", lambda x: x * np.nan, "NaN"),
        ("prototypes", lambda x: x + 1e30, "enormous"),
        ("prototypes", lambda x: x[:, :3].copy(), "shape"),
        ("prototypes", lambda x: x.astype(np.float64), "dtype"),
        ("counts", lambda x: x + 1000, "counts"),
        ("counts", lambda x: -x, "counts"),
        ("surplus", lambda x: x, "names"),
    ],
)
def test_a_bad_reply_is_left_out_and_logged_by_site(
    nodes, tmp_path, caplog, name, change, expected
):
    out = FaultyGrid(nodes, at("b", 1, tampered(name, change))).serve(
        tmp_path / "run", QUICK | {"rounds": 1}
    )
    assert expected in left_out(out)[0]["b"]
    assert "Left b out of round 1" in caplog.text
    assert "means/b" not in checkpoint(out)
    assert checkpoint(out)["prototypes"].abs().max() < 100


def test_impossible_moments_are_left_out_and_a_later_round_takes_the_site_in(nodes, tmp_path):
    fault = at("b", 1, tampered("sums", lambda x: x * 3))
    out = FaultyGrid(nodes, fault).serve(
        tmp_path / "run", FROZEN | {"method": "fedlda", "rounds": 3}
    )
    clean = FaultyGrid(nodes).serve(tmp_path / "clean", FROZEN | {"method": "fedlda", "rounds": 1})
    assert "moments" in left_out(out)[0]["b"]
    torch.testing.assert_close(checkpoint(out), checkpoint(clean))


def test_a_diverged_client_never_reaches_the_bank(tmp_path):
    with pytest.raises(RunError, match=r"diverged.*lower train\.lr"):
        small_run(tmp_path / "run", {"train.lr": 1e30})
    assert not checkpoint(tmp_path / "run")["present"].any()


def test_duplicate_messages_and_replies_change_nothing(nodes, tmp_path):
    twice = lambda grid, site, r, message: [grid.deliver(message), grid.deliver(message)]  # noqa: E731
    doubled = FaultyGrid(nodes, twice).serve(tmp_path / "doubled", QUICK)
    assert same(checkpoint(doubled), checkpoint(FaultyGrid(nodes).serve(tmp_path / "clean", QUICK)))


def test_a_late_reply_costs_that_site_one_round_like_a_message_that_never_came(nodes, tmp_path):
    held = []

    def late(grid, site, server_round, message):
        if (site, server_round) == ("b", 2):
            held.append(message)
            return []
        if (site, server_round) == ("b", 4):  # It catches up only after a newer round's work.
            return [grid.deliver(held[0]), grid.deliver(message)]
        return None

    settings = QUICK | {"rounds": 4, "deadline": 3}
    slow = FaultyGrid(nodes, late).serve(tmp_path / "late", settings)
    lost = FaultyGrid(nodes, at("b", 2, lambda *_: [])).serve(tmp_path / "lost", settings)
    assert [list(row) for row in left_out(slow)] == [[], ["b"], [], []]
    assert same(checkpoint(slow), checkpoint(lost))


def test_a_node_that_flower_has_lost_is_left_out_in_plain_words(nodes, tmp_path):
    gone = Error(ErrorCode.NODE_UNAVAILABLE, "Error: Node Unavailable")
    grid = FaultyGrid(nodes, at("b", 2, lambda _, message: [Message(gone, reply_to=message)]))
    out = grid.serve(tmp_path / "run", QUICK)
    assert left_out(out) == [{}, {"b": "its reply was lost (it went offline)"}, {}]


def test_a_restarted_node_is_asked_again_when_the_quorum_needs_it(nodes, tmp_path):
    crashes = [Error(ErrorCode.NODE_UNAVAILABLE, "gone")]

    def crash(grid, message):
        grid.deliver(message)  # It had saved its snapshot, but the reply never left.
        return [Message(crashes.pop(), reply_to=message)] if crashes else None

    out = FaultyGrid(nodes, at("b", 2, crash)).serve(tmp_path / "run", QUICK | {"quorum": 3})
    assert not crashes
    assert same(checkpoint(out), checkpoint(FaultyGrid(nodes).serve(tmp_path / "clean", QUICK)))


def test_below_quorum_the_run_stops_names_the_missing_and_resumes_exactly(nodes, tmp_path):
    def outage(grid, site, server_round, message):
        return [] if site != "a" and server_round == 3 else None

    with pytest.raises(RunError, match=r"(?s)quorum is 2\. Missing: b, c.*holds 2 rounds"):
        FaultyGrid(nodes, outage).serve(tmp_path / "run", QUICK | {"deadline": 3})
    FaultyGrid(nodes[::-1]).serve(tmp_path / "run", QUICK, resume=True)
    clean = FaultyGrid(nodes).serve(tmp_path / "clean", QUICK)
    assert same(checkpoint(tmp_path / "run"), checkpoint(clean))


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "No space left"),
        (torch.OutOfMemoryError("CUDA out of memory"), "lower train.batch-size"),
    ],
)
def test_a_site_that_runs_out_keeps_its_model(nodes, tmp_path, monkeypatch, error, expected):
    def exhausted(grid, message):
        with monkeypatch.context() as patch:
            patch.setattr(Snapshots, "save", lambda *_: (_ for _ in ()).throw(error))
            return [grid.deliver(message)]

    out = FaultyGrid(nodes, at("c", 2, exhausted)).serve(tmp_path / "run", QUICK)
    assert expected in left_out(out)[1]["c"]
    assert left_out(out)[2] == {}


@pytest.mark.parametrize(("declared", "joins"), [("seven", True), ([], False)])
def test_a_site_joins_mid_run_only_with_known_classes(
    nodes, sites, tmp_path, caplog, declared, joins
):
    write_class(sites / "c" / "Seven", 7, 10)
    arrive = at("a", 1, lambda grid, message: grid.nodes.update({999: nodes[2]}))
    out = FaultyGrid(nodes[:2], arrive).serve(tmp_path / "run", QUICK | {"data.classes": declared})
    assert ("c" in RunFolder(out).read_summary()["per_client"]) == joins
    assert ("means/c" in checkpoint(out)) == joins
    assert ("c brings classes that this run does not have: Seven" in caplog.text) != joins


def test_a_site_that_returns_under_a_new_node_id_carries_on(nodes, tmp_path):
    def restart(grid, message):
        reply = grid.deliver(message)
        grid.nodes[999] = grid.nodes.pop(FIRST_NODE_ID + 2)
        memory_cache.data.clear()
        return [reply]

    out = FaultyGrid(nodes, at("c", 1, restart)).serve(tmp_path / "run", QUICK)
    assert same(checkpoint(out), checkpoint(FaultyGrid(nodes).serve(tmp_path / "clean", QUICK)))


def test_two_nodes_that_claim_one_name_are_refused(nodes, tmp_path):
    with pytest.raises(InputError, match="two nodes claim the name"):
        FaultyGrid([*nodes[:2], nodes[2] | {"site": "A"}]).serve(tmp_path / "run", QUICK)


def test_other_code_is_refused(nodes, tmp_path):
    def other_checkout(grid, message):
        reply = grid.deliver(message)
        reply.content["config"]["code"] = "0" * 16
        return [reply]

    with pytest.raises(RunError, match="other FedSAP code"):
        FaultyGrid(nodes, at("b", 0, other_checkout)).serve(tmp_path / "run", QUICK)


def test_other_pretrained_weights_are_refused(nodes, tmp_path):
    bundle = tmp_path / "weights" / RESNET.replace("/", "%2F")
    bundle.mkdir(parents=True)
    original = locate_weights(RESNET).tensors.read_bytes()
    (bundle / "model.safetensors").write_bytes(original[:-4] + bytes(4))
    nodes[1]["weights"] = str(bundle.parent)
    with pytest.raises(InputError, match="b has other pretrained weights than a"):
        FaultyGrid(nodes).serve(tmp_path / "run", FROZEN)


def test_the_server_cannot_steer_a_site_out_of_its_state_folder(nodes, tmp_path):
    def steer(grid, message):
        config = message.content["config"]
        config["body"] = json.dumps(json.loads(config["body"]) | {"experiment": "../../elsewhere"})

    with pytest.raises(RunError, match="a: it raised ValidationError"):
        FaultyGrid(nodes, at("a", 0, steer)).serve(tmp_path / "run", QUICK)
    assert not (tmp_path / "elsewhere").exists()


def test_file_names_and_withheld_counts_stay_at_the_site(nodes, sites, tmp_path):
    def everything_said(grid, site, server_round, message):
        reply = grid.deliver(message)
        said.append(told(reply))
        return [reply]

    said = []
    (sites / "a" / "one" / "Smith.png").touch()
    write_class(sites / "a" / "rare", 7, 2)
    out = FaultyGrid(nodes, everything_said).serve(tmp_path / "run", QUICK | {"rounds": 1})
    profile = RunFolder(out).progress().members["a"]
    assert (profile.counts["rare"], profile.train_images) == (0, sum(profile.counts.values()))
    Image.new("1", (9000, 9000)).save(sites / "a" / "one" / "Smith.png")
    (sites / "a" / "labels.csv").write_text("path,label\none/Smith.png,Smith\n")
    nodes[0]["description"] = '{"labels": "labels.csv"}'
    with pytest.raises(InputError, match="a: its images cannot be used"):
        FaultyGrid(nodes, everything_said).serve(tmp_path / "refused", QUICK)
    assert "Smith" not in "".join(said)


def test_a_site_does_not_guess_whether_subfolders_are_classes(tmp_path):
    for digit in 0, 1:
        for patient in range(4):
            folder = tmp_path / "data" / "a" / str(digit) / f"patient{digit}{patient}"
            write_class(folder, digit, 3, start=3 * patient)
    grid = FaultyGrid([site_node(tmp_path, "a")])
    with pytest.raises(InputError):
        grid.serve(tmp_path / "guessed", QUICK)
    grid = FaultyGrid([site_node(tmp_path, "a", description='{"layout": "class"}')])
    out = grid.serve(tmp_path / "told", QUICK)
    assert RunFolder(out).read_summary()["classes"] == ["0", "1"]


def test_a_site_that_misses_the_closing_gets_its_model_on_a_resume(nodes, tmp_path, caplog):
    settings = QUICK | {"rounds": 1, "deadline": 1}
    FaultyGrid(nodes, at("b", 2, lambda *_: [])).serve(tmp_path / "run", settings)
    assert "No model was written at b" in caplog.text
    assert not (tmp_path / "state/b/latest").exists()
    FaultyGrid(nodes).serve(tmp_path / "run", settings, resume=True)
    assert (tmp_path / "state/b/latest/model.json").exists()


def test_a_site_that_is_always_rejected_does_not_fill_its_disk(nodes, tmp_path):
    nan = tampered("prototypes", lambda x: x * np.nan)
    kept = []

    def always(grid, site, server_round, message):
        if site == "b" and 1 < server_round < 7:
            replies = nan(grid, message)
            kept.append(sorted(path.name[0] for path in tmp_path.glob("state/b/2*/snapshots/*")))
            return replies

    FaultyGrid(nodes, always).serve(tmp_path / "run", QUICK | {"rounds": 6})
    assert kept == [["1", str(server_round)] for server_round in range(2, 7)]
    assert [path.name[0] for path in tmp_path.glob("state/b/2*/snapshots/*")] == ["1"]


def test_a_node_that_never_finishes_enrolling_is_not_waited_for_forever(nodes, tmp_path):
    stuck = at("c", 0, lambda *_: [])
    out = FaultyGrid(nodes, stuck).serve(tmp_path / "run", QUICK | {"wait": 1, "deadline": 1})
    assert RunFolder(out).read_summary()["clients"] == 2


def test_waiting_for_sites_ends_with_a_message(nodes, tmp_path):
    with pytest.raises(RunError, match="1 of 3 clients are here: a"):
        FaultyGrid(nodes[:1]).serve(tmp_path / "run", QUICK | {"clients": 3, "wait": 0.2})


def test_reply_order_and_spare_nodes_change_nothing(tmp_path):
    out = FaultyGrid(simulated_nodes(6)[::-1]).serve(tmp_path / "reversed", {"clients": 4})
    assert same(models(out), models(small_run(tmp_path / "plain").folder))
    with pytest.raises(InputError, match="num-supernodes=4"):
        FaultyGrid(simulated_nodes(2)).serve(tmp_path / "short", {"clients": 4})


def test_the_strategy_serves_another_flower_app(tmp_path):
    strategy = FedSAP(load_settings(None, ["clients=2"]), out=tmp_path / "run")
    with FaultyGrid(simulated_nodes(2)).running() as grid:
        result = strategy.start(grid, num_rounds=2)
    assert result.arrays["prototypes"].numpy().any()
    assert list(result.evaluate_metrics_clientapp) == [1, 2]


@pytest.mark.parametrize(
    ("method", "name"),
    [("fedavg", "encoder.1.1.running_var"), ("fedpac", "encoder/1.1.running_var")],
)
def test_a_negative_running_variance_is_left_out(nodes, tmp_path, method, name):
    grid = FaultyGrid(nodes, at("b", 1, tampered(name, lambda x: -x)))
    out = grid.serve(tmp_path / "run", QUICK | {"method": method, "rounds": 1})
    assert "negative variance" in left_out(out)[0]["b"]


def test_only_a_failed_allocation_counts_as_out_of_memory():
    with pytest.raises(RuntimeError) as too_large:
        torch.empty(2**60, dtype=torch.uint8)
    assert "ran out of memory" in describe(too_large.value).text
    with pytest.raises(RuntimeError, match="memory") as overlap:
        torch.zeros(1).expand(3).add_(1)
    assert describe(overlap.value) is None
