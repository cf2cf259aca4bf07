"""What a deployed server notes of each run: where it is kept, and how far it is."""

from pathlib import Path

from pydantic import BaseModel

from fedsap_app.common.files import write_atomically
from fedsap_app.common.stored import read_stored


class RunStatus(BaseModel):
    """The ServerApp keeps this in a file, and `deploy status` adds what Flower says of the run."""

    id: str = ""
    status: str = ""
    folder: str | None = None
    round: int | None = None  # The last one completed.
    rounds: int | None = None
    stage: str | None = None
    waiting_for: list[str] = []

    @classmethod
    def read(cls, server: Path, first_attempt: int | str) -> "RunStatus | None":
        path = _path(server, first_attempt)
        return read_stored(path, cls, "Delete it.") if path.exists() else None

    @classmethod
    def all(cls, server: Path) -> list["RunStatus"]:
        found = (cls.read(server, path.stem) for path in server.glob("work/runs/[0-9]*.json"))
        return [each for each in found if each]

    def write(self, server: Path, first_attempt: int | str) -> None:
        write_atomically(_path(server, first_attempt), self.model_dump_json())


def _path(server: Path, first_attempt: int | str) -> Path:
    return server / "work" / "runs" / f"{int(first_attempt)}.json"
