"""A GPU that PyTorch cannot use, as a mock nvidia-smi describes it."""

import os

import pytest
import torch

from fedsap_app import InputError
from fedsap_app.common.machine import Gpu, cuda_remedy
from fedsap_app.deploy.checks import check_device
from fedsap_app.training import devices
from tests.support import FaultyGrid, site_node

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
NVIDIA_SMI = """#!/bin/sh
case "$*" in
  -L) echo "GPU 0: Tesla V100" ;;
  *=name*) echo Tesla V100 ;;
  *driver_version*) echo 535.183.01 ;;
  *compute_cap*) echo 7.0 ;;
esac
"""


@pytest.fixture
def v100(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(NVIDIA_SMI)
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    devices.gpu_problem.cache_clear()
    yield
    devices.gpu_problem.cache_clear()


def test_a_card_on_which_no_kernel_runs_is_not_chosen(v100, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert devices.choose_device("auto").type == "cpu"
    with pytest.raises(InputError, match=r"Tesla V100.*Turing.*cu126"):
        devices.choose_device("cuda")


def test_a_site_that_falls_to_the_cpu_says_so_to_its_owner_and_the_operator(
    v100, sites, tmp_path, caplog
):
    finding = check_device("auto")
    assert ("Tesla V100" in finding.remedy, finding.is_fatal) == (True, False)
    grid = FaultyGrid([site_node(tmp_path, "a", device="auto")])
    grid.serve(tmp_path / "run", {"rounds": 1, "data.image-size": 8})
    assert "a trains on the CPU. PyTorch cannot use Tesla V100" in caplog.text


@pytest.mark.parametrize(
    ("driver", "capability", "build", "words"),
    [
        (535, 8.6, "13.0", "needs driver 580, not 535"),
        (580, 7.0, "13.0", "Turing"),
        (470, None, "12.6", "needs driver 525, not 470"),
        (580, 8.6, None, "CPU build"),
        (580, 7.5, "13.0", "free and healthy"),
        (570, 12.0, "13.0", "not 570. Install that."),
        (580, 12.0, "12.6", "too old for this card"),
        (470, 3.5, "13.0", "Set device=cpu"),
        (580, 6.1, "13.0", f"torch=={torch.__version__.partition('+')[0]} torchvision=="),
    ],
)
def test_the_remedy_fits_the_card_and_the_driver(driver, capability, build, words):
    assert words in cuda_remedy(Gpu("card", driver, capability), build)
