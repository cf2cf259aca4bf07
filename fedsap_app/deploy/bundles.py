"""Deciding, without unpacking it to disk, whether a site may run the bundle that a server sent."""

import ast
import io
import tomllib
import zipfile
from dataclasses import dataclass

from fedsap_app.common.code import digest_of, installed_code
from fedsap_app.common.errors import InputError
from fedsap_app.common.files import PACKAGE

MAX_BYTES = 100 * 10**6
PROJECT = "pyproject.toml"
CLIENT_APPS = ("fedsap_app.client.app:app", "client_app:app")
ENTRY_POINTS = {  # Those of a checkout, which `flwr run .` sends.
    "client_app.py": "from fedsap_app.client.app import app; __all__ = ['app']",
    "server_app.py": "from fedsap_app.engines.server_app import app; __all__ = ['app']",
}


@dataclass(frozen=True)
class Bundle:
    files: dict[str, bytes]  # Without the project file, whose run config changes with each run.
    client_app: str

    @classmethod
    def read(cls, content: bytes) -> "Bundle":
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                names = archive.namelist()
                if len(set(names)) < len(names):
                    raise ValueError("it holds a name twice")
                if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                    raise ValueError("it is too large")
                files = {name: archive.read(name) for name in names if name != ".info/CONTENT"}
            app = tomllib.loads(files.pop(PROJECT).decode())["tool"]["flwr"]["app"]
            return cls(files, str(app["components"]["clientapp"]))
        except (zipfile.BadZipFile, ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"That is no Flower bundle ({error}). Make one with `flwr build`."
            ) from None

    @property
    def digest(self) -> str:
        return digest_of(self.files | {PROJECT: self.client_app.encode()})

    @property
    def is_installed(self) -> bool:
        """Whether all of its code is the FedSAP that is installed here."""
        prefix = f"{PACKAGE.name}/"
        code = {name: content for name, content in self.files.items() if name.endswith(".py")}
        package = {k.removeprefix(prefix): v for k, v in code.items() if k.startswith(prefix)}
        return (
            self.client_app in CLIENT_APPS
            and digest_of(package) == digest_of(installed_code())
            and all(_is_entry_point(k, v) for k, v in code.items() if not k.startswith(prefix))
        )


def _is_entry_point(name: str, content: bytes) -> bool:
    try:
        module = ast.parse(content)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    del module.body[: ast.get_docstring(module) is not None]
    return name in ENTRY_POINTS and ast.dump(module) == ast.dump(ast.parse(ENTRY_POINTS[name]))
