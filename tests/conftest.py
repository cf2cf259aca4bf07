import os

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
    """Start the tests that run real servers first, so that the workers finish together."""
    slow = [
        item
        for item in items
        if item.path.name
        in (
            "test_engines.py",
            "test_live.py",
            "test_life.py",
            "test_guards.py",
            "test_extending.py",
        )
    ]
    quick = [item for item in items if item not in slow]
    half = len(quick) // 2
    items[:] = [*slow[:4], *quick[:half], *slow[4:], *quick[half:]]
