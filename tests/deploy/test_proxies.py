import os

import httpx
import pytest

from fedsap_app.common.machine import proxy_variables
from fedsap_app.federation.flower.environments import applied


@pytest.mark.parametrize(
    "variables",
    [
        {"ALL_PROXY": "socks://proxy.test:1080"},
        {"https_proxy": "socks4://proxy.test:1080"},
        {"https_proxy": "proxy.test:3128", "no_proxy": "[::1], fe80::/10,10.0.0.0/8"},
    ],
    ids=str,
)
def test_variables_that_other_programs_accept_do_not_stop_flowers_client(variables):
    with applied(variables):
        with pytest.raises((ValueError, httpx.InvalidURL)):
            httpx.Client()
        with applied(proxy_variables(os.environ)):
            httpx.Client().close()


def test_the_users_exceptions_are_kept():
    found = proxy_variables({"NO_PROXY": ".hospital.test, 10.0.0.0/8"}, "127.0.0.2:1", "fl.test:1")
    assert found["no_proxy"] == ".hospital.test,10.0.0.0/8,localhost,127.0.0.1,::1,127.0.0.2"
