"""The rules by which a simulation chooses how to run."""

import pytest

import fedsap_app
from fedsap_app.federation.engines import api
from fedsap_app.federation.server import speed
from fedsap_app.federation.server.speed import SpeedPlan
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.results.folder import RunFolder
from fedsap_app.results.progress import Profile
from tests.support import models, same, small_run


@pytest.mark.parametrize(
    ("preset", "overrides", "side", "images", "megabytes", "device", "cores", "expected"),
    [
        ("digits", {}, 8, 48, 0.05, "cpu", 2, SpeedPlan(1, 0, False)),
        ("mnist", {}, 28, 300, 0.1, "cpu", 2, SpeedPlan(10, 0, False)),
        ("mnist", {}, 28, 300, 0.1, "cpu", 4, SpeedPlan(5, 0, False)),
        ("mnist", {}, 28, 300, 0.1, "cpu", 16, SpeedPlan(1, 0, False)),
        ("mnist", {}, 64 + 1, 300, 0.1, "cpu", 2, SpeedPlan(1, 0, False)),
        ("mnist", {"together": 1}, 28, 300, 0.1, "cpu", 2, SpeedPlan(1, 0, False)),
        ("mnist", {"together": 5, "train.batch-norm": "keep"}, 28, 300, 0.1, "cpu", 2, SpeedPlan()),
        ("yardstick", {}, 28, 300, 2.3, "cpu", 2, SpeedPlan(1, 30, True)),
        ("yardstick", {"participation": 0.5}, 28, 300, 2.3, "cpu", 2, SpeedPlan(1, 30, False)),
        ("yardstick", {}, 28, 300, 2.3, "cuda", 16, SpeedPlan(20, 30, True)),
        ("yardstick", {"deadline": 9}, 28, 300, 2.3, "cuda", 16, SpeedPlan(1, 0, False)),
        ("cifar10", {}, 32, 300, 45, "cpu", 2, SpeedPlan(1, 180, True)),
        ("cifar10", {}, 32, 300, 90, "cpu", 2, SpeedPlan(1, 360, False)),
        ("cifar10", {"checkpoint-seconds": 99}, 32, 300, 45, "cpu", 2, SpeedPlan(1, 99, True)),
        ("cifar10", {}, 32, 300, 45, "cuda", 16, SpeedPlan(1, 180, True)),
    ],
)
def test_the_choice(
    monkeypatch, preset, overrides, side, images, megabytes, device, cores, expected
):
    monkeypatch.setattr(speed, "total_memory", lambda: 16 * 10**9)
    monkeypatch.setattr(speed, "count_gpus", lambda: 1)
    client = Profile(
        name="0",
        simulated=True,
        classes={},
        counts={},
        train_images=images,
        blueprint=Blueprint(name="any", shape=(side, side, 1), mean=(0,), std=(1,)),
        feature_dim=1,
        model_bytes=int(megabytes * 1e6),
        device=device,
    )
    settings = fedsap_app.load_settings(preset, overrides)
    assert SpeedPlan.choose(settings, [client] * 20, is_stackable=True, stacks=cores) == expected


def test_with_threads_set_the_stacks_do_not_depend_on_the_cores(tmp_path, monkeypatch):
    def together(cores, threads):
        monkeypatch.setattr(api, "count_cores", lambda: cores)
        overrides = {"clients": 8, "train.batch-size": 4, "rounds": 1, "threads": threads}
        run = small_run(tmp_path / f"{cores}-{threads}", overrides)
        return RunFolder(run.folder).settings().together

    assert [together(64, 1), together(1, 1), together(64, None)] == [4, 4, 1]


def test_stacks_that_were_chosen_give_the_same_numbers_under_ray_and_after_a_resume(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(api, "count_cores", lambda: 2)
    overrides = {"clients": 8, "data.spread": 1, "train.batch-size": 4, "fedsap.end": 3}
    overrides |= {"fedsap.start": 0, "eval-every": 3}
    first = small_run(tmp_path / "first", overrides | {"rounds": 1})
    assert RunFolder(first.folder).settings().together == 4
    monkeypatch.setattr(api, "count_cores", lambda: 64)
    fedsap_app.resume(first.folder, {"rounds": 3}, quiet=True)
    held = {"engine": "ray", "workers": 2, "together": 4, "checkpoint-seconds": 1000}
    assert same(models(small_run(tmp_path / "ray", overrides | held).folder), models(first.folder))
