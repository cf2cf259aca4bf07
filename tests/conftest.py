import gc
import os

# Tests run side by side, so no library's idle threads may spin. They read these when they load.
os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_NUM_THREADS="1")

import pytest
import torch

from tests.support import write_sites


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["FEDSAP_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
    torch.set_num_threads(1)


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSAP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def sites(tmp_path):
    """Three sites' class folders under tmp_path/data."""
    return write_sites(tmp_path / "data", {"a": (0, 1, 2), "b": (1, 2, 3), "c": (0, 2, 3)})


def pytest_collection_modifyitems(items):
    """Begin with the tests that wait for real servers, so that the others fill their waits."""
    items.sort(key=lambda item: item.path.parent.name != "deploy")
    gc.freeze()  # The collector need not search PyTorch's million objects again and again.
