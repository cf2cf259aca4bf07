"""The checkpoint is written during the next round, so a crash can fall before or after it."""

import errno
import shutil
import threading
from contextlib import closing

import pytest
import torch

import fedsap_app
from fedsap_app import RunError
from fedsap_app.common import files
from fedsap_app.common.tensors import load_tensors
from fedsap_app.federation.engines.grids import simulated_nodes
from fedsap_app.federation.server import driver
from fedsap_app.results.folder import RunFolder
from fedsap_app.results.progress import Progress
from tests.support import FaultyGrid, models, same

RUN = {"rounds": 4, "engine": "inline"}


def test_a_crash_while_the_checkpoint_lags_a_round_loses_nothing_else(tmp_path, monkeypatch):
    third_round_done, save = threading.Event(), driver.save_tensors

    def slow_disk(path, state, progress):
        if Progress.model_validate_json(progress).round == 2:
            assert third_round_done.wait(60), "the round waited for the checkpoint"
        save(path, state, progress=progress)

    def copy_at_the_end_of_round_3(grid, site, server_round, message):
        if (site, server_round) == ("1", 3):
            reply = grid.deliver(message)
            shutil.copytree(tmp_path / "run", tmp_path / "crashed")
            third_round_done.set()
            return [reply]

    with monkeypatch.context() as patch:
        patch.setattr(driver, "save_tensors", slow_disk)
        out = FaultyGrid(simulated_nodes(2), copy_at_the_end_of_round_3).serve(
            tmp_path / "run", RUN
        )
    assert RunFolder(tmp_path / "crashed").progress().round == 1
    resumed = fedsap_app.resume(tmp_path / "crashed", quiet=True)
    assert same(models(resumed.folder), models(out))
    assert [row["round"] for row in RunFolder(resumed.folder).read_metrics()] == [1, 2, 3, 4]


def test_snapshots_reach_the_disk_before_the_checkpoint_that_names_them(tmp_path, monkeypatch):
    flushed, flush, save, checked = set(), driver.flush, driver.save_tensors, []

    def saving(path, state, progress):
        save(path, state, progress=progress)
        checked.extend(
            name in flushed for name in RunFolder(path.parent).progress().snapshots.values()
        )

    monkeypatch.setattr(driver, "flush", lambda path: (flush(path), flushed.add(path.stem)))
    monkeypatch.setattr(driver, "save_tensors", saving)
    FaultyGrid(simulated_nodes(12)).serve(tmp_path / "run", RUN | {"participation": 0.5})
    assert len(checked) > 24
    assert all(checked)


def test_a_failed_checkpoint_stops_the_run(tmp_path, monkeypatch):
    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(driver, "flush", full)
        with pytest.raises(RunError, match="No space left"):
            FaultyGrid(simulated_nodes(2)).serve(tmp_path / "run", RUN)
    assert fedsap_app.resume(tmp_path / "run", quiet=True).summary["rounds"] == 4


def test_a_checkpoint_is_written_and_checked_with_one_format_number(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "FORMAT", 2)
    folder = RunFolder(tmp_path)
    with closing(driver.Checkpoints(folder)) as writer:
        writer.save(Progress(experiment="a", method="local"), {"x": torch.ones(1)})
    assert (folder.progress().experiment, list(load_tensors(folder.checkpoint))) == ("a", ["x"])
    monkeypatch.undo()
    with pytest.raises(fedsap_app.InputError, match="has format 2"):
        folder.progress()
