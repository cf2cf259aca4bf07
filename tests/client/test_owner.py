"""A site's policy, its noise and ledger, and its audit log, through the real ClientApp."""

import hashlib
import json
import shutil

import pytest
import torch

from fedsap_app import Classifier, InputError, RunError, load_settings
from fedsap_app.deploy import folders
from fedsap_app.deploy.records import audit_lines
from fedsap_app.geometry.noise import scales
from fedsap_app.protocol.messages import arrays_of, header, to_record, to_tensors
from fedsap_app.runs.folder import RunFolder
from fedsap_app.runs.ledger import Ledger
from tests.support import (
    FROZEN,
    NAMES,
    RESNET,
    FaultyGrid,
    checkpoint,
    site_node,
    small_run,
    write_class,
)

NOISY = FROZEN | {"method": "fedlda", "fedlda.shrinkage": 1, "rounds": 1, "privacy.epsilon": 8}
NOISY |= {"data.classes": NAMES[:5], "alone": False}


@pytest.fixture
def nodes(sites, tmp_path):
    """As `start.sh` configures them, but with no policy yet."""
    folders.init("localhost", ["a", "b", "c"], tmp_path / "fed", 8443, 9093, [])
    own = {"records": "audit", "identity": "site.key", "peers": "peers"}
    return [
        site_node(
            tmp_path, name, **{k: str(tmp_path / "fed/sites" / name / v) for k, v in own.items()}
        )
        for name in "abc"
    ]


def watched(nodes, out, overrides, resume=False):
    """Each site's replies."""
    replies = {}

    def watch(grid, site, server_round, message):
        replies.setdefault(site, []).append(reply := grid.deliver(message))
        return [reply]

    FaultyGrid(nodes, watch).serve(out, overrides, resume)
    return replies


@pytest.mark.parametrize(
    ("policy", "overrides", "rule"),
    [
        ({"methods": ["fedlda", "local"]}, {}, "methods"),
        ({}, {"method": "examples.my_method:SmallFeatures"}, "methods"),
        ({"models": ["*"]}, {"model.name": "os:system"}, "models"),
        ({}, {"model.name": "hf/someone/anything"}, "models"),
        ({}, {"method": "fedavg"}, "weights"),
        ({}, {"data.share-minimum": 1}, "share-minimum"),
        ({"secure-sum": True}, {}, "secure-sum"),
        ({"epsilon": 4}, {}, "epsilon"),
        ({"epsilon": 4}, NOISY, "epsilon"),
        ({"epsilon": 8, "delta": 1e-6}, NOISY, "delta"),
    ],
)
def test_each_rule_stops_a_run_before_anything_is_read(nodes, tmp_path, policy, overrides, rule):
    nodes[0]["policy"] = json.dumps(policy)
    with pytest.raises(InputError, match=f"a: its policy refuses the run, by the rule {rule} "):
        FaultyGrid(nodes[:1]).serve(tmp_path / "run", overrides)
    assert not (tmp_path / "state").exists()


@pytest.mark.parametrize(
    "change",
    [
        lambda task: task["settings"]["data"].update({"share-minimum": 1}),
        lambda task: task.update(learner="fedsap_app.methods.fedavg:FedAvgLearner"),
        lambda task: task.update(options="os:system"),
        lambda task: task["settings"].update(method="fedavg"),
    ],
)
def test_the_server_cannot_loosen_it_after_enrolment(nodes, tmp_path, change):
    def cheat(grid, site, server_round, message):
        if server_round:
            change(task := json.loads(header(message, "body")))
            message.content["config"]["body"] = json.dumps(task)

    with pytest.raises(RunError, match="its policy refuses"):
        FaultyGrid([nodes[0] | {"policy": "{}"}], cheat).serve(tmp_path / "run")


def test_the_server_cannot_put_its_own_mask_key_in_a_peers_place(nodes, tmp_path):
    def cheat(grid, site, server_round, message):
        if (site, server_round) == ("a", 1):
            task = json.loads(header(message, "body"))
            task["cohort"]["keys"]["b"]["public"] = "09" + "0" * 62
            message.content["config"]["body"] = json.dumps(task)

    with pytest.raises(RunError, match="cannot tell that a mask key is b's"):
        FaultyGrid(nodes, cheat).serve(tmp_path / "run", {"privacy.secure-sum": True, "quorum": 3})


def test_the_audit_log_holds_every_reply(nodes, tmp_path):
    replies = watched(nodes, tmp_path / "run", {"rounds": 2, "train.lr": 0.02})["a"]
    logged = list(map(json.loads, audit_lines(tmp_path / "fed/sites/a", as_json=True)))
    assert [entry["text"] for entry in logged] == [header(reply, "body") for reply in replies]
    sent = arrays_of(replies[1])["prototypes"]
    digest = hashlib.sha256(sent.data).hexdigest()
    described = {"name": "prototypes", "shape": list(sent.shape), "dtype": "float32"}
    assert described | {"bytes": len(sent.data), "sha256": digest} in logged[1]["arrays"]
    text = "\n".join(audit_lines(tmp_path / "fed/sites/a", as_json=False))
    assert "train.lr=0.02" in text and digest in text and header(replies[0], "code") in text


def test_under_noise_nothing_else_that_leaves_depends_on_the_images(nodes, sites, tmp_path):
    def texts(out):
        replies = watched(
            nodes[:1], tmp_path / out, NOISY | {"fedlda.trust": "auto", "alone": True}
        )["a"]
        bodies = [json.loads(header(reply, "body")) | {"snapshot": None} for reply in replies]
        return bodies, [{k: a.shape for k, a in arrays_of(reply).items()} for reply in replies]

    before = texts("first")
    shutil.rmtree(sites / "a/two")
    write_class(sites / "a/secret", 9, 7)
    (sites / "a/one/broken.png").touch()
    assert texts("second") == before
    for name in "zero", "one":
        shutil.rmtree(sites / "a" / name)
    assert texts("none of the classes") == before
    summary = RunFolder(tmp_path / "first").read_summary()
    assert summary["privacy"]["sigma"] == pytest.approx(0.6, abs=0.001)
    assert summary["accuracy"]["head"] is None


def test_sites_add_the_whole_noise_or_share_it(nodes, tmp_path):
    """Nobody holds the class `four`, so its 512 sums are noise alone."""
    expected = 0.6 / scales(False)[1]
    sent = to_tensors(arrays_of(watched(nodes, tmp_path / "each", NOISY)["a"][1]))
    assert sent["sums"][sorted(NAMES[:5]).index("four")].std() == pytest.approx(expected, rel=0.2)
    replies = watched(nodes, tmp_path / "shared", NOISY | {"privacy.secure-sum": True})
    total = sum(to_tensors(arrays_of(each[1]))["masked"] for each in replies.values())
    assert (total[5 : 5 + 512] / 2**30).std() == pytest.approx(expected, rel=0.2)
    assert Classifier(tmp_path / "state/a/latest").evaluate(tmp_path / "data/b").recall["one"] > 0.5


def test_the_ledger_counts_runs_but_not_resumes_and_stops_at_the_budget(nodes, tmp_path):
    site = [nodes[0] | {"policy": json.dumps({"epsilon": 8, "budget": 13})}]
    ledger = Ledger(tmp_path / "fed/sites/a/audit", None)

    def outage(grid, name, server_round, message):
        if server_round == 1:
            sent.append(arrays_of(grid.deliver(message))["sums"].data)
            raise RunError("the server died")

    sent = []
    with pytest.raises(RunError, match="died"):
        FaultyGrid(site, outage).serve(tmp_path / "first", NOISY)
    again = watched(site, tmp_path / "first", NOISY, resume=True)["a"][1]
    assert arrays_of(again)["sums"].data == sent[0]
    assert ledger.spent() == pytest.approx(8)
    FaultyGrid(site).serve(tmp_path / "second", NOISY)
    with pytest.raises(InputError, match=r"rule budget .* spent ε = 12\.\d of 13"):
        FaultyGrid(site).serve(tmp_path / "third", NOISY)
    assert len(ledger.releases()) == 2


def test_one_shot_prototypes_are_covered(sites, tmp_path):
    run = FROZEN | {"data.source": sites, "data.partition": "natural", "clients": 3, "rounds": 1}
    run |= {"model.adapter": 0, "alone": False, "privacy.epsilon": 1000, "report": True}
    first, second = (small_run(tmp_path / name, run | {"report": name == "a"}) for name in "ab")
    assert first.summary["accuracy"]["prototype"] > 0.7
    assert not torch.equal(*(checkpoint(each.folder)["prototypes"] for each in (first, second)))


@pytest.mark.parametrize(
    "overrides",
    [
        {"method": "fedsap"},
        {"method": "fedavg", "model.name": RESNET, "rounds": 1, "model.adapter": 0},
        {"method": "fedsap", "model.name": RESNET, "rounds": 1},
        {"method": "fedsap", "model.name": RESNET, "model.adapter": 0},
        {
            "method": "fedsap",
            "model.name": RESNET,
            "model.adapter": 0,
            "rounds": 1,
            "model.frozen": False,
        },
        {"method": "fedsap-tuned", "model.name": RESNET, "model.rank": 2},
    ],
)
def test_what_the_guarantee_does_not_cover_refuses_it(overrides):
    with pytest.raises(InputError, match="does not cover"):
        load_settings(None, overrides | {"privacy.epsilon": 1})


def test_real_sites_need_the_classes_in_advance(nodes, tmp_path):
    with pytest.raises(InputError, match=r"data\.classes=A,B,C"):
        FaultyGrid(nodes).serve(tmp_path / "run", NOISY | {"data.classes": []})


def test_under_noise_the_server_cannot_provoke_a_telling_failure(nodes, tmp_path):
    answers = []

    def probe(grid, site, server_round, message):
        if server_round != 2:
            return None
        body, bank = header(message, "body"), to_tensors(arrays_of(message))
        for name in "one", "four":  # The site holds the first only.
            task = json.loads(body)
            task["classes"].pop(name), task["settings"]["data"]["classes"].remove(name)
            message.content["config"]["body"] = json.dumps(task)
            answers.append(header(grid.deliver(message), "body"))
        message.content["config"]["body"] = body
        answers.append(header(honest := grid.deliver(message), "body"))
        message.content["arrays"] = to_record({name: value[:2] for name, value in bank.items()})
        answers.append(header(grid.deliver(message), "body"))
        return [honest]

    run = NOISY | {"method": "fedproto", "model.adapter": 0}
    FaultyGrid(nodes[:1], probe).serve(tmp_path / "run", run)
    assert answers[0] == answers[1] and "enrolled in this run with" in answers[0]
    assert answers[2] == answers[3]


def test_the_run_cannot_choose_the_folders_that_name_classes(nodes, tmp_path):
    for digit, patient in enumerate(["cat/Jane Doe", "dog/Ann Poe"]):
        write_class(tmp_path / "patients" / patient, digit, 5)
    node = nodes[0] | {"data": str(tmp_path / "patients"), "policy": "{}"}
    with pytest.raises(InputError, match="its images cannot be used"):
        FaultyGrid([node]).serve(tmp_path / "first", {"data.layout": "site-class"})
    node["description"] = '{"layout": "class"}'
    run = FaultyGrid([node]).serve(tmp_path / "second", {"data.layout": "site-class", "rounds": 1})
    assert RunFolder(run).read_summary()["classes"] == ["cat", "dog"]


def test_local_stands_beside_a_noisy_method_and_spends_nothing(nodes, tmp_path):
    replies = watched(nodes[:1], tmp_path / "run", NOISY | {"method": "local"})["a"]
    assert not any(map(arrays_of, replies))
    assert not Ledger(tmp_path / "fed/sites/a/audit", None).releases()
