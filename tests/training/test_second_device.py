"""The GPU's path through the code, on a stand-in that refuses what CUDA refuses."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from fedsap_app.config.registry import METHODS
from fedsap_app.results.folder import RunFolder
from tests.support import close, models, needs, small_run, write_class

TINY = {
    "clients": 2,
    "rounds": 2,
    "data.shots": 8,
    "together": 1,
    "train.batch-size": 4,
    "data.common-per-class": 2,
    "eval-every": 2,
}
TINY |= {"fedtgp.server-epochs": 1, "label-free.fine-tune-epochs": 1, "label-free.probe-epochs": 1}


def install():
    from tests.training import second_device

    second_device.install()


def run_there(out, overrides):
    """The models, the paths that were given up, and for each replay whether it was safe."""
    from fedsap_app.training import step
    from tests.training import second_device

    second_device.replays.clear()
    run = small_run(out, overrides | {"device": "auto"})
    assert {each.device for each in RunFolder(out).progress().members.values()} == {"second"}
    return models(run.folder), set(step.given_up), list(second_device.replays)


@pytest.fixture(scope="module")
def run():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), install) as process:
        yield lambda *arguments: process.submit(run_there, *arguments).result()


def test_every_method_runs_and_no_graph_is_destroyed_beside_one_in_use(run, tmp_path):
    for method in METHODS:
        _, given_up, replays = run(tmp_path / method, TINY | {"method": method} | needs(method))
        assert not given_up, method
        assert all(replays), method
        assert replays or method not in ("fedsap", "fedavg", "fedsap-tuned"), method


def test_overlapping_parts_of_a_stack_and_a_stream_train_as_plain_steps_do(run, tmp_path):
    for site, count in {"a": 35, "b": 28, "c": 12}.items():
        for split, digit in [
            (split, digit) for split in ("train", "val", "test") for digit in (0, 1)
        ]:
            size = (count + digit) // 2 if split == "train" else 2
            start = 20 * "abc".index(site) + 60 * ["train", "val", "test"].index(split)
            write_class(tmp_path / "data" / site / split / str(digit), digit, size, start)
    settings = {"data.source": tmp_path / "data", "data.partition": "natural", "clients": 3}
    settings |= {"train.batch-size": 8, "train.epochs": 5, "rounds": 3, "data.image-size": 8}
    settings |= {"together": 3, "train.lr": 0.001}
    plain = run(tmp_path / "plain", settings | {"train.graphs": False})[0]
    for name, more in {"stack": {}, "stream": {"data.resident-gb": 1e-9}}.items():
        replayed, given_up, replays = run(tmp_path / name, settings | more)
        assert (len(replays) > 50, given_up) == (True, set())
        assert close(replayed, plain, 1e-3)
