"""Deciding, without unpacking it to disk, whether a site may run the bundle that a server sent."""

import io
import tomllib
import zipfile
from dataclasses import dataclass

from fedsap_app.common.code import CLIENT_APP, SERVER_APP, digest_of, installed_code
from fedsap_app.common.errors import InputError
from fedsap_app.common.files import PACKAGE, shipped

MAX_BYTES = 100 * 10**6
PROJECT = "pyproject.toml"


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
        """Whether all that a site would run of it is the FedSAP that is installed here."""
        installed = {f"{PACKAGE.name}/{name}": code for name, code in installed_code().items()}
        installed[CLIENT_APP] = shipped(CLIENT_APP).read_bytes()
        sent = {k: code for k, code in self.files.items() if k.endswith(".py") and k != SERVER_APP}
        return self.client_app == "client_app:app" and digest_of(sent) == digest_of(installed)
