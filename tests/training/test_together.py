import pytest

from fedsap_app import RunError
from fedsap_app.config.methods import METHODS
from fedsap_app.engines import together
from fedsap_app.runs.folder import RunFolder
from tests.support import close, models, same, small_run

SEMI = {"data.labelled": 0.5, "semi.start": 0, "semi.threshold": 0.6}


@pytest.fixture
def groups(monkeypatch):
    """The size of each group that was trained as one network."""
    sizes, real = [], together.train_together

    def counting(learners, *rest):
        sizes.append(len(learners))
        return real(learners, *rest)

    monkeypatch.setattr(together, "train_together", counting)
    return sizes


@pytest.mark.parametrize(
    "overrides",
    [
        *({"method": method} for method, info in METHODS.items() if info.stackable),
        {"model.name": "cnn", "train.epochs": 2},
        {"model.name": "lenet", "train.augment": "flip-shift", "train.batch-size": 10},
        {"model.name": "cnn-wide,cnn-bn", "train.weight-decay": 0.01, "alone": True},
        {"data.spread": 1, "clients": 8, "participation": 0.75, "fedsap.sphere": True},
        {"train.batch-size": 1, "data.shots": 3},
        SEMI,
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


def test_divergence_in_a_stack_is_reported(tmp_path):
    with pytest.raises(RunError, match=r"lower train\.lr"):
        small_run(tmp_path / "run", {"together": 4, "train.lr": 1e30})
