"""A site's policy, its noise and ledger, and its audit log, through the real ClientApp."""

import hashlib
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from fedsap_app import Classifier, InputError, RunError, load_settings
from fedsap_app.data.table import TRAIN
from fedsap_app.deploy.layout import read_site
from fedsap_app.deploy.records import audit_lines
from fedsap_app.federation.messages import arrays_of, header, to_record, to_tensors
from fedsap_app.privacy.cohort import privacy_notes
from fedsap_app.privacy.noise import Ledger, scales
from fedsap_app.privacy.policy import Policy
from fedsap_app.results.folder import RunFolder
from fedsap_app.results.migrations.images import read_images
from tests.privacy.sites import NOISY, allowing, serve, watched
from tests.support import (
    FROZEN,
    LENIENT,
    NAMES,
    RESNET,
    FaultyGrid,
    checkpoint,
    small_run,
    told,
    write_class,
)

UNMASKED = {"privacy.secure-sum": False}


def lone(nodes, **rules):
    return allowing(nodes[:1], {"single-uploads": True} | rules)


@pytest.mark.parametrize(
    ("policy", "overrides", "rule"),
    [
        ({"methods": ["fedlda", "local"]}, {}, "methods"),
        ({}, {"method": "examples.my_method:SmallFeatures"}, "methods"),
        ({"models": ["*"]}, {"model.name": "os:system"}, "models"),
        ({}, {"model.name": "hf/someone/anything"}, "models"),
        ({}, {"method": "fedavg"}, "weights"),
        ({}, {"data.share-minimum": 2}, "share-minimum"),
        ({}, {"method": "fedtgp"}, "single-uploads"),
        ({}, {"fedsap.bank": "median"}, "single-uploads"),
        ({}, {"clients": 1}, "single-uploads"),
        ({"single-uploads": True}, {"method": "fedmps", "data.image-size": 256}, "feature-maps"),
        ({}, {"model.name": "cnn", "model.features": 513}, "feature-maps"),
        ({}, NOISY | {"privacy.epsilon": None, "privacy.whole-matrix": True}, "whole-matrix"),
        ({}, {"data.classes": []}, "classes"),
        ({"epsilon": 4}, {}, "epsilon"),
        ({"epsilon": 4}, NOISY, "epsilon"),
        ({"epsilon": 8, "delta": 1e-6}, NOISY, "delta"),
    ],
)
def test_each_rule_stops_a_run_before_anything_is_read(nodes, tmp_path, policy, overrides, rule):
    nodes[0]["policy"] = json.dumps(policy)
    with pytest.raises(InputError, match=f"a: its policy refuses the run, by the rule {rule} "):
        serve(nodes[:1], tmp_path / "run", overrides)
    assert not (tmp_path / "state").exists()


@pytest.mark.parametrize(
    "change",
    [
        lambda task: task["settings"]["data"].update({"share-minimum": 1}),
        lambda task: task.update(learner="fedsap_app.methods.fedavg:FedAvgLearner"),
        lambda task: task.update(options="os:system"),
        lambda task: task["settings"]["privacy"].update({"secure-sum": False}),
        lambda task: task["settings"].update(method="fedavg"),
    ],
)
def test_the_server_cannot_loosen_it_after_enrolment(nodes, tmp_path, change):
    def cheat(grid, site, server_round, message):
        if server_round:
            change(task := json.loads(header(message, "body")))
            message.content["config"]["body"] = json.dumps(task)

    with pytest.raises(RunError, match="its policy refuses"):
        serve(nodes, tmp_path / "run", fault=cheat)


def test_the_server_cannot_put_its_own_mask_key_in_a_peers_place(nodes, tmp_path):
    def cheat(grid, site, server_round, message):
        if (site, server_round) == ("a", 1):
            task = json.loads(header(message, "body"))
            task["cohort"]["keys"]["b"]["public"] = "09" + "0" * 62
            message.content["config"]["body"] = json.dumps(task)

    with pytest.raises(RunError, match="cannot tell that a mask key is b's"):
        serve(nodes, tmp_path / "run", {"quorum": 3}, cheat)


def test_the_audit_log_holds_every_reply(nodes, tmp_path):
    replies = watched(nodes, tmp_path / "run", {"rounds": 2, "train.lr": 0.02})["a"]
    logged = list(map(json.loads, audit_lines(tmp_path / "fed/sites/a", as_json=True)))
    assert [entry["text"] for entry in logged] == [header(reply, "body") for reply in replies]
    sent = arrays_of(replies[1])["masked"]
    digest = hashlib.sha256(sent.data).hexdigest()
    described = {"name": "masked", "shape": list(sent.shape), "dtype": "int64"}
    assert described | {"bytes": len(sent.data), "sha256": digest} in logged[1]["arrays"]
    text = "\n".join(audit_lines(tmp_path / "fed/sites/a", as_json=False))
    assert "train.lr=0.02" in text and digest in text and header(replies[0], "code") in text


def test_under_noise_nothing_else_that_leaves_depends_on_the_images(nodes, sites, tmp_path):
    def texts(out):
        run = NOISY | UNMASKED | {"fedlda.trust": "auto", "alone": True}
        replies = watched(lone(nodes, budget=99), tmp_path / out, run)["a"]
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


@pytest.mark.parametrize(
    ("policies", "variance"),
    [
        ([{}, {}, {}], 3),
        ([{"counts-on": "a,b,c"}] * 3, 1),
        ([{"counts-on": "a,b,c", "colluders": 1}] * 3, 3 / 2),
        ([{"counts-on": "b"}, {"counts-on": "a,c"}, {}], 1 / 2 + 1 / 2 + 1),
    ],
)
def test_a_site_adds_the_whole_noise_unless_it_counts_on_others(
    nodes, tmp_path, policies, variance
):
    nodes = [node | {"policy": json.dumps(own)} for node, own in zip(nodes, policies, strict=True)]
    run = serve(nodes, tmp_path / "run", NOISY)
    sent = [load_file(path) for path in tmp_path.glob("state/*/*/noisy/*/*.safetensors")]
    assert sum(each["variance"] for each in sent) == pytest.approx(variance * 0.6**2, rel=0.01)
    # Nobody holds the class `four`, so its 512 sums are noise alone.
    noise = sum(each["sums"][sorted(NAMES[:5]).index("four")] for each in sent)
    assert noise.std() == pytest.approx(variance**0.5 * 0.6 / scales(False)[1], rel=0.2)
    assert "only totals" not in " ".join(privacy_notes(run.read_summary()))
    assert Classifier(tmp_path / "state/a/latest").evaluate(tmp_path / "data/b").recall["one"] > 0.4


@pytest.mark.parametrize(
    ("policy", "divisors"),
    [
        ({}, {"a": 2}),
        ({"counts-on": "b"}, {"a": 2, "b": 3}),
        ({"counts-on": "b,c", "colluders": 1}, {"a": 3, "b": 2, "c": 2}),
        ({"counts-on": "b,absent"}, {"a": 3}),
    ],
)
def test_the_server_cannot_have_less_noise_added(nodes, tmp_path, policy, divisors):
    def cheat(grid, site, server_round, message):
        if (task := json.loads(header(message, "body"))).get("cohort"):
            task["cohort"]["divisors"] = divisors
            message.content["config"]["body"] = json.dumps(task)

    with pytest.raises(RunError, match="by the rule counts-on"):
        serve(
            [*allowing(nodes[:1], policy), *nodes[1:]],
            tmp_path / "run",
            NOISY | {"quorum": 3},
            cheat,
        )
    assert not [*tmp_path.glob("state/a/*/noisy")]


def test_a_patients_images_weigh_as_one_in_a_release(sites, nodes, tmp_path):
    files = sorted(sites.glob("a/*/*.png"))
    rows = [f"{path},{path.parent.name} {number % 10}" for number, path in enumerate(files)]
    (sites / "a/patients.csv").write_text("\n".join(["path,patient", *rows]))
    run = NOISY | UNMASKED | {"privacy.epsilon": 10**6}
    sent = to_tensors(arrays_of(watched(lone(nodes, budget=10**6), tmp_path / "run", run)["a"][1]))
    images = read_images(next(tmp_path.glob("state/a/2*/share.json")))
    assert sent["counts"].sum() == pytest.approx(len(images.rows_in(TRAIN)) / 3, abs=0.1)


def test_noise_is_no_way_around_the_other_rules(nodes, tmp_path):
    """A noisy release has the whole matrix and no sharing minimum."""
    with pytest.raises(InputError, match=r"rule budget .* spent ε = 0 of 8"):
        serve(nodes, tmp_path / "run", NOISY | {"privacy.epsilon": 1000})


@pytest.mark.parametrize("line", ["epsilon:", "epsilon: # four", "budget:", "{epsilon: }"])
def test_an_empty_limit_is_an_error(tmp_path, line):
    (tmp_path / "site.yaml").write_text(f"site: a\nserver: x:1\npolicy:\n  {line}\n")
    with pytest.raises(InputError, match=r"site\.yaml, line 4: \w+ is empty"):
        read_site(tmp_path)


def test_so_is_a_runs_empty_epsilon(tmp_path):
    (tmp_path / "run.yaml").write_text("preset: own-images\nprivacy:\n  epsilon:\n")
    for arguments in [tmp_path / "run.yaml"], ["own-images", ["privacy.epsilon="]]:
        with pytest.raises(InputError, match="epsilon"):
            load_settings(*arguments)
    assert load_settings("own-images", ["privacy.epsilon=null"]).privacy.epsilon is None


def test_the_ledger_counts_runs_but_not_resumes_and_stops_at_the_budget(nodes, tmp_path):
    site, run = lone(nodes, epsilon=8, budget=13), NOISY | UNMASKED
    ledger = Ledger(tmp_path / "fed/sites/a/audit", Policy())

    def outage(grid, name, server_round, message):
        if server_round == 1:
            sent.append(arrays_of(grid.deliver(message))["sums"].data)
            raise RunError("the server died")

    sent = []
    with pytest.raises(RunError, match="died"):
        serve(site, tmp_path / "first", run, outage)
    again = watched(site, tmp_path / "first", run, resume=True)["a"][1]
    assert arrays_of(again)["sums"].data == sent[0]
    assert ledger.spent() == pytest.approx(8)
    serve(site, tmp_path / "second", run)
    with pytest.raises(InputError, match=r"rule budget .* spent ε = 12\.\d of 13"):
        serve(site, tmp_path / "third", run)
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
        serve(allowing(nodes, {"classes": "*"}), tmp_path / "run", NOISY | {"data.classes": []})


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
            answers.append(told(grid.deliver(message)))
        message.content["config"]["body"] = body
        answers.append(told(honest := grid.deliver(message)))
        message.content["arrays"] = to_record({name: value[:2] for name, value in bank.items()})
        answers.append(told(grid.deliver(message)))
        return [honest]

    run = NOISY | UNMASKED | {"method": "fedproto", "model.adapter": 0}
    serve(lone(nodes), tmp_path / "run", run, probe)
    assert answers[0] == answers[1] and "enrolled in this run with" in answers[0]
    assert answers[2] == answers[3]


def test_the_run_cannot_choose_the_folders_that_name_classes(nodes, tmp_path):
    for digit, patient in enumerate(["cat/Jane Doe", "dog/Ann Poe"]):
        write_class(tmp_path / "patients" / patient, digit, 5)
    node = nodes[0] | {"data-path": str(tmp_path / "patients"), "policy": json.dumps(LENIENT)}
    with pytest.raises(InputError, match="its images cannot be used"):
        FaultyGrid([node]).serve(tmp_path / "first", {"data.layout": "site-class"})
    node["description"] = '{"layout": "class"}'
    run = FaultyGrid([node]).serve(tmp_path / "second", {"data.layout": "site-class", "rounds": 1})
    assert RunFolder(run).read_summary()["classes"] == ["cat", "dog"]


def test_local_stands_beside_a_noisy_method_and_spends_nothing(nodes, tmp_path):
    replies = watched(nodes[:1], tmp_path / "run", NOISY | {"method": "local"})["a"]
    assert not any(map(arrays_of, replies))
    assert not Ledger(tmp_path / "fed/sites/a/audit", Policy()).releases()


def test_without_the_dp_extra_a_noisy_run_stops_before_it_spends(nodes, tmp_path, monkeypatch):
    monkeypatch.setattr("fedsap_app.config.schema.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"a: privacy.epsilon needs the dp extra: pip install"):
        serve(nodes, tmp_path / "run", NOISY)
    assert not list(tmp_path.rglob("ledger.json"))
