"""`server_app.py` and `client_app.py`, which lie beside the package, or in it once installed."""

from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any

from fedsap_app.common.files import shipped

SERVER_APP, CLIENT_APP = ENTRY_FILES = "server_app.py", "client_app.py"


@cache
def load_app(name: str) -> Any:
    """The `app` of that file. It is found by its path, since any project may have such a module."""
    spec = spec_from_file_location(name.removesuffix(".py"), shipped(name))
    assert spec and spec.loader
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.app
