import weakref

import pytest
import torch
from torch import nn

import fedsap_app
from fedsap_app import RunError
from fedsap_app.config.registry import METHODS, traits_of
from fedsap_app.federation.client import handling
from fedsap_app.federation.engines.grids import InlineGrid
from fedsap_app.results.folder import RunFolder
from fedsap_app.training import step
from fedsap_app.training import together as training
from fedsap_app.training.together import Stack, schedule
from tests.support import SMALL, close, models, same, small_run

SEMI = {"data.labelled": 0.5, "semi.start": 0, "semi.threshold": 0.6}
UNEQUAL = {"data.partition": "dirichlet", "data.alpha": 1, "data.classes": "0,1,2"}


@pytest.fixture
def groups(monkeypatch):
    """The size of each group that was trained as one network."""
    sizes, real = [], handling.train_together

    def counting(learners, *rest):
        sizes.append(len(learners))
        return real(learners, *rest)

    monkeypatch.setattr(handling, "train_together", counting)
    return sizes


@pytest.mark.parametrize(
    "overrides",
    [
        *({"method": method} for method in METHODS if traits_of(method).stackable),
        {"model.name": "cnn", "train.epochs": 2},
        {"model.name": "lenet", "train.augment": "flip-shift", "train.batch-size": 10},
        {"model.name": "cnn-wide,cnn-bn", "train.weight-decay": 0.01, "alone": True},
        {"data.spread": 1, "clients": 8, "participation": 0.75, "fedsap.sphere": True},
        {"train.batch-size": 1, "data.shots": 3},
        {"train.optimizer": "adamw", "train.lr": 1e-4, "train.schedule": "cosine"},
        SEMI,
        UNEQUAL | SEMI | {"model.name": "cnn", "train.epochs": 2, "train.lr": 0.001},
        UNEQUAL | {"train.optimizer": "adamw", "train.lr": 1e-4, "train.epochs": 2},
    ],
    ids=str,
)
def test_clients_trained_together_end_as_they_would_alone(tmp_path, groups, overrides):
    overrides = {"rounds": 2, "train.lr": 0.003, "fedtgp.server-epochs": 2} | overrides
    apart = small_run(tmp_path / "apart", overrides)
    assert not groups
    joined = small_run(tmp_path / "together", overrides | {"together": 4})
    assert len(groups) >= 2
    assert close(models(apart.folder), models(joined.folder), 1e-3)
    ours, theirs = (RunFolder(r.folder).read_metrics()[-1]["train"] for r in (joined, apart))
    times = {name: 0 for name in theirs if name.endswith("seconds")}
    assert ours | times == pytest.approx(theirs | times, rel=1e-2, abs=1e-4)


@pytest.mark.parametrize(
    "overrides",
    [
        {"method": "fedprox"},
        {"model.name": "resnet18", "data.shots": 3, "data.common-per-class": 1},
    ],
    ids=str,
)
def test_what_cannot_be_stacked_trains_one_by_one(tmp_path, groups, overrides):
    overrides |= {"rounds": 1, "clients": 2}
    joined = small_run(tmp_path / "together", overrides | {"together": 2})
    assert not groups
    assert same(models(joined.folder), models(small_run(tmp_path / "apart", overrides).folder))


def test_unequal_clients_share_the_steps_that_they_have_alike():
    """Three steps of the first, two and a short one of the next two, and one of the last."""
    assert schedule([[8, 8, 8], [8, 8, 3], [8, 8, 3], [8]]) == [
        (range(4), range(1)),
        (range(3), range(1, 2)),
        (range(1), range(2, 3)),
        (range(1, 3), range(2, 3)),
    ]
    assert schedule([[8, 8, 5]] * 2) == [(range(2), range(3))]


def test_a_stack_that_gives_other_numbers_is_given_up(tmp_path, groups, monkeypatch, capsys):
    forward = Stack.__call__
    monkeypatch.setattr(Stack, "__call__", lambda stack, images: forward(stack, images.flip(0)))
    monkeypatch.setattr(training, "_checked", set())
    try:
        run = fedsap_app.run(None, SMALL | {"together": 4}, out=tmp_path / "run")
    finally:
        step.given_up.clear()
    assert capsys.readouterr().out.count("training clients together failed a check") == 1
    assert not groups and same(models(run.folder), models(small_run(tmp_path / "apart").folder))


def test_divergence_in_a_stack_is_reported(tmp_path):
    with pytest.raises(RunError, match=r"lower train\.lr"):
        small_run(tmp_path / "run", {"together": 4, "train.lr": 1e30})


def reflecting(shape, features):
    return nn.Sequential(nn.Conv2d(1, 4, 3, padding=1, padding_mode="reflect"), nn.Flatten())


def one_relu_twice(shape, features):
    relu = nn.ReLU()
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), relu, nn.Linear(16, 16), relu)


def without_bias(shape, features):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16, bias=False))


@pytest.mark.parametrize("model", [reflecting, one_relu_twice, without_bias])
def test_a_users_model_trains_as_it_is_and_the_log_says_so(tmp_path, capsys, model):
    overrides = {"model.name": model, "clients": 2, "rounds": 2}
    joined = fedsap_app.run(None, SMALL | overrides | {"together": 2}, out=tmp_path / "together")
    assert "cannot train together" in capsys.readouterr().out
    assert same(models(joined.folder), models(small_run(tmp_path / "apart", overrides).folder))


def test_a_stack_that_does_not_fit_is_freed_before_its_clients_train_alone(tmp_path, monkeypatch):
    held, alive, deliver = [], [], InlineGrid.deliver

    def too_large(*arguments):
        activations = torch.zeros(10)
        held.append(weakref.ref(activations))
        raise torch.OutOfMemoryError("CUDA out of memory")

    def watching(grid, message):
        alive.extend(reference() is not None for reference in held)
        return deliver(grid, message)

    monkeypatch.setattr(handling, "train_together", too_large)
    monkeypatch.setattr(InlineGrid, "deliver", watching)
    run = small_run(tmp_path / "run", {"together": 4})
    assert alive and not any(alive)
    assert same(models(run.folder), models(small_run(tmp_path / "apart").folder))
