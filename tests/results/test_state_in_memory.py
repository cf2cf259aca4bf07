"""`checkpoint-seconds`: clients' state in memory, and a resume that is still exact."""

import pytest

import fedsap_app
from fedsap_app import RunError
from fedsap_app.federation.client import restored
from fedsap_app.results.folder import RunFolder
from tests.support import SMALL, checkpoint, models, same, small_run


@pytest.mark.parametrize("method", ["fedsap", "ditto", "moon"])
def test_a_run_that_dies_between_checkpoints_resumes_exactly(tmp_path, method):
    settings = {"method": method, "rounds": 6, "checkpoint-seconds": 1000}
    plain = small_run(tmp_path / "plain", settings | {"checkpoint-seconds": 0})
    run, on_disk = RunFolder(tmp_path / "held"), []

    def die(number, row):
        on_disk.append(len(list(run.path.glob("state/*/snapshots/*"))))
        if number == 4:
            raise KeyError

    with pytest.raises(RunError, match="on_round"):
        fedsap_app.run(None, SMALL | settings, out=run.path, quiet=True, on_round=die)
    assert (on_disk, run.progress().round, restored.held) == ([0] * 4, 0, {})
    fedsap_app.resume(run.path, {"rounds": 3}, quiet=True)
    with pytest.raises(RunError, match="on_round"):
        fedsap_app.resume(run.path, {"rounds": 6}, quiet=True, on_round=die)
    assert run.progress().round == 3
    fedsap_app.resume(run.path, {"checkpoint-seconds": 0.05}, quiet=True)
    assert same(checkpoint(run.path), checkpoint(plain.folder))
    assert same(models(run.path), models(plain.folder))
    assert [row["round"] for row in run.read_metrics()] == list(range(1, 7))


def test_what_does_not_fit_in_memory_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(restored, "total_memory", lambda: 1000)
    seen = []
    count = lambda *_: seen.append(len(restored.held))  # noqa: E731
    fedsap_app.run(
        None, SMALL | {"checkpoint-seconds": 1000}, out=tmp_path / "run", quiet=True, on_round=count
    )
    assert seen == [0, 0, 0]
