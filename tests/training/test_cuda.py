"""The CUDA path. These tests need a GPU, and neither Ray nor a download."""

import numpy as np
import pytest
import torch

import fedsap_app
from fedsap_app.common.tensors import moved
from fedsap_app.results.folder import RunFolder
from fedsap_app.training.devices import choose_device
from fedsap_app.training.step import SGD, given_up
from tests.support import FROM_SCRATCH, close, digits, models, small_run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SHORT = {"rounds": 2, "clients": 2, "data.shots": 12, "train.augment": "shift", "device": "auto"}
SEMI = {"data.labelled": 0.5, "data.shots": 24, "semi.start": 0, "semi.threshold": 0}


@pytest.fixture(autouse=True)
def no_fast_path_fails_its_check():
    given_up.clear()
    yield
    assert not given_up


def test_float32_is_not_rounded_to_tensor_float():
    images, kernel = torch.randn(8, 64, 16, 16), torch.randn(64, 64, 3, 3)
    device = choose_device("cuda")
    found = torch.conv2d(images.to(device), kernel.to(device)).cpu()
    assert (found - torch.conv2d(images, kernel)).norm() < 2e-5 * found.norm()


@pytest.mark.parametrize("method", FROM_SCRATCH)
def test_every_method_learns(tmp_path, method):
    overrides = {"method": method, "rounds": 8, "data.shots": 40, "train.lr": 0.03, "eval-every": 8}
    run = small_run(tmp_path / "run", overrides | {"device": "auto"})
    assert RunFolder(run.folder).progress().members["0"].device == "cuda"
    assert run.summary["accuracy"]["head"] > 0.6


@pytest.mark.parametrize("method", FROM_SCRATCH)
def test_graphs_and_plain_steps_agree_with_the_cpu(tmp_path, method):
    overrides = SHORT | {"method": method, "train.lr": 0.001}
    on_cpu = small_run(tmp_path / "cpu", overrides | {"device": "cpu"}).folder
    for graphs in False, True:
        run = small_run(
            tmp_path / str(graphs), overrides | {"train.graphs": graphs, "together": 1}
        ).folder
        ours, theirs = (RunFolder(f).read_metrics()[-1]["train"] for f in (run, on_cpu))
        for name in (name for name in theirs if name.startswith(("loss/", "count/"))):
            assert ours[name] == pytest.approx(theirs[name], rel=0.01, abs=1e-3), name
        encoders = [{k: v for k, v in models(f).items() if "encoder" in k} for f in (run, on_cpu)]
        assert close(*encoders, 3e-3)


@pytest.mark.parametrize("extra", [{}, SEMI], ids=["labelled", "semi"])
def test_clients_trained_together_agree_with_the_cpu(tmp_path, extra):
    on_cpu = small_run(tmp_path / "cpu", SHORT | extra | {"device": "cpu"})
    together = small_run(
        tmp_path / "together", SHORT | extra | {"together": 2, "train.graphs": True}
    )
    assert close(models(together.folder), models(on_cpu.folder), 3e-3)


@pytest.mark.parametrize("method", FROM_SCRATCH)
def test_no_step_waits_for_the_gpu(tmp_path, monkeypatch, method):
    """From a client's first weight update to its last, anything that waits is an error."""
    update, updates = SGD.step, []

    def forbid(*arguments):
        updates.append(update(*arguments))
        torch.cuda.set_sync_debug_mode("error")

    def allow(*arguments):
        torch.cuda.set_sync_debug_mode("default")
        return moved(*arguments)

    monkeypatch.setattr(SGD, "step", forbid)
    monkeypatch.setattr("fedsap_app.training.loop.moved", allow)
    try:
        small_run(
            tmp_path / "run",
            SHORT | SEMI | {"method": method, "train.graphs": False, "together": 1},
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(updates) > 10


@pytest.mark.parametrize(
    "overrides",
    [
        {"train.precision": "bf16"},
        {"train.precision": "bf16", "together": 4, "train.graphs": True},
        {"train.precision": "bf16", "model.name": "resnet18", "train.lr": 0.01},
        {"model.name": "cnn", "together": 4, "rounds": 15},
    ],
    ids=str,
)
def test_the_options_learn(tmp_path, overrides):
    base = {"rounds": 8, "data.shots": 40, "train.lr": 0.03, "eval-every": 20, "device": "cuda"}
    assert small_run(tmp_path / "run", base | overrides).summary["accuracy"]["head"] > 0.6


def test_memory_is_flat_and_a_saved_model_predicts_alike_on_both_devices(tmp_path):
    small_run(tmp_path / "run", SHORT | {"rounds": 3, "train.graphs": True})
    reserved = torch.cuda.memory_reserved()
    fedsap_app.resume(tmp_path / "run", {"rounds": 50}, quiet=True)
    assert torch.cuda.memory_reserved() < reserved + 30e6
    on_gpu, on_cpu = (
        fedsap_app.Classifier(tmp_path / "run/clients/0", device=d).probabilities(digits()[0][:20])
        for d in ("cuda", "cpu")
    )
    np.testing.assert_allclose(on_gpu, on_cpu, atol=0.02)
