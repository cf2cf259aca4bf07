"""The base of every group of settings, the forms of values, and what is said of a mistake."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_core import ErrorDetails, PydanticKnownError

from fedsap_app.common.errors import suggest

LARGEST_FLOAT, LARGEST_INTEGER = 3e38, 10**15  # Beyond these, the arithmetic overflows.
NAMED = ("auto", "class", "site-class")
FIELDS = ("site", "label", "group", "split")
FIELD = re.compile(r"\{([^{}]*)\}")
MOST_WILDCARDS = 6  # In one name. More could take very long to match.


class Section(BaseModel):
    """Frozen, strict about unknown keys, and spelt with hyphens."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=lambda name: name.replace("_", "-"),
        validate_by_name=True,
        serialize_by_alias=True,
        allow_inf_nan=False,
        str_strip_whitespace=True,
    )

    @field_validator("*")
    @classmethod
    def _within_reason(cls, value: Any, info: ValidationInfo) -> Any:
        most = LARGEST_FLOAT if isinstance(value, float) else LARGEST_INTEGER
        if isinstance(value, int | float) and abs(value) > most and info.field_name != "seed":
            raise PydanticKnownError("less_than_equal", {"le": f"{most:g} in size"})
        return value


class MethodOptions(Section):
    """A method's own settings. The fields that a user's subclass adds are set as `custom.NAME`."""

    key: ClassVar[str] = ""  # The group that a built-in method's settings stand under.
    typed_custom: ClassVar[bool] = False

    def __init_subclass__(cls, key: str | None = None) -> None:
        cls.typed_custom = key is None
        if key:
            cls.key, GROUPS[key] = key, cls

    def pinned(self, rounds: int) -> Self:
        """Return these options with the defaults that depend on the run's length fixed."""
        return self


GROUPS: dict[str, type[MethodOptions]] = {}


def matches(key: str, pattern: str, advice: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"{key}={value} is not valid. Write {advice}.")
        return value

    return AfterValidator(check)


def _split_commas(value: Any) -> Any:
    if value in (None, ""):
        return ()
    return value.split(",") if isinstance(value, str) else value


def _low_then_high(value: Any) -> Any:
    with suppress(ValueError, TypeError):
        low, high = map(float, _split_commas(value))
        if -LARGEST_FLOAT < low < high < LARGEST_FLOAT:
            return low, high
    raise ValueError(f"data.window={value} is not valid. Write LOW,HIGH, such as 0,4095.")


def _numbers(value: Any) -> Any:
    return _split_commas(str(value) if isinstance(value, int) else value)


Channels = Annotated[tuple[PositiveInt, ...], Field(max_length=3), BeforeValidator(_numbers)]
Names = Annotated[tuple[str, ...], BeforeValidator(_split_commas)]
Window = Annotated[tuple[float, float], BeforeValidator(_low_then_high)]


def put_nested(values: dict[str, Any], path: Sequence[str], value: object) -> None:
    """Set `values[a][b]` for the path a, b, and make the dicts on the way."""
    *parents, leaf = path
    for parent in parents:
        values = values.setdefault(parent, {})
    values[leaf] = value


def check_layout(layout: str) -> str:
    if layout in NAMED:
        return layout
    fields = FIELD.findall(layout)
    for field in set(fields) - set(FIELDS):
        raise ValueError(f"data.layout has no field {{{field}}}. {suggest(field, FIELDS)}")
    names = layout.replace("\\", "/").strip("/").split("/")
    is_crowded = any(len(re.findall(r"[{*]", name)) > MOST_WILDCARDS for name in names)
    if not fields or is_crowded or names.count("**") > 2 or {"{", "}"} & set(FIELD.sub("", layout)):
        raise ValueError(
            f"data.layout={layout} is not valid. Write class, site-class, or a pattern such as "
            "'{site}/{label}/{group}'."
        )
    return "/".join(names).removeprefix("./")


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
