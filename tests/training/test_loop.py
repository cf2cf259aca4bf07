import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fedsap_app.config.schema import TrainSettings
from fedsap_app.models.network import Network
from fedsap_app.training.descent import batch_sizes
from fedsap_app.training.examples import Examples
from fedsap_app.training.loop import fit


def test_the_loop_equals_plain_pytorch():
    torch.manual_seed(0)
    examples = Examples(torch.randn(12, 5), torch.arange(12) % 3)
    ours = Network(nn.Linear(5, 4), 4, 3)
    theirs = copy.deepcopy(ours)
    settings = TrainSettings(lr=0.1, momentum=0.9, weight_decay=0.01, batch_size=4, epochs=2)
    torch.manual_seed(1)
    result = fit(
        ours, examples, settings, lambda b: {"size": b.features.square().mean()}, {"size": 0.3}
    )
    torch.manual_seed(1)
    optimiser = torch.optim.SGD(theirs.parameters(), 0.1, 0.9, weight_decay=0.01)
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
