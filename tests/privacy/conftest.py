import pytest

from tests.privacy.sites import default_nodes


@pytest.fixture
def nodes(sites, tmp_path):
    return default_nodes(tmp_path, "abc")
