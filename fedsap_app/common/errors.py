"""Failures that are reported as a message and an exit status, never as a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class FedSAPError(Exception):
    """A failure whose text names the cause and the remedy."""

    exit_status = 1


class RunError(FedSAPError):
    """The run started and could not finish."""


class InputError(FedSAPError):
    """The settings or the data cannot be used."""

    exit_status = 2


class PublicError(InputError):
    """A site's refusal whose text depends on no image, so that the server may always read it."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Name the valid choice nearest to `word`, or list the choices when none is near."""
    options = list(choices)
    if near := get_close_matches(word.lower(), options, n=1):
        return f"Did you mean {near[0]}?"
    return f"Choose from: {listing(options, most=40)}."


def listing(items: Iterable[str], most: int = 12) -> str:
    """Join names with commas, counting those past `most`."""
    names = list(items)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def counted(number: int, noun: str) -> str:
    """Return `1 core` or `2 cores`."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
