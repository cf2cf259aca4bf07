"""Telling how far a client is with encoding its images."""

import time
from datetime import timedelta

from fedsap_app.protocol.events import Encoding, emit

LINE_SECONDS = 10.0


class Pace:
    def __init__(self, client: str) -> None:
        self.client, self.started, self.told = client, 0.0, 0.0

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        if not done:
            self.started = self.told = now
            return
        left = timedelta(seconds=round((now - self.started) * (total - done) / done))
        detail, text = f"{self.client}: {done} of {total} images, {left} left", ""
        if now - self.told >= LINE_SECONDS:
            self.told, text = now, f"Encoding at {detail}."
        emit(Encoding(text=text, detail=detail, done=done, total=total))
