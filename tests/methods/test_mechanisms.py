"""Each method does what it is for, and stops doing so when its own mechanism is switched off."""

from functools import cache

import pytest
import torch
import torch.nn.functional as F

from fedsap_app.config.registry import METHODS, load_method
from fedsap_app.results.folder import RunFolder
from tests.support import FROZEN, checkpoint, models, small_run

BASE = {"clients": 3, "rounds": 4, "eval-every": 4, "data.shots": 24, "train.lr": 0.03}
BASE |= {"data.common-per-class": 20}
BASE |= {"data.ways": 5, "label-free.crop": 0.7, "label-free.fine-tune-epochs": 0}
# Each loss term, at a weight that makes it count in so short a run.
TERMS = [
    ("fedsap", "alignment", 20),
    ("fedsap", "separation", 1),
    ("fedproto", "alignment", 10),
    ("fedtgp", "alignment", 10),
    ("fedpac", "alignment", 10),
    ("fedprox", "proximal", 5),
    ("ditto", "proximal", 5),
    ("moon", "contrast", 10),
    ("fedmps", "deep", 1),
    ("fedmps", "shallow", 10),
    ("fedmps", "soft_labels", 100),
    ("fedalignuniform", "view_alignment", 5),
    ("fedalignuniform", "uniformity", 1),
    ("ssd", "scaling", 30),
    ("ssd", "distillation", 1),
    ("feddecorr", "decorrelation", 1),
    ("fedsimclr", "view_contrast", 1),
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @cache
    def of(method, *changes):
        return small_run(tmp_path_factory.mktemp("run"), BASE | {"method": method} | dict(changes))

    return of


@pytest.mark.parametrize(("method", "term", "weight"), TERMS)
def test_a_loss_term_falls_only_where_it_has_weight(run, method, term, weight):
    def after(weight):
        class Weighed(load_method(method)):
            def loss_weights(self, server_round):
                weights = super().loss_weights(server_round)
                assert weights[term] > 0 or server_round == 1  # The method itself uses the term.
                return weights | {term: weight}

        last = RunFolder(run(Weighed, ("fedtgp.server-epochs", 5)).folder).read_metrics()[-1]
        return last["train"][f"loss/{term}"]

    with_it, without = after(weight), after(1e-12)
    assert with_it < without - 0.03 * abs(without)


def test_the_curriculum_spares_early_training_a_strong_alignment(run):
    def cross_entropy(ramp):
        folder = run("fedsap", ("fedsap.alignment", 50), ("fedsap.start", 3), ("fedsap.ramp", ramp))
        return RunFolder(folder.folder).read_metrics()[2]["train"]["loss/cross_entropy"]

    assert cross_entropy("linear") < 0.7 * cross_entropy("constant")


def test_local_learns_its_own_classes_and_no_others(run):
    summary = run("local").summary
    assert summary["accuracy"]["head"] > 0.8
    assert summary["bytes_total"] == {"up": 0, "down": 0}
    held = {name for client in summary["per_client"].values() for name in client["class_counts"]}
    assert summary["accuracy"]["all_classes"] <= 5 / len(held)


@pytest.mark.parametrize(
    ("method", "extra"), [("fedavg", {"rounds": 8}), ("fedlda", FROZEN | {"rounds": 1})]
)
def test_pooling_teaches_classes_that_a_client_lacks(run, method, extra):
    summary = run(method, *extra.items(), ("alone", True)).summary
    assert summary["accuracy"]["all_classes"] > summary["alone"]["accuracy"]["all_classes"] + 0.1


@pytest.mark.parametrize("method", ["fedavg-ft", "fedper", "fedrep", "fedcmd"])
def test_what_is_personal_beats_the_one_global_model(run, method):
    assert (
        run(method).summary["accuracy"]["head"] > run("fedavg").summary["accuracy"]["head"] + 0.05
    )


def test_fedreps_head_is_trained_before_its_encoder(run):
    def first_loss(method):
        return RunFolder(run(method).folder).read_metrics()[0]["train"]["loss/cross_entropy"]

    assert first_loss("fedrep") < 0.95 * first_loss("fedper")


def test_fednhs_head_moves_towards_the_class_means(run):
    def accuracy(inertia):
        overrides = {"fednh.inertia": inertia, "train.lr": 1e-9}  # Only the server learns.
        return run("fednh", *overrides.items()).summary["accuracy"]["head"]

    assert accuracy(0) > accuracy(1) + 0.3


def test_fedtgps_server_pushes_the_prototypes_apart(run):
    def closest(epochs):
        state = checkpoint(run("fedtgp", ("fedtgp.server-epochs", epochs), ("rounds", 1)).folder)
        return F.pdist(state["prototypes"][state["present"]]).min()

    assert closest(100) > 1.2 * closest(1)


def test_fedpac_gives_each_client_its_own_blend_of_heads(run):
    saved = models(run("fedpac").folder)
    assert not torch.equal(saved["0/network/head.weight"], saved["1/network/head.weight"])
    assert run("fedpac").summary["accuracy"]["head"] > run("fedavg").summary["accuracy"]["head"]


def test_no_method_lacks_such_a_test():
    others = {"local", "fedavg", "fedlda", "fedavg-ft", "fedper", "fedrep", "fedcmd", "fednh"}
    others.add("fedsap-tuned")  # In test_tuned.py.
    assert {method for method, *_ in TERMS} | others == set(METHODS)


@pytest.mark.parametrize(
    ("key", "term"),
    [
        ("fedprox.mu", "proximal"),
        ("ditto.mu", "proximal"),
        ("moon.mu", "contrast"),
        ("fedproto.alignment", "alignment"),
        ("fedpac.alignment", "alignment"),
        ("fedsap.separation", "separation"),
        ("fedmps.soft-labels", "soft_labels"),
        ("ssd.distillation", "distillation"),
        ("feddecorr.beta", "decorrelation"),
    ],
)
def test_a_terms_weight_is_its_setting(run, key, term):
    finished = run(key.partition(".")[0], (key, 0.37), ("rounds", 2))
    assert RunFolder(finished.folder).read_metrics()[-1]["loss_weights"][term] == 0.37
