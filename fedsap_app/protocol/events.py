"""The run's log. Its lines carry a mark, by which the launcher picks them out of Flower's."""

import logging
import re
from datetime import timedelta

from fedsap_app.common.errors import FedSAPError, InputError, RunError
from fedsap_app.common.names import printable

MARK = "[fedsap] "
ROUND = re.compile(r"Round (\d+)/(\d+), (\S+) left(.*)")
FOLDER = "Run folder         "
FAILURES: dict[str, type[FedSAPError]] = {"Cannot run: ": InputError, "Stopped: ": RunError}

logger = logging.getLogger("flwr.fedsap")  # A child of Flower's, so that it reaches `flwr log`.
logger.setLevel(logging.INFO)


def say(text: str, level: int = logging.INFO) -> None:
    for line in text.split("\n"):
        logger.log(level, "%s%s", MARK, printable(line))


def warn(text: str) -> None:
    say(f"Warning: {text}", logging.WARNING)


def say_round(done: int, rounds: int, seconds_left: float, detail: str) -> None:
    say(f"Round {done}/{rounds}, {timedelta(seconds=round(seconds_left))} left{detail}")


def say_failure(error: FedSAPError) -> None:
    opening = next(words for words, kind in FAILURES.items() if isinstance(error, kind))
    say(f"{opening}{error}", logging.ERROR)
