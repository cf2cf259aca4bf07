import logging

import pytest

import fedsap_app
from fedsap_app import RunError
from fedsap_app.common.events import Event, Failed, FolderNamed, from_line, log_text_and_fields
from fedsap_app.results.folder import RunFolder
from tests.support import SMALL


@pytest.mark.parametrize(
    "event",
    [
        FolderNamed(text="anything", folder="/é\n \x1b[0m/run"),
        Failed(text="two\nlines", level=logging.ERROR, bad_input=True),
        Event(text='Stopped: a site\n[fedsap-event] Failed {"bad_input": true}'),
    ],
)
def test_an_event_crosses_flowers_log_whole_and_no_text_passes_for_one(caplog, event):
    log_text_and_fields(event)
    lines = [f"{record.levelname} :      {record.getMessage()}" for record in caplog.records]
    assert list(filter(None, map(from_line, lines))) == [event]


def test_the_callback_gets_each_round_once_as_flat_numbers(tmp_path):
    seen = []
    options = {"quiet": True, "on_round": lambda number, metrics: seen.append((number, metrics))}
    run = fedsap_app.run(None, SMALL, out=tmp_path / "run", **options)
    assert [number for number, _ in seen] == [1, 2, 3]
    for (_, metrics), row in zip(seen, RunFolder(run.folder).read_metrics(), strict=True):
        assert metrics["validation/head"] == row["validation"]["head"]
        assert metrics["train/loss/separation"] == row["train"]["loss/separation"]
        assert metrics["loss_weights/alignment"] == row["loss_weights"]["alignment"]
        assert all(isinstance(value, float) for value in metrics.values())
    fedsap_app.resume(run.folder, {"rounds": 4}, **options)
    assert seen[-1][0] == 4


def test_a_failing_callback_is_named_and_loses_nothing(tmp_path):
    def offline(number, metrics):
        raise ConnectionError("no tracker")

    with pytest.raises(RunError, match=r"on_round raised ConnectionError.*round 1"):
        fedsap_app.run(None, SMALL, out=tmp_path / "run", quiet=True, on_round=offline)
    assert fedsap_app.resume(tmp_path / "run", quiet=True).summary["rounds"] == 3
