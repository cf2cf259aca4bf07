import math

import numpy as np
import pytest
import torch

import fedsap_app
from fedsap_app import InputError
from fedsap_app.federation.engines.grids import simulated_nodes
from fedsap_app.federation.messages import arrays_of
from fedsap_app.methods.fedcmd import layer_scores, likeness, plurality
from fedsap_app.results.folder import RunFolder
from tests.support import FaultyGrid, checkpoint, models, same, small_run

CMD = {"method": "fedcmd", "model.name": "lenet"}
CONVOLUTION, FC1, FC2 = "encoder.1.0.weight", "encoder.1.9.weight", "encoder.1.11.weight"


def test_layer_scores_by_hand():
    half, quarter = torch.tensor([3.0, 7]), torch.tensor([0, 0, 0, 9])  # μ = σ = ½; μ = ¼, σ = √3/4
    mostly = torch.tensor([0.0, 1, 1, 1])  # μ = ¾, σ = √3/4
    apart = math.hypot(1 / 4, 1 / 2 - 3**0.5 / 4)
    # To the inputs: 0, apart, apart. To the labels: apart, 0, ½.
    scores = layer_scores(half, quarter, [half, quarter, mostly])
    assert scores.tolist() == pytest.approx([0, 1 / 2], abs=1e-6)
    # Means alone. To the inputs: ¼, 0. To the labels: ½, ¼.
    assert float(layer_scores(half, quarter, [mostly, half], False)) == pytest.approx(0, abs=1e-6)
    assert float(layer_scores(half, quarter, [mostly, half])) == pytest.approx(2 * apart - 1 / 2)
    # A batch of one class: every distance to the labels is zero.
    assert float(layer_scores(half, torch.ones(4), [mostly, half])) == pytest.approx(apart)


@pytest.mark.parametrize(
    ("votes", "winner"), [([2, 2, 2], 1), ([3, 1, 3], 0), ([1, 1, 2], 2), ([5], 0), ([1, 1], 0)]
)
def test_ties_go_to_the_last_hidden_layer(votes, winner):
    assert plurality(torch.tensor(votes)).nonzero().flatten().tolist() == [winner]


def test_likeness_is_symmetric_and_cut_off_at_zero():
    changes = torch.tensor([[[1.0, 0], [0, 1]], [[2, 0], [3, 4]], [[-1, 0], [0, 0]]])
    expected = torch.tensor([[1, 0.9, 0], [0.9, 1, 0], [0, 0, 1]])
    torch.testing.assert_close(likeness(changes), expected)


def traffic(out, overrides, clients=4):
    """What each site received and sent, by round."""
    log = {}

    def watch(grid, site, server_round, message):
        reply = grid.deliver(message)
        log[server_round, site] = [
            {k: a.numpy() for k, a in arrays_of(each).items()} for each in (message, reply)
        ]
        return [reply]

    FaultyGrid(simulated_nodes(clients), watch).serve(out, CMD | overrides)
    return log


def test_layers_before_are_averaged_by_size_and_layers_after_are_blended(tmp_path):
    overrides = {"fedcmd.layer": "fc1", "fedcmd.selection-rounds": 1, "data.spread": 1}
    log = traffic(tmp_path / "run", overrides | {"rounds": 3, "data.ways": 6}, clients=3)
    members = RunFolder(tmp_path / "run").progress().members
    uploads, sizes = (
        [log[2, site][1] for site in members],
        [m.train_images for m in members.values()],
    )
    assert len(set(sizes)) > 1
    shares = likeness(torch.tensor(np.stack([upload[FC1] for upload in uploads]))).numpy()
    assert (shares > 0).sum() > len(shares)
    for site, own in zip(members, shares, strict=True):
        assert FC1 in log[2, site][0]
        received = log[3, site][0]
        assert not [name for name in received if name == FC1 or "running" in name]
        for name, weights in (CONVOLUTION, sizes), (FC2, own), ("head.bias", own):
            expected = np.average([upload[name] for upload in uploads], 0, weights)
            np.testing.assert_allclose(received[name], expected, atol=1e-6)
        # The personal layer is the last common one, plus this client's own changes.
        kept = log[2, site][0][FC1] + log[2, site][1][FC1] + log[3, site][1][FC1]
        np.testing.assert_allclose(
            models(tmp_path / "run")[f"{site}/network/{FC1}"], kept, atol=1e-6
        )


def test_a_client_that_has_not_trained_gets_the_plain_average(tmp_path):
    overrides = {"fedcmd.layer": "fc2", "fedcmd.selection-rounds": 0, "participation": 0.5}
    log = traffic(tmp_path / "run", overrides | {"rounds": 1})
    uploads = {site: sent for (number, site), (_, sent) in log.items() if number == 1}
    idle = next(site for site in "0123" if site not in uploads)
    mean = np.mean([upload["head.weight"] for upload in uploads.values()], 0)
    np.testing.assert_allclose(log[2, idle][0]["head.weight"], mean, atol=1e-6)
    assert FC2 in log[2, idle][0]


def test_the_vote_decides_survives_a_resume_and_is_reported(tmp_path):
    overrides = CMD | {"fedcmd.selection-rounds": 3, "rounds": 4, "report": True}
    run = small_run(tmp_path / "run", overrides)
    wins = dict.fromkeys(("fc2", "fc1", "classifier"), 0)  # In the order of the tie rule.
    for row in RunFolder(run.folder).read_metrics()[:3]:
        votes = {layer: row["train"].get(f"count/votes/{layer}", 0) for layer in wins}
        assert sum(votes.values()) == 4
        wins[max(votes, key=votes.get)] += 1
    chosen = max(wins, key=wins.get)
    assert run.summary["findings"] == {"personal_layer": chosen, "rounds_won": wins}
    page = (run.folder / "report.html").read_text()
    assert f"personal layer of fedcmd: {chosen}" in page
    assert "Votes by round" in page

    early = small_run(tmp_path / "parts", overrides | {"rounds": 2, "report": False})
    assert early.summary["findings"]["personal_layer"] is None
    parts = fedsap_app.resume(early.folder, ["rounds=4"], quiet=True)
    assert same(checkpoint(parts.folder), checkpoint(run.folder))
    assert same(models(parts.folder), models(run.folder))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"fedcmd.layer": "fc3"}, "Choose from fc1, fc2"),
        ({"fedcmd.layer": "conv1"}, "Write fc1"),
        ({"fedcmd.selection-rounds": 0}, "Set fedcmd.layer"),
    ],
)
def test_an_impossible_layer_is_explained(tmp_path, overrides, expected):
    with pytest.raises(InputError, match=expected):
        small_run(tmp_path / "run", CMD | overrides)
