"""A researcher's own method, written with the public names alone."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import fedsap_app
from fedsap_app import FedAvg, FedProto, FedSAP, InputError, Method, Rejected, load_settings
from fedsap_app.config.registry import METHODS, Traits, load_method
from fedsap_app.federation.engines.grids import simulated_nodes
from fedsap_app.results.folder import RunFolder
from tests.commands import cli
from tests.support import ROOT, SMALL, FaultyGrid, checkpoint, models, needs, same, small_run

TINY = {"clients": 2, "rounds": 2, "data.shots": 8, "data.common-per-class": 2}
# Away from the defaults, so that a subclass that lost its options or traits would show.
CHANGED = {"data.labelled": 0.5, "semi.threshold": 0, "fedtgp.server-epochs": 3, "moon.mu": 3}
CHANGED |= {"fedproto.alignment": 10, "fedproto.sphere": True, "fedsap.scale": 8, "ssd.factor": 2}


@pytest.mark.parametrize("method", METHODS)
def test_an_empty_subclass_gives_the_same_weights(tmp_path, method):
    class Mine(load_method(method)):
        name = "renamed"

    overrides = TINY | CHANGED | needs(method) | ({"rounds": None} if Mine.closed_form else {})
    ours = small_run(tmp_path / "ours", overrides | {"method": method})
    mine = small_run(tmp_path / "mine", overrides | {"method": Mine})
    assert same(models(mine.folder), models(ours.folder))
    assert mine.summary["method"].endswith(".Mine")
    assert all(mine.summary[key] == ours.summary[key] for key in ("rounds", "alone", "findings"))


def test_a_subclass_is_recorded_as_itself_and_no_other_method_resumes_it(tmp_path):
    class Mine(FedSAP):
        def loss_weights(self, server_round):
            return {"alignment": 7, "separation": 0}

    settings = load_settings(None, SMALL | TINY)
    with FaultyGrid(simulated_nodes(2)).running() as grid:
        Mine(settings, tmp_path / "mine").start(grid)
        FedSAP(settings, tmp_path / "ours").start(grid)
        for method, folder in (FedSAP, "mine"), (Mine, "ours"):
            with pytest.raises(InputError, match="cannot continue it"):
                method(settings, tmp_path / folder, resume=True).start(grid, num_rounds=3)
    resumed = fedsap_app.resume(tmp_path / "mine", {"rounds": 3}, quiet=True)
    assert RunFolder(resumed.folder).read_metrics()[-1]["loss_weights"]["alignment"] == 7


def test_a_subclass_resumes_a_stored_run_that_bears_its_parents_name(tmp_path):
    class Mine(FedSAP):
        pass

    stored = RunFolder(shutil.copytree(ROOT / "tests" / "stored" / "format-1", tmp_path / "run"))
    with FaultyGrid(simulated_nodes(2)).running() as grid:
        with pytest.raises(InputError, match="trained by fedsap"):
            FedProto(stored.settings(), stored.path, resume=True).start(grid)
        Mine(stored.settings(), stored.path, resume=True).start(grid, num_rounds=4)
    assert stored.settings().method.endswith(".Mine")


class Margin(FedProto):
    class Options(FedProto.Options):
        margin: float = 0.5
        use_flag: bool = True

    class learner(FedProto.learner):
        def train(self, weights):
            own = {"margin": self.options.margin, "flag": self.options.use_flag}
            own[f"count/{self.client}"] = self.round
            return super().train(weights) | own

    def loss_weights(self, server_round):
        return {"alignment": self.options.alignment * self.options.margin}


def test_typed_options_the_round_and_the_client_reach_both_sides(tmp_path):
    changes = {"custom.margin": "2", "custom.use-flag": "false", "fedproto.alignment": 10}
    run = small_run(tmp_path / "run", TINY | {"method": Margin} | changes)
    resumed = fedsap_app.resume(run.folder, {"rounds": 3}, quiet=True)
    for row in RunFolder(resumed.folder).read_metrics():
        assert row["loss_weights"] == {"alignment": 20}
        assert (row["train"]["margin"], row["train"]["flag"]) == (2, 0)
        assert row["train"]["count/0"] == row["train"]["count/1"] == row["round"]


class Redefining(FedProto):
    class Options(FedProto.Options):
        alignment: float = 3


class Unweighted(FedProto):
    class learner(FedProto.learner):
        def losses(self, batch):
            return {"size": batch.features.square().mean()}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (
            {"method": Margin, "custom.margn": 1},
            "no setting custom.margn. Did you mean custom.margin",
        ),
        ({"method": Margin, "custom.margin": "wide"}, "custom.margin=wide is not valid"),
        ({"method": Redefining}, "Set fedproto.alignment"),
        ({"method": Unweighted}, "'size' has no weight.*loss_weights"),
        ({"method": dict}, "Derive it from fedsap_app.Method"),
    ],
)
def test_a_mistake_in_a_plug_in_is_explained(tmp_path, overrides, expected):
    with pytest.raises(InputError, match=expected):
        small_run(tmp_path / "run", TINY | overrides)


def test_a_train_of_ones_own_still_fills_the_bank(tmp_path):
    class Mine(FedSAP):
        class learner(FedSAP.learner):
            def train(self, weights):
                optimizer = torch.optim.Adam(self.network.train().parameters(), self.training().lr)
                for images, labels in self.batches():
                    loss = F.cross_entropy(self.network(images)[1], labels)
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                return {"loss/cross_entropy": loss}

    run = small_run(tmp_path / "run", {"method": Mine, "together": 4, "rounds": 4})
    assert not Traits.of(Mine).stackable
    assert "loss/alignment" not in RunFolder(run.folder).read_metrics()[-1]["train"]
    assert run.summary["accuracy"]["prototype"] > 0.8


def test_our_learner_serves_a_server_side_of_ones_own(tmp_path):
    class Mine(Method):
        learner = FedProto.learner

        def initial_state(self):
            return fedsap_app.Bank.empty(self.num_classes, self.feature_dim).tensors()

        def loss_weights(self, server_round):
            return {"alignment": float(self.settings.custom["weight"])}

        def upload_template(self):
            counts = torch.zeros(self.num_classes, dtype=torch.int64)
            return {"prototypes": self.state["prototypes"], "counts": counts}

        def check_upload(self, update):
            if update.client.name == "2":
                raise Rejected("it is the last")

        def aggregate(self, state, updates):
            held = [(u.tensors["counts"] > 0, u.tensors["prototypes"]) for u in updates]
            reports = [(own.nonzero().flatten(), means[own]) for own, means in held]
            return fedsap_app.pool(reports, self.num_classes).tensors()

    run = small_run(tmp_path / "run", {"method": Mine, "custom.weight": 1, "deadline": 60})
    assert RunFolder(run.folder).read_metrics()[0]["left_out"] == {"2": "it is the last"}
    assert checkpoint(run.folder)["present"].any()


def test_only_an_unchanged_client_side_inherits_stacking():
    class Server(FedAvg):
        def conclude(self, state):
            return {}

    class Personal(FedAvg):
        def personal(self, state, client):
            return {}

    assert [Traits.of(each).stackable for each in (Server, Personal, Margin)] == [
        True,
        False,
        False,
    ]


class Median(FedSAP):
    def pooled(self, reports):
        return fedsap_app.pool(reports.each(), self.num_classes, "median")


@pytest.mark.parametrize("hook", ["pooled", "aggregate", "size_of", "personal", "aggregate_train"])
def test_a_hook_that_may_tell_senders_apart_is_refused_under_secure_sums(tmp_path, hook):
    def as_it_was(self, *arguments):
        return getattr(FedSAP, hook)(self, *arguments)

    mine = type("Mine", (FedSAP,), {hook: as_it_was})
    with pytest.raises(InputError, match=r"needs each site's upload by itself.*summable = True"):
        small_run(tmp_path / "run", TINY | {"method": mine, "privacy.secure-sum": True})
    assert Traits.of(type("Declared", (mine,), {"summable": True})).summable
    assert Traits.of(Margin).summable


def test_a_bank_of_ones_own_is_used_and_not_summed_by_default(tmp_path):
    more = TINY | {"clients": 6, "data.ways": 8}
    mine = small_run(tmp_path / "mine", more | {"method": Median})
    ours = small_run(tmp_path / "ours", more | {"fedsap.bank": "median"})
    mean = small_run(tmp_path / "mean", more)
    assert same(models(mine.folder), models(ours.folder))
    assert not same(models(mine.folder), models(mean.folder))
    assert not RunFolder(mine.folder).settings().can_sum_securely(Traits.of(Median))


def test_a_comparison_gives_each_class_its_own_options(tmp_path):
    class Plain(FedSAP):
        class Options(FedSAP.Options):
            pass

    options = {"methods": [Margin, Plain], "seeds": 1, "out": tmp_path / "study", "quiet": True}
    settings = TINY | {"rounds": 1, "device": "cpu"}
    with pytest.raises(InputError, match=r"None of the methods has the setting custom\.margn"):
        fedsap_app.compare(None, settings | {"custom.margn": 1}, **options)
    study = fedsap_app.compare(None, settings, vary={"method.margin": ["1", "3"]}, **options)
    runs = [RunFolder(path) for path in study.glob("runs/*")]
    weights = [run.read_metrics()[0]["loss_weights"].get("alignment", -1) for run in runs]
    assert sorted(weights) == [-1, 1, 1, 3]  # Local, Plain, and Margin twice.


SCRIPT = """
import fedsap_app

class Mine(fedsap_app.FedSAP):
    pass

fedsap_app.run(None, {"method": Mine, "clients": 2, "rounds": 1, "report": False}, out="run")
"""


def test_a_class_in_a_script_runs_and_says_how_to_resume(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "runs inline" in done.stdout
    assert json.loads((tmp_path / "run/summary.json").read_text())["method"] == "__main__:Mine"
    resumed = cli("resume", tmp_path / "run", "rounds=2")
    assert resumed.returncode == 2
    assert "defined in a script or notebook" in resumed.stderr
