"""A retry without a late site gives the server no difference, and what it says of that is true."""

import json
import shutil

import pytest
import torch
from flwr.app import Error, Message

from fedsap_app import Classifier, RunError
from fedsap_app.federation.client.site import SECRET
from fedsap_app.federation.messages import arrays_of, header, to_tensors
from fedsap_app.federation.server import secure_sum
from fedsap_app.privacy.cohort import privacy_notes
from fedsap_app.privacy.noise import Ledger
from fedsap_app.privacy.policy import Policy
from fedsap_app.privacy.secure_sum import add_masked
from tests.privacy.sites import LDA, NOISY, allowing, default_nodes, serve
from tests.support import checkpoint, same, small_run, told, write_class

SHORT = {"data.image-size": 8, "alone": False, "rounds": 2}


def is_opening(message):
    return message.metadata.message_type == "query.open"


def died(message):
    return [Message(Error(2, "it died"), reply_to=message)]


class LateSite:
    """The server keeps every reply, also that of c, which comes after its deadline."""

    def __init__(self):
        self.replies, self.openings = [], []

    def __call__(self, grid, site, server_round, message):
        if server_round != 1:
            return None
        self.grid, reply = grid, grid.deliver(message)
        self.replies.append(reply)
        self.openings += [message] * is_opening(message)
        return died(message) if site == "c" else [reply]


def test_the_late_sites_upload_is_not_the_difference_of_two_totals(nodes, tmp_path):
    serve(nodes, tmp_path / "run", LDA, late := LateSite())
    uploads = [to_tensors(arrays_of(reply))["masked"] for reply in late.replies[:5]]
    keys = [bytes.fromhex(json.loads(header(reply, "body"))["key"]) for reply in late.replies[5:7]]

    def readable(total):
        return (total.abs() < 2**45).double().mean()

    assert readable(add_masked(uploads[3:], keys)) == 1
    for known in [], keys:
        assert readable(add_masked(uploads[:3], known)) < 0.001
        assert readable(add_masked(uploads[:3]) - add_masked(uploads[3:], known)) < 0.001


@pytest.mark.parametrize("run", [LDA, SHORT], ids=["once", "by round"])
def test_nor_does_a_site_open_both_sums(nodes, tmp_path, run):
    serve(nodes, tmp_path / "run", run, late := LateSite())
    request = json.loads(header(opening := late.openings[0], "body"))
    request["seal"] = json.loads(header(late.replies[0], "body"))["seal"]
    opening.content["config"]["body"] = json.dumps(request)
    with late.grid.running():
        assert "already in a total of a, b" in told(late.grid.deliver(opening))


def test_nor_does_it_join_two_without_seals(nodes, tmp_path):
    late = LateSite()

    def unsealing(grid, site, server_round, message):
        if (task := json.loads(header(message, "body"))).get("cohort"):
            task["cohort"]["is_sealed"] = False
            message.content["config"]["body"] = json.dumps(task)
            reply = grid.deliver(message)
            if header(reply, "kind") == "Outcome":
                outcome = json.loads(header(reply, "body")) | {"seal": "0" * 64}
                reply.content["config"]["body"] = json.dumps(outcome)
            return died(message) if site == "c" else [reply]
        return late(grid, site, server_round, message)

    with pytest.raises(RunError, match="already in a total of a, b, c"):
        serve(nodes, tmp_path / "run", LDA, unsealing)


def test_a_sum_that_others_have_opened_waits_for_its_last_site(nodes, tmp_path):
    def lost(grid, site, server_round, message):
        return died(message) if site == "c" and is_opening(message) else None

    with pytest.raises(RunError, match="secure sum needs c"):
        serve(nodes, tmp_path / "run", LDA, lost)
    with pytest.raises(RunError, match="secure sum needs c"):
        serve(nodes[:2], tmp_path / "run", LDA | {"wait": 0.1}, resume=True)
    resumed = serve(nodes, tmp_path / "run", LDA, resume=True)
    assert same(checkpoint(resumed.path), checkpoint(serve(nodes, tmp_path / "calm", LDA).path))


def test_a_site_that_has_gone_since_it_replied_is_left_out_first(nodes, tmp_path, monkeypatch):
    monkeypatch.setattr(secure_sum, "FRESH_SECONDS", 0)

    def leaving(grid, site, server_round, message):
        if (site, server_round) == ("c", 1):
            reply = grid.deliver(message)
            del grid.nodes[message.metadata.dst_node_id]
            return [reply]

    run = serve(nodes, tmp_path / "run", LDA, leaving)
    assert run.read_metrics()[0]["left_out"] == {"c": "it went offline"}


@pytest.mark.parametrize("policy", [{}, {"counts-on": "a,b,c"}], ids=str)
def test_under_noise_a_retry_costs_no_budget(nodes, tmp_path, policy):
    run = serve(allowing(nodes, policy | {"epsilon": 8}), tmp_path / "run", NOISY, LateSite())
    assert list(run.read_metrics()[0]["left_out"]) == ["c"]
    assert Ledger(tmp_path / "fed/sites/a/audit", Policy()).spent() == pytest.approx(8)


def test_only_totals_is_said_only_where_it_is_true(nodes, sites, tmp_path):
    def said(name, run, fault=None):
        return " ".join(privacy_notes(serve(nodes, tmp_path / name, run, fault).read_summary()))

    assert said("all", LDA) == "Secure sums: of the uploads, the server saw only totals."
    assert said("alone", SHORT | {"method": "local"}) == ""
    late = said("late", SHORT, LateSite())
    assert "only totals" not in late and "The sites changed" in late
    assert "The total of three, zero came from one site each" in late
    for path in sorted(sites.glob("b/one/*"))[2:]:  # So that b withholds it.
        path.unlink()
    assert "only totals" not in (text := said("withheld", LDA)) and "The total of one came" in text


def test_a_sum_gives_the_simulations_numbers(nodes, sites, tmp_path, cold_cache):
    write_class(sites / "a/three", 3, 1, start=100)
    real = checkpoint(serve(nodes, tmp_path / "real", LDA).path)
    shutil.copy(tmp_path / "state/a" / SECRET, cold_cache)  # For the stand-in of a's one three.
    natural = {"data.source": sites, "data.partition": "natural", "clients": 3}
    simulated = checkpoint(small_run(tmp_path / "simulated", LDA | natural).folder)
    torch.testing.assert_close(real["scatter"], simulated["scatter"], atol=1e-7, rtol=0)
    ours, theirs = (
        [each.label for each in Classifier(model).predict(sites)]
        for model in (tmp_path / "state/a/latest", tmp_path / "simulated/clients/a")
    )
    assert ours == theirs


def test_a_resume_asks_the_bound_sites_whoever_has_joined(sites, tmp_path):
    write_class(sites / "d/zero", 0, 20, start=100)
    nodes, run = default_nodes(tmp_path, "abcd"), SHORT | {"participation": 0.75}

    def lost(grid, site, server_round, message):
        return died(message) if (site, server_round) == ("b", 2) else None

    for seed in range(4):
        with pytest.raises(RunError, match="quorum"):
            serve(nodes[:2], tmp_path / str(seed), run | {"seed": seed}, lost)
        resumed = serve(nodes, tmp_path / str(seed), run | {"seed": seed}, resume=True)
        assert resumed.progress().exposure.sites == ["a", "b"]


def test_a_noisy_release_is_one_upload_whatever_snapshot_the_server_names(nodes, tmp_path):
    answers = []

    def again(grid, site, server_round, message):
        if site == "a" and server_round == 1 and not is_opening(message):
            answers.extend([message, grid.deliver(message)])
            return answers[1:]
        if site == "a" and server_round == 2:
            task = json.loads(header(answers[0], "body"))
            task["snapshot"] = json.loads(header(answers[1], "body"))["snapshot"]
            del task["cohort"]["keys"]["c"]
            task["cohort"] |= {"is_sealed": False, "divisors": {"a": 2, "b": 2}}
            answers[0].content["config"]["body"] = json.dumps(task)
            answers.append(grid.deliver(answers[0]))

    run = NOISY | {"method": "fedproto", "model.adapter": 0}
    serve(allowing(nodes, {"counts-on": "a,b,c"}), tmp_path / "run", run, again)
    assert "already in a total of a, b, c" in told(answers[2])
