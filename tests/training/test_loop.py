import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fedsap_app
from fedsap_app.config.keys import TrainSettings
from fedsap_app.models.network import Network
from fedsap_app.results.folder import RunFolder
from fedsap_app.training import batches
from fedsap_app.training.batches import batch_sizes
from fedsap_app.training.examples import Examples
from fedsap_app.training.loop import Losses, fit
from tests.support import FROM_SCRATCH, models, same, small_run


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("sgd", lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9, weight_decay=0.01)),
        ("adamw", lambda parameters: torch.optim.AdamW(parameters, 0.1, weight_decay=0.01)),
    ],
)
def test_the_loop_equals_plain_pytorch(name, make):
    torch.manual_seed(0)
    examples = Examples(torch.randn(12, 5), torch.arange(12) % 3)
    ours = Network(nn.Linear(5, 4), 4, 3)
    theirs = copy.deepcopy(ours)
    settings = TrainSettings(
        optimizer=name, lr=0.1, momentum=0.9, weight_decay=0.01, batch_size=4, epochs=2
    )
    torch.manual_seed(1)
    result = fit(
        ours,
        examples,
        settings,
        Losses(lambda b: {"size": b.features.square().mean()}),
        {"size": 0.3},
    )
    torch.manual_seed(1)
    optimiser = make(theirs.parameters())
    for _ in range(2):
        for rows in torch.randperm(12).split(4):
            features, logits = theirs(examples.inputs[rows])
            optimiser.zero_grad()
            (
                F.cross_entropy(logits, examples.labels[rows]) + 0.3 * features.square().mean()
            ).backward()
            optimiser.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert len(result.features) == 12  # The last epoch's only.


@pytest.mark.parametrize(
    ("count", "drop_last", "sizes"),
    [(10, False, [4, 4, 2]), (9, False, [4, 5]), (10, True, [4, 4]), (3, True, [3])],
)
def test_batch_sizes(count, drop_last, sizes):
    settings = TrainSettings(batch_size=4, drop_last=drop_last)
    assert batch_sizes(count, settings) == sizes


def test_one_image_trains_through_batch_norm_and_counts_once():
    model = Network(nn.BatchNorm1d(2), 2, 2)
    assert (
        len(fit(model, Examples(torch.ones(1, 2), torch.tensor([1])), TrainSettings()).labels) == 1
    )


def test_the_cosine_schedule_falls_by_round_and_an_extension_does_not_move_it(tmp_path):
    class Rates(fedsap_app.Local):
        class learner(fedsap_app.Learner):
            def train(self, weights):
                return super().train(weights) | {"lr": self.training().lr}

    overrides = {"method": Rates, "clients": 1, "train.lr": 0.04, "train.schedule": "cosine"}
    run = small_run(tmp_path / "run", overrides)
    constant = small_run(tmp_path / "constant", overrides | {"train.schedule": "constant"})
    assert not same(models(run.folder), models(constant.folder))
    fedsap_app.resume(run.folder, {"rounds": 4}, quiet=True)
    rates = [row["train"]["lr"] for row in RunFolder(run.folder).read_metrics()]
    assert rates == pytest.approx([0.04, 0.03, 0.01, 0.01])


@pytest.mark.parametrize("method", FROM_SCRATCH)
def test_every_method_trains_with_bf16_layers(tmp_path, monkeypatch, method):
    """Also on a processor that has to emulate it."""
    overrides = {"method": method, "clients": 1, "rounds": 2, "train.precision": "bf16"}
    overrides |= {"data.labelled": 0.5, "semi.threshold": 0, "fedtgp.server-epochs": 1}
    monkeypatch.setattr(batches, "has_bf16", lambda device: False)
    plain = RunFolder(small_run(tmp_path / "plain", overrides).folder).read_metrics()[-1]["train"]
    monkeypatch.setattr(batches, "has_bf16", lambda device: True)
    half = RunFolder(small_run(tmp_path / "half", overrides).folder).read_metrics()[-1]["train"]
    losses = [name for name in plain if name.startswith("loss/")]
    assert [half[name] for name in losses] != [plain[name] for name in losses]
    assert all(half[name] == pytest.approx(plain[name], rel=0.3, abs=0.05) for name in losses)


@pytest.mark.parametrize(("choice", "mean"), [("learn", 0.2), ("keep", 0.0)])
def test_batch_norm_keeps_its_statistics_if_asked_and_still_trains_its_weights(choice, mean):
    torch.manual_seed(0)
    network = Network(nn.BatchNorm1d(1), 1, 2)
    examples = Examples(torch.tensor([[1.0], [3.0]]), torch.tensor([0, 1]))
    fit(network, examples, TrainSettings.model_validate({"batch-norm": choice}))
    assert network.encoder.running_mean.item() == pytest.approx(mean)
    assert network.encoder.weight.item() != 1
