import json

import pytest

from fedsap_app import Classifier
from fedsap_app.classifier.history import ModelHistory
from fedsap_app.common.errors import RunError
from fedsap_app.federation.messages import arrays_of, header
from tests.privacy.sites import LDA, allowing, default_nodes, serve, watched
from tests.support import FROZEN, LENIENT, TUNED, told, write_class
from tests.training.task_data import LABELS, SITES, unmarked, write_leaves, write_table

AIMED = LDA | {"target.class": "zero", "target.sensitivity": 0.9}


def latest(root, site):
    return Classifier(root / "state" / site / "latest")


def counts_scores(message):
    return '"count_scores":true' in header(message, "body")


@pytest.fixture
def with_newcomer(sites, tmp_path):
    write_class(sites / "new", 1, 20, start=100)
    return default_nodes(tmp_path, ["a", "b", "c", "new"])


def test_several_labels_and_a_target_leave_only_masked(tmp_path):
    rows, nodes = write_leaves(tmp_path), default_nodes(tmp_path, SITES)
    for node in nodes:
        own = [row for row in unmarked(rows) if row["site"] == node["site"]]
        node["data-path"] = str(write_table(tmp_path / f"{node['site']}.csv", own))
    settings = LDA | {"data.classes": LABELS, "data.task": "multi-label", "target.sensitivity": 0.9}
    replies = watched(nodes, tmp_path / "run", settings)
    assert [list(sent) for reply in replies["east"] if (sent := arrays_of(reply))] == [
        ["masked"]
    ] * 2
    east, truth = latest(tmp_path, "east"), write_table(tmp_path / "truth.csv", rows)
    assert set(east.class_thresholds) == set(LABELS)
    assert east.evaluate(truth).per_class["phoma"].auroc > 0.9
    serve(nodes, tmp_path / "again", settings)
    with ModelHistory.opened(tmp_path / "state/east") as history:
        assert history.in_use.number == 2
        assert "labels of images" in history.in_use.comparison
        assert "Their sensitivity is" in history.in_use.comparison


@pytest.mark.parametrize("overrides", [AIMED, TUNED | {"method": "fedsap-tuned", "alone": False}])
def test_a_site_without_labels_sends_nothing_and_gets_a_model(with_newcomer, tmp_path, overrides):
    # Only its own policy forbids weights, and no class name is approved there.
    nodes = [*allowing(with_newcomer[:3], LENIENT), with_newcomer[3]]
    replies = watched(nodes, tmp_path / "run", overrides | {"data.classes": ()})
    assert len(replies["new"]) == 2
    assert not any(map(arrays_of, replies["new"]))
    named = [each.label for each in latest(tmp_path, "new").predict(tmp_path / "data/new")]
    assert named.count("one") >= 14
    assert bool(latest(tmp_path, "new").class_thresholds) == (overrides is AIMED)


def test_other_methods_go_on_without_it(with_newcomer, tmp_path, caplog):
    run = serve(with_newcomer, tmp_path / "run", FROZEN | {"rounds": 1})
    assert run.read_summary()["model"]["accuracy"] > 0.8
    assert "new has no labels, so method=fedsap goes on without it" in caplog.text
    assert not (tmp_path / "state/new/latest").exists()


def test_a_site_whose_label_column_is_empty_is_named_once(with_newcomer, tmp_path, caplog):
    rows = [{"path": str(path), "label": ""} for path in (tmp_path / "data/new").iterdir()]
    with_newcomer[3]["data-path"] = str(write_table(tmp_path / "new.csv", rows))
    serve(with_newcomer, tmp_path / "run", LDA)
    assert caplog.text.count("new.csv") <= 2
    assert "line " not in caplog.text
    assert latest(tmp_path, "new").classes == ["one", "three", "two", "zero"]


def test_a_server_gets_no_upload_from_it_by_asking(with_newcomer, tmp_path):
    answers = []

    def ask_for_counts(grid, site, server_round, message):
        if site == "new" and server_round:
            task = json.loads(header(message, "body")) | {"evaluate": False, "count_scores": True}
            message.content.config_records["config"]["body"] = json.dumps(task)
            answers.append(grid.deliver(message))
            return answers[-1:]

    serve(with_newcomer, tmp_path / "run", LDA, ask_for_counts)
    assert "has no labels to count by" in told(answers[0])
    assert not arrays_of(answers[0])


def test_the_counts_are_summed_again_without_a_site_that_fails(sites, tmp_path):
    def spoil(grid, site, server_round, message):
        if site == "c" and counts_scores(message):
            reply = grid.deliver(message)
            del reply.content["arrays"]
            return [reply]

    nodes = default_nodes(tmp_path, "abc")
    run = serve(nodes, tmp_path / "run", AIMED, spoil)
    whole = serve(nodes, tmp_path / "whole", AIMED)
    cases = [
        each.read_summary()["per_client"]["b"]["thresholds"]["zero"]["cases"]
        for each in (run, whole)
    ]
    assert 0 < cases[0] < cases[1]


def test_a_resume_does_not_ask_for_the_counts_twice(sites, tmp_path):
    nodes, asked, cut = default_nodes(tmp_path, "abc"), [], []

    def stop_at_closing(grid, site, server_round, message):
        asked.append(counts_scores(message))
        if '"closing":true' in header(message, "body") and not cut:
            cut.append(site)
            raise RunError("cut")

    with pytest.raises(RunError, match="cut"):
        serve(nodes, tmp_path / "run", AIMED, stop_at_closing)
    serve(nodes, tmp_path / "run", AIMED, stop_at_closing, resume=True)
    assert sum(asked) == 3
    assert latest(tmp_path, "b").class_thresholds


def test_a_model_with_a_new_target_takes_over(sites, tmp_path):
    nodes = default_nodes(tmp_path, "abc")
    serve(nodes, tmp_path / "plain", LDA)
    serve(
        nodes, tmp_path / "aimed", AIMED | {"target.sensitivity": None, "target.specificity": 0.2}
    )
    with ModelHistory.opened(tmp_path / "state/a") as history:
        assert (history.in_use.number, history.in_use.comparison) == (
            2,
            "Model 1 has another task or target.",
        )
