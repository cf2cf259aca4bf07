"""What a preset or file may say under `compare`: the defaults of that command's options."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveInt

from fedsap_app.config.section import Names, Section


def _null_as_text(values: Any) -> Any:
    return ["null" if v is None else v for v in values] if isinstance(values, list) else values


Values = Annotated[Names, BeforeValidator(_null_as_text)]


class Study(Section):
    methods: Names = ()
    seeds: PositiveInt = 3
    vary: dict[str, Values] = Field(default_factory=dict)
    tune: dict[str, Values] = Field(default_factory=dict)
    trials: list[dict[str, str]] = Field(default_factory=list)  # Candidates that are no grid.
    rule: str = "head"
