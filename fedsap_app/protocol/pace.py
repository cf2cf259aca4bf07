"""Telling how far a long step is, and how long the rest will take."""

import time
from datetime import timedelta

from fedsap_app.protocol.events import Working, emit

LINE_SECONDS = 10.0


class Pace:
    """Call it with 0 when the step begins."""

    def __init__(self, step: str, things: str, place: str = "") -> None:
        self.step, self.things, self.place = step, things, place
        self.started = self.told = time.monotonic()

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        if not done:
            self.started = self.told = now
            return
        left = timedelta(seconds=round((now - self.started) * (total - done) / done))
        detail = (
            f"{self.place}: " * bool(self.place) + f"{done} of {total} {self.things}, {left} left"
        )
        text = ""
        if now - self.told >= LINE_SECONDS:
            self.told, text = now, f"{self.step}{' at' if self.place else ':'} {detail}."
        emit(Working(text=text, step=self.step, detail=detail, done=done, total=total))
