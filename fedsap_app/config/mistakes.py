"""Saying what is wrong with a setting, and what to write instead."""

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from fedsap_app.common.errors import suggest


def explain(error: ValidationError, prefix: str = "") -> str:
    return "\n".join(_explain_one(each, prefix) for each in error.errors())


def _explain_one(error: ErrorDetails, prefix: str) -> str:
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    key = prefix + ".".join(part for part in error["loc"] if isinstance(part, str))
    if error["type"] == "missing":
        return f"{key} is missing. Add it."
    if error["input"] is None:
        return f"{key} is empty. Give it a value, or remove it."
    if error["type"] == "extra_forbidden":
        return f"Unknown setting {key!r}. Remove it."
    if error["type"] == "literal_error":
        choices = error["ctx"]["expected"].split("'")[1::2]
        return f"Unknown {key} {error['input']!r}. {suggest(str(error['input']), choices)}"
    return f"{key}={error['input']} is not valid: {error['msg'].replace('Input', 'it', 1)}."
