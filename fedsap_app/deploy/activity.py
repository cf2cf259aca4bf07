"""What a site's worker is doing: lines for its log, and a note for `deploy status`."""

from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

from pydantic import BaseModel

from fedsap_app.common.names import printable
from fedsap_app.deploy import layout

FINISHED, FAILED = "finished", "refused or failed"


class Activity(BaseModel):
    run: str = ""
    method: str = ""
    step: str = ""
    detail: str = ""
    is_working: bool = False
    encoded: int | None = None  # In percent, while the operator may be told.
    rounds_left: int = 0
    first_round: tuple[int, float] | None = None  # The first that it trained in, and when.
    round_seconds: float | None = None
    time: float = 0.0

    @classmethod
    def read(cls, folder: Path) -> "Activity":
        with suppress(OSError, ValueError):
            return cls.model_validate_json((folder / layout.ACTIVITY).read_bytes())
        return cls()

    def __str__(self) -> str:
        step = (
            self.step
            if self.is_working or self.step in (FINISHED, FAILED)
            else f"waiting for the server, after {self.step}"
        )
        left = self.rounds_left * (self.round_seconds or 0)
        detail = (
            self.detail
            or f"the rounds will take about {timedelta(seconds=round(left))} more" * bool(left)
        )
        return f"{step}; {detail}" if detail else step


def log_line(text: str) -> None:
    for line in text.split("\n"):
        print(f"{datetime.now().astimezone():%F %T}  {printable(line)}", flush=True)
