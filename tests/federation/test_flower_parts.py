"""Flower's own strategies and mods with our ClientApp, and our plain Strategy with another."""

import json
import shutil
import tomllib

import pytest
import torch
from flwr.app import ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import arrays_size_mod, fixedclipping_mod
from flwr.serverapp import strategy as stock

import fedsap_app
from fedsap_app import Classifier, FedSAPStrategy, InputError, RunError, initial_arrays
from fedsap_app.common import code
from fedsap_app.config.loading import as_keys
from fedsap_app.federation.engines.flwr_run.__init__ import complete
from fedsap_app.federation.engines.grids import InlineGrid, simulated_nodes
from fedsap_app.federation.engines.serving import serve
from fedsap_app.federation.messages import to_record, to_tensors
from fedsap_app.privacy import records
from fedsap_app.results.folder import RunFolder
from fedsap_app.results.run_config import overrides_in, settings_from
from tests.support import FROZEN, ROOT, FaultyGrid, checkpoint, digits, same, site_node, small_run

DIGITS = {"clients": 2, "data.partition": "iid", "device": "cpu", "train.lr": 0.03, "rounds": 3}
SITES = {"data.classes": "zero,one,two,three", "device": "cpu", "rounds": 1}


def started(strategy, config, nodes, app=None):
    grid = InlineGrid(app or fedsap_app.client_app, nodes)
    grid.run_config = config
    with grid.running():
        arrays = initial_arrays(Context(1, 0, {}, RecordDict(), config))
        return arrays, strategy.start(grid, arrays, config["rounds"])


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Changes a copy of an entry file, which then stands in the place of the checkout's."""
    for name in code.ENTRY_FILES:
        shutil.copy(ROOT / name, tmp_path)
    monkeypatch.setattr(code, "shipped", lambda name: tmp_path / name)

    def change(name, old, new):
        text = (tmp_path / name).read_text()
        assert old in text
        (tmp_path / name).write_text(text.replace(old, new))
        code.load_app.cache_clear()

    yield change
    code.load_app.cache_clear()


@pytest.mark.parametrize(
    "strategy", [stock.FedAvg(), stock.FedAdam(eta=0.02), stock.FedMedian()], ids=type
)
def test_a_stock_strategy_learns_digits_and_leaves_each_client_a_model(tmp_path, strategy):
    _, result = started(strategy, DIGITS | {"out": str(tmp_path / "run")}, simulated_nodes(2))
    assert result.evaluate_metrics_clientapp[3]["accuracy"] > 0.7
    images, labels = (each[:200] for each in digits())
    named = Classifier(tmp_path / "run/clients/1").probabilities(images).argmax(1)
    assert (named == labels).mean() > 0.7


def test_flowers_mods_run_and_clip_the_update(tmp_path, edit):
    edit("client_app.py", "mods=[guard_mod]", "mods=[guard_mod, arrays_size_mod]")
    edit("client_app.py", "@app.train()", "@app.train(mods=[fixedclipping_mod])")
    names = f"{arrays_size_mod.__name__}, {fixedclipping_mod.__name__}"
    edit(
        "client_app.py",
        "import ClientApp\n",
        f"import ClientApp\nfrom flwr.clientapp.mod import {names}\n",
    )
    clipped = stock.DifferentialPrivacyClientSideFixedClipping(stock.FedAvg(), 0.0, 0.5, 2)
    config = DIGITS | {"rounds": 1, "out": str(tmp_path / "stock")}
    before, result = started(clipped, config, simulated_nodes(2))
    before, after = to_tensors(before), to_tensors(result.arrays)
    assert (
        0.1 < torch.cat([(after[name] - before[name]).flatten() for name in before]).norm() < 0.501
    )

    settings = fedsap_app.load_settings(None, DIGITS | {"rounds": 1, "report": False})
    ours = fedsap_app.FedAvg(settings, tmp_path / "ours")
    with InlineGrid(fedsap_app.client_app, simulated_nodes(2)).running() as grid:
        result = ours.start(grid, train_config=ConfigRecord({"clipping_norm": 1e-3}))
    assert result.evaluate_metrics_clientapp[1]["accuracy/head"] < 0.3


def test_a_real_site_holds_a_stock_strategy_to_its_policy_and_names_the_key(
    sites, tmp_path, caplog
):
    def nodes(policy):
        return [{"data-path": str(sites / n), "state": str(tmp_path / n), **policy} for n in "ab"]

    config = SITES | {"out": str(tmp_path / "run")}
    for policy, key in ({}, "weights"), ({"policy.weights": True}, "single-uploads"):
        assert not started(stock.FedAvg(), config, nodes(policy))[1].arrays
        assert f"add policy.{key}=true to its --node-config" in caplog.text
    assert "site.yaml" not in caplog.text
    allowing = {"policy.weights": True, "policy.single-uploads": True}
    assert started(stock.FedAvg(), config, nodes(allowing))[1].arrays
    assert Classifier(tmp_path / "a/latest").classes == ["one", "three", "two", "zero"]
    refused, *_, trained, scored = records.read_log(tmp_path / "a")
    assert (refused.kind, refused.arrays) == ("Problem", [])
    assert trained.arrays and "accuracy" in json.loads(scored.text)["metrics"]


def test_a_real_site_reads_no_file_that_a_server_names(sites, tmp_path):
    (tmp_path / "private.yaml").write_text("patient-17: 1")
    grid = InlineGrid(fedsap_app.client_app, [site_node(tmp_path, "a")])
    grid.run_config = {"preset": str(tmp_path / "private.yaml")}
    with grid.running():
        content = RecordDict({"config": ConfigRecord({"server-round": 1})})
        (reply,) = grid.send_and_receive([Message(content, 100, "train")])
    assert "reads no file" in reply.error.reason


def test_an_edit_to_the_server_app_takes_effect(tmp_path, edit):
    edit("server_app.py", "fedsap_app.load_method(run.settings.method)", "fedsap_app.FedProto")
    assert small_run(tmp_path / "swapped").summary["method"] == "fedproto"
    edit("server_app.py", "strategy.start(grid)", "pass")
    edit("server_app.py", "# from flwr", "from flwr")
    edit("server_app.py", "# FedAvg()", "FedAvg()")
    run = small_run(tmp_path / "stock", DIGITS | {"rounds": 1})
    assert run.summary is None and len(Classifier(run.folder / "clients/0").classes) == 10


def test_a_mod_sees_every_message_of_clients_that_train_together(tmp_path, edit):
    settings = {"clients": 4, "together": 4, "rounds": 2}
    plain = small_run(tmp_path / "plain", settings)
    mod = f"""
def noting(message, context, call_next):
    reply = call_next(message, context)
    if "arrays" in reply.content:
        from fedsap_app.federation.client.handling import open_stack
        with open({str(tmp_path / "seen")!r}, "a") as file:
            print(context.node_config["partition-id"], len(open_stack.get().clients), file=file)
    return reply

app = ClientApp(mods=[guard_mod, noting])"""
    edit("client_app.py", "app = ClientApp(mods=[guard_mod])", mod)
    assert same(
        checkpoint(small_run(tmp_path / "modded", settings).folder), checkpoint(plain.folder)
    )
    seen = sorted((tmp_path / "seen").read_text().splitlines())
    assert seen == [f"{client} 4" for client in range(4) for _ in range(2)]


def test_the_plain_strategy_keeps_the_bank_and_the_curriculum():
    """Node 0 has classes 0 and 1, and fails in round 2. Node 1 has class 1. Node 2 sends NaN."""
    app, weights = ClientApp(), {}

    @app.train()
    def train(message, context):
        config, node = message.content["config"], context.node_config["partition-id"]
        number = config["server-round"]
        weights[number] = config["alignment"], config["separation"]
        if node == 0 and number > 1:
            return Message(Error(2, "down"), reply_to=message)
        value = [2.0, 4.0 * number, torch.nan][node]
        counts = torch.tensor([[5, 9, 0], [0, 1, 0], [1, 1, 1]][node])
        arrays = to_record({"prototypes": torch.full((3, 2), value), "counts": counts})
        content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})})
        return Message(content, reply_to=message)

    def run(**arguments):
        strategy = FedSAPStrategy(3, 2, fraction_evaluate=0.0, **arguments)
        with InlineGrid(app, simulated_nodes(3)).running() as grid:
            return to_tensors(strategy.start(grid, strategy.initial_arrays(), 5).arrays)

    bank = run(alignment=2)
    assert bank["prototypes"][:, 0].tolist() == [2, (2 + 20) / 2, 0]
    assert bank["present"].tolist() == [True, True, False]
    assert list(weights.values()) == [(each, 0.1) for each in (0, 0.5, 1, 1.5, 2)]
    run(ramp="constant", separation=0)
    assert set(weights.values()) == {(1, 0)}
    with pytest.raises(ValueError, match="Unknown ramp"):
        FedSAPStrategy(3, 2, ramp="linaer")


@pytest.fixture
def declared():
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
    groups = {name: keys for name, keys in config.items() if isinstance(keys, dict)}
    dotted = {f"{name}.{key}": value for name in groups for key, value in groups[name].items()}
    return {key: value for key, value in config.items() if key not in groups} | dotted


def test_the_run_config_shows_the_defaults_and_they_give_way_to_a_preset(declared):
    assert overrides_in(declared) == []
    assert {"clients", "data.source", "train.lr", "fedsap.alignment"} <= declared.keys()
    mnist = declared | {"preset": "mnist"}
    assert as_keys(settings_from(mnist)) == as_keys(fedsap_app.load_settings("mnist"))
    assert settings_from(mnist, typed={"rounds"}).rounds == 20
    assert settings_from(mnist | {"train.lr": 0.5, "num-server-rounds": 3}).train.lr == 0.5


def test_a_local_run_is_checked_and_gets_absolute_paths(declared, sites, monkeypatch):
    monkeypatch.chdir(sites.parent)
    typed = {"preset": "own-images", "data.source": "data", "data.partition": "n-way", "out": "r"}
    overrides, _ = complete(declared, typed)
    data = settings_from(declared | overrides, overrides).data
    assert (data.source, data.partition) == (str(sites), "n-way")
    assert overrides["out"] == str(sites.parent / "r")
    mistakes = [
        ("cleints", 4, "clients"),
        ("train.momentum", 0.9, "set="),
        ("rounds", -1, "rounds"),
    ]
    for key, value, remedy in [*mistakes, ("data.source", "nowhere", "there is no")]:
        with pytest.raises(InputError, match=remedy):
            complete(declared, {key: value})


@pytest.mark.parametrize(
    ("keys", "settings", "words"),
    [
        ({"epsilon": 1}, {}, "Did you mean policy.epsilon"),
        ({"peer": "peers"}, {}, "Did you mean peers"),
        ({"policy.wieghts": True}, {}, "bad policy.wieghts"),
        ({}, FROZEN | {"method": "fedlda", "privacy.epsilon": 4}, 'add state="FOLDER"'),
    ],
)
def test_a_plain_node_refuses_what_would_drop_a_protection(
    sites, tmp_path, monkeypatch, keys, settings, words
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    nodes = [{"data-path": str(sites / name), **keys} for name in "ab"]
    with pytest.raises(InputError, match=words):
        FaultyGrid(nodes).serve(tmp_path / "run", SITES | {"privacy.secure-sum": True} | settings)


def test_a_plain_node_needs_only_its_images_and_keeps_its_paths(sites, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    nodes = [{"data-path": str(sites / name), "batch-size": 8} for name in "ab"]
    settings = SITES | {"privacy.secure-sum": True}
    FaultyGrid(nodes).serve(tmp_path / "run", settings)
    assert len(list(tmp_path.glob("home/fedsap/*/latest"))) == 2
    for snapshot in tmp_path.glob("home/fedsap/*/2*/**/1-*.safetensors"):
        snapshot.unlink()
    with pytest.raises(RunError, match="The snapshot STATE/") as failure:
        longer = RunFolder(tmp_path / "run").settings_to_resume(["rounds=2", "wait=3"])
        with FaultyGrid(nodes).running() as grid:
            serve(grid, longer, tmp_path / "run", resume=True)
    assert "home" not in str(failure.value)


def test_clients_of_a_stock_strategy_count_the_rounds_as_the_server_does(sites, tmp_path):
    config = {"preset": "own-images", "data.source": str(sites), "out": str(tmp_path / "run")}
    config |= {"data.image-size": 28, "device": "cpu"}
    grid, context = (
        InlineGrid(fedsap_app.client_app, simulated_nodes(3)),
        Context(1, 0, {}, RecordDict(), config),
    )
    grid.run_config = config
    with grid.running(), fedsap_app.open_run(grid, context) as run:
        stock.FedAvg().start(grid, initial_arrays(context), run.settings.num_rounds)
    assert len(Classifier(tmp_path / "run/clients/a").classes) == 4
