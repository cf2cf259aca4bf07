"""Flower's own loop and wrappers, in place of our driver."""

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, Strategy

from fedsap_app import Classifier, FedAvg, FedSAP, load_settings
from fedsap_app.federation.engines.grids import simulated_nodes
from fedsap_app.federation.messages import Task, arrays_of, to_tensors, unpack
from fedsap_app.results.folder import RunFolder
from tests.support import SMALL, FaultyGrid, checkpoint, models, same, small_run


@pytest.mark.parametrize("overrides", [{}, {"participation": 0.5, "eval-every": 2}], ids=str)
def test_flowers_loop_gives_our_drivers_bank(tmp_path, overrides):
    ours = small_run(tmp_path / "ours", overrides)
    strategy = FedSAP(load_settings(None, SMALL | overrides), tmp_path / "flower")
    with FaultyGrid(simulated_nodes(4)).running() as grid:
        result = Strategy.start(strategy, grid, ArrayRecord(), num_rounds=3)
    bank = {name: checkpoint(ours.folder)[name] for name in ("prototypes", "present")}
    assert bank["prototypes"].any()
    assert same(to_tensors(result.arrays), bank)
    assert same(models(tmp_path / "flower"), models(ours.folder))
    assert Classifier(tmp_path / "flower/clients/0").classes == ours.summary["classes"]
    for row in RunFolder(ours.folder).read_metrics():
        scores = result.evaluate_metrics_clientapp[row["round"]]
        assert scores.get("accuracy/head") == row.get("accuracy", {}).get("head")


def test_configure_train_works_on_its_own(tmp_path):
    strategy = FedSAP(load_settings(None, SMALL | {"fedsap.ramp": "constant"}), tmp_path / "run")
    with FaultyGrid(simulated_nodes(4)).running() as grid:
        messages = strategy.configure_train(1, ArrayRecord(), ConfigRecord(), grid)
    assert {message.metadata.dst_node_id for message in messages} == set(grid.nodes)
    assert unpack(messages[0], Task).loss_weights == {"alignment": 1, "separation": 0.1}
    assert arrays_of(messages[0])["prototypes"].shape == (10, 50)


def test_a_flower_wrapper_changes_what_is_aggregated(tmp_path):
    strategy = FedAvg(load_settings(None, SMALL | {"model.name": "cnn"}), tmp_path / "run")
    clipping = DifferentialPrivacyServerSideFixedClipping(strategy, 0.0, 0.01, 4)
    with FaultyGrid(simulated_nodes(4)).running() as grid:
        first = strategy.enrol(grid)
        last = clipping.start(grid, first, num_rounds=2).arrays
    before, after = to_tensors(first), to_tensors(last)
    moved = torch.cat([(after[name] - before[name]).flatten() for name in before]).norm()
    assert 0 < moved <= 2 * 0.01


def test_a_bad_reply_is_left_out_under_flowers_loop_too(tmp_path, caplog):
    def spoil(grid, site, server_round, message):
        if (site, server_round) == ("1", 1):
            reply = grid.deliver(message)
            del arrays_of(reply)["counts"]
            return [reply]

    strategy = FedSAP(load_settings(None, SMALL), tmp_path / "run")
    with FaultyGrid(simulated_nodes(4), spoil).running() as grid:
        result = Strategy.start(strategy, grid, ArrayRecord(), num_rounds=1)
    assert "Left 1 out" in caplog.text
    assert set(strategy.progress.snapshots) == {"0", "2", "3"}
    assert np.isfinite(result.arrays["prototypes"].numpy()).all()
