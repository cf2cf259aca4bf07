"""A damaged file is named or rebuilt, and never gives an answer."""

import json
import os
import shutil
import sqlite3

import pytest

import fedsap_app
from fedsap_app import Classifier, InputError
from fedsap_app.data.cache import BlobCache, cache_entries, prune_cache
from tests.commands import cli
from tests.support import checkpoint, same, small_run


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return small_run(tmp_path_factory.mktemp("run"), {"clients": 2})


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original.folder, tmp_path / "run")


def zero_second_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def test_a_damaged_or_foreign_model_gives_no_answer(run):
    model = run / "clients/0"
    zero_second_half(model / "model.safetensors")
    with pytest.raises(InputError, match=r"model\.safetensors has changed"):
        Classifier(model)
    shutil.copy(run / "clients/1/model.safetensors", model)
    with pytest.raises(InputError, match="another run's"):
        Classifier(model)
    card = json.loads((model / "model.json").read_text())
    (model / "model.json").write_text(json.dumps(card | {"classes": card["classes"][::-1]}))
    with pytest.raises(InputError, match="was edited"):
        Classifier(model)
    for later in "checksums", "rendering", "unknown_beyond":  # As the first release stored it.
        del card[later]
    (model / "model.json").write_text(json.dumps(card))
    assert len(Classifier(model).classes) == 10
    (model / "model.json").write_text(json.dumps(card | {"classes": ["a", "b"]}))
    with pytest.raises(InputError, match="another run's"):
        Classifier(model)


@pytest.mark.parametrize(
    "pattern",
    [
        "checkpoint.safetensors",
        "state/0/snapshots/3-*",
        "state/0/share.json",
        "state/0/blueprint.json",
        "state/clients.json",
    ],
)
def test_a_resume_names_the_damaged_file(run, pattern):
    (path,) = run.glob(pattern)
    zero_second_half(path)
    with pytest.raises(InputError, match=f"{path.name} is damaged"):
        fedsap_app.resume(run, ["rounds=4"], quiet=True)


@pytest.mark.parametrize("content", ["{not json\n", "[1]\n", '{"round": 1}\n'])
@pytest.mark.parametrize("name", ["metrics.jsonl", "summary.json"])
def test_a_report_names_the_damaged_file(run, name, content):
    (run / name).write_text(content)
    with pytest.raises(InputError, match=f"{name} is damaged"):
        fedsap_app.write_report(run)


def test_lost_metrics_do_not_change_the_bytes(original, run):
    (run / "metrics.jsonl").unlink()
    assert (
        fedsap_app.resume(run, quiet=True).summary["bytes_total"] == original.summary["bytes_total"]
    )


def test_a_resume_refuses_an_edited_config(run):
    text = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(text.replace("lr: 0.01", "lr: 0.5"))
    with pytest.raises(InputError, match=r"was edited: the run had train\.lr=0\.01"):
        fedsap_app.resume(run, quiet=True)
    (run / "config.yaml").write_text(text.replace("rounds: 3", "rounds: 4"))
    assert fedsap_app.resume(run, quiet=True).summary["rounds"] == 4


def test_a_damaged_cache_is_rebuilt(cold_cache, sites, tmp_path):
    for name, source in ("arrays", {}), ("files", {"data.source": sites, "data.partition": "auto"}):
        settings = source | {"clients": 2, "rounds": 1}
        expected = checkpoint(small_run(tmp_path / name, settings).folder)
        for path in [*cold_cache.glob("*.sqlite"), *cold_cache.glob("arrays/*.npy")]:
            zero_second_half(path)
        assert same(expected, checkpoint(small_run(tmp_path / f"{name}-again", settings).folder))


def test_a_changed_entry_counts_as_missing_and_so_does_one_without_a_checksum(cold_cache):
    cache = BlobCache("features-x")
    cache.store({"changed": b"ab", "whole": b"cd"})
    with sqlite3.connect(cache.path) as database:
        database.execute("UPDATE shelf SET value = ? WHERE key = 'changed'", (b"aa",))
        database.execute("INSERT INTO shelf VALUES ('older', ?)", (b"ef",))
    assert dict(cache.find(["changed", "whole", "older"])) == {"whole": b"cd"}


def test_the_cache_is_bounded_oldest_first_and_only_its_own_files_go(cold_cache, monkeypatch):
    for age, name in enumerate(["features-old", "features-newer", "mine"]):
        BlobCache(name).store({"key": bytes(10**6)})
        os.utime(BlobCache(name).path, (age, age))
    monkeypatch.setenv("FEDSAP_CACHE_GB", "0.0015")
    fedsap_app.inspect()
    kept = {entry.files[0].stem for entry in cache_entries()}
    assert kept == {"digits", "checked-copy-sets", "features-newer"}
    assert "features-newer" in cli("cache").stdout
    assert prune_cache(0, spare_seconds=600) > 10**6
    assert cli("cache", "prune").returncode == 0
    assert [path.name for path in cold_cache.rglob("*.*")] == ["mine.sqlite"]
