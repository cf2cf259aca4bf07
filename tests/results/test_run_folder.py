import gc
import json
import shutil

import psutil
import pytest
from flwr.app import Array

import fedsap_app
from fedsap_app import InputError, RunError
from fedsap_app.common.machine import collect_garbage_rarely
from fedsap_app.data import pixels
from fedsap_app.federation.client import restored
from fedsap_app.federation.engines.grids import simulated_nodes
from fedsap_app.results import folder
from fedsap_app.results.folder import RunFolder
from tests.support import ROOT, FaultyGrid, models, same, small_run


@pytest.fixture
def run(tmp_path):
    return small_run(tmp_path / "run", {"clients": 2})


def test_the_summary_and_the_stored_config(run, tmp_path):
    summary = run.summary
    assert (summary["format"], summary["method"], summary["rounds"], summary["clients"]) == (
        1,
        "fedsap",
        3,
        2,
    )
    assert (
        set(summary["accuracy"])
        == set(summary["validation"])
        == {"head", "prototype", "all_classes"}
    )
    # Two clients, each with 10 × 50 floats, 10 counts and two array headers.
    assert summary["bytes_per_round"]["up"] == 2 * (2000 + 80 + 2 * 128)
    tested = sum(row["images"] for row in summary["per_class"]["head"].values())
    assert tested == sum(client["test_images"] for client in summary["per_client"].values())
    again = fedsap_app.run(run.folder / "config.yaml", out=tmp_path / "again", quiet=True)
    assert same(models(run.folder), models(again.folder))


def test_a_run_folder_is_never_overwritten(run):
    before = (run.folder / "summary.json").read_bytes()
    with pytest.raises(InputError, match="never overwritten"):
        small_run(run.folder)
    assert (run.folder / "summary.json").read_bytes() == before


@pytest.mark.parametrize(
    ("change", "expected"), [("train.lr=1", "can change only"), ("rounds=2", "rounds=3 or more")]
)
def test_a_resume_refuses_to_rewrite_the_past(run, change, expected):
    with pytest.raises(InputError, match=expected):
        fedsap_app.resume(run.folder, [change])


def test_a_running_job_keeps_a_resume_out(run, monkeypatch):
    monkeypatch.setattr(folder, "LOCK_SECONDS", 0)
    with RunFolder(run.folder).locked(), pytest.raises(InputError, match="in use"):
        fedsap_app.resume(run.folder)


def test_a_missing_snapshot_is_an_error_and_never_a_fresh_start(run):
    shutil.rmtree(run.folder / "state" / "1" / "snapshots")
    with pytest.raises(RunError, match=r"Client 1 .* snapshot .* is missing"):
        fedsap_app.resume(run.folder, ["rounds=4"], quiet=True)


def test_a_moved_run_with_a_torn_log_and_no_cache_resumes(run, tmp_path, cold_cache):
    with (run.folder / "metrics.jsonl").open("a") as file:
        file.write('{"round": 4, "sec')
    moved = run.folder.rename(tmp_path / "moved")
    assert fedsap_app.resume(moved, ["rounds=4"], quiet=True).summary["rounds"] == 4
    rounds = [line.partition(",")[0] for line in RunFolder(moved).read_scores()]
    assert rounds == sorted(rounds)
    assert rounds.count("1") == rounds.count("3") == 2 * 3 * 2  # Clients, measures and rules.
    assert len(list(moved.glob("state/0/snapshots/*"))) == 1


def test_a_newer_format_is_refused(run):
    card = run.folder / "clients" / "0" / "model.json"
    card.write_text(json.dumps(json.loads(card.read_text()) | {"format": 2}))
    with pytest.raises(InputError, match="Upgrade"):
        fedsap_app.Classifier(card.parent)


def test_a_stored_run_of_format_1_resumes_and_predicts(tmp_path):
    stored = shutil.copytree(ROOT / "tests" / "stored" / "format-1", tmp_path / "run")
    reported = RunFolder(stored).read_summary()
    assert fedsap_app.Classifier(stored / "clients" / "0").classes == reported["classes"]
    with pytest.raises(InputError, match="cannot reject"):
        fedsap_app.Classifier(stored / "clients" / "0").predict(stored, reject=True)
    assert fedsap_app.resume(stored, quiet=True).summary["accuracy"] == reported["accuracy"]
    assert fedsap_app.Classifier(stored / "clients" / "0").threshold > 0
    assert fedsap_app.resume(stored, ["rounds=4"], quiet=True).summary["rounds"] == 4


def test_images_are_decoded_once_even_across_fresh_processes(
    sites, tmp_path, cold_cache, monkeypatch
):
    decoded, decode = [], pixels.decode_frames
    monkeypatch.setattr(
        pixels,
        "decode_frames",
        lambda path, *rest: decoded.append(path) or decode(path, *rest),
    )
    forget = lambda *_: restored.data.clear()  # noqa: E731
    overrides = {"data.source": sites, "data.partition": "natural", "rounds": 2, "alone": False}
    FaultyGrid(simulated_nodes(3), forget).serve(tmp_path / "run", overrides)
    assert len(set(decoded[:270])) == 270
    # At the end, the held-out ones are read once more, for what `drift` compares with.
    assert len(decoded[270:]) == len(set(decoded[270:])) < 270 * 0.4


def test_a_command_frees_the_messages_of_past_rounds(tmp_path):
    arrays = {}

    def count(grid, site, server_round, message):
        grid.log.clear()
        if server_round % 10 == 0:
            arrays[server_round] = sum(type(each) is Array for each in gc.get_objects())

    collect_garbage_rarely()
    overrides = {"rounds": 40, "method": "fedavg", "data.shots": 2, "eval-every": 40}
    FaultyGrid(simulated_nodes(2), count).serve(tmp_path / "run", overrides)
    assert arrays[40] - arrays[10] < 240  # Each round makes 48.


def test_memory_is_flat_over_fifty_rounds(tmp_path):
    used = {}

    def measure(grid, site, server_round, message):
        grid.log.clear()
        if server_round in (10, 50):
            gc.collect()
            used[server_round] = psutil.Process().memory_info().rss

    overrides = {
        "rounds": 50,
        "method": "fedavg",
        "model.name": "cnn-wide",
        "data.shots": 2,
        "eval-every": 50,
    }
    FaultyGrid(simulated_nodes(2), measure).serve(tmp_path / "run", overrides)
    assert used[50] - used[10] < 50e6  # Keeping each upload would add 186 MB.


def test_a_site_that_is_added_during_enrolment_takes_nobodys_place(sites, tmp_path):
    def interrupt(grid, site, server_round, message):
        if site == "1":
            raise KeyboardInterrupt

    settings = {"data.source": sites, "data.partition": "natural", "clients": 3, "rounds": 1}
    with pytest.raises(KeyboardInterrupt):
        FaultyGrid(simulated_nodes(3), interrupt).serve(tmp_path / "run", settings)
    shutil.copytree(sites / "a", sites / "aa")
    FaultyGrid(simulated_nodes(3)).serve(tmp_path / "run", settings, resume=True)
    for name in "abc":
        rows = (tmp_path / "run/clients" / name / "images.csv").read_text().splitlines()[1:]
        assert rows and all(row.startswith(f"{sites / name}/") for row in rows)
