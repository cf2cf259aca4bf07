"""What a run tells whoever started it. People read an event's text, and programs its fields."""

import json
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

from pydantic import BaseModel

from fedsap_app.common.names import printable

MARK, EVENT_MARK = "[fedsap] ", "[fedsap-event] "

logger = logging.getLogger("flwr.fedsap")  # A child of Flower's, so that it reaches `flwr log`.
LINE_SECONDS = 10.0


logger.setLevel(logging.INFO)


class Event(BaseModel):
    text: str = ""
    level: int = logging.INFO


class FolderNamed(Event):
    folder: str


class RoundDone(Event):
    round: int
    rounds: int
    detail: str


class RoundScored(Event):
    """A round's line of `metrics.jsonl` is complete. Its numbers, under names like `bytes/up`."""

    round: int
    metrics: dict[str, float]

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> "RoundScored":
        flat: dict[str, Any] = {}
        for group, values in row.items():
            is_group = isinstance(values, dict)
            flat |= {f"{group}/{k}": v for k, v in values.items()} if is_group else {group: values}
        metrics = {name: value for name, value in flat.items() if isinstance(value, int | float)}
        return cls(round=row["round"], metrics=metrics)


class Working(Event):
    """How far a long step is. Only some have a text, so that a log stays short."""

    step: str
    detail: str
    done: int
    total: int


class Waiting(Event):
    """Sent whenever the real sites that the run waits for change. It has no text."""

    stage: str
    sites: list[str]


class FilePart(Event):
    """Carries some bytes of a file, for `fedsap deploy fetch`. It has no text."""

    name: str
    base64: str
    parts: int


class Finished(Event):
    pass


class Failed(Event):
    bad_input: bool


Listener = Callable[[Event], None]
OnRound = Callable[[int, dict[str, float]], object]
_KINDS = {kind.__name__: kind for kind in Event.__subclasses__()}
# Flower and Ray each put a word before a line.
_EVENT_LINE = re.compile(rf"(?:INFO *: +|\(_Worker pid=[^)]*\) )?{re.escape(EVENT_MARK)}(\w+) (.*)")


def log_text(event: Event) -> None:
    for line in event.text.split("\n") if event.text else ():
        logger.log(event.level, "%s%s", MARK, printable(line))


def log_text_and_fields(event: Event) -> None:
    """Log an event's text, and also its fields.

    For a launcher in another process, whose only line to the server is Flower's log.
    """
    log_text(event)
    logger.info("%s", as_line(event))


def as_line(event: Event) -> str:
    return f"{EVENT_MARK}{type(event).__name__} {json.dumps(event.model_dump())}"


def print_event(event: Event) -> None:
    sys.stdout.write(f"\n{as_line(event)}\n")
    sys.stdout.flush()


def from_line(line: str) -> Event | None:
    found = _EVENT_LINE.fullmatch(line)
    return _KINDS.get(found[1], Event).model_validate_json(found[2]) if found else None


_listener: ContextVar[Listener] = ContextVar("listener", default=log_text)


@contextmanager
def sending_events_to(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def emit(event: Event) -> None:
    _listener.get()(event)


def say(text: str, level: int = logging.INFO) -> None:
    emit(Event(text=text, level=level))


def warn(text: str) -> None:
    say(f"Warning: {text}", logging.WARNING)


class ProgressMeter:
    """Reports how far a long step is. Call it with 0 when the step begins."""

    def __init__(self, step: str, things: str, place: str = "") -> None:
        self.step = step
        self.things = things
        self.place = place
        self.started = self.told = time.monotonic()

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        if not done:
            self.started = self.told = now
            return
        left = timedelta(seconds=round((now - self.started) * (total - done) / done))
        detail = f"{done} of {total} {self.things}, {left} left"
        if self.place:
            detail = f"{self.place}: {detail}"
        text = ""
        if now - self.told >= LINE_SECONDS:
            self.told, text = now, f"{self.step}{' at' if self.place else ':'} {detail}."
        emit(Working(text=text, step=self.step, detail=detail, done=done, total=total))
