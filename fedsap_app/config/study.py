"""What a preset or file may say under `compare`: the defaults of that command's options."""

from pydantic import Field, PositiveInt

from fedsap_app.config.section import Names, Section


class Study(Section):
    methods: Names = ()
    seeds: PositiveInt = 3
    vary: dict[str, Names] = Field(default_factory=dict)
    tune: dict[str, Names] = Field(default_factory=dict)
    trials: list[dict[str, str]] = Field(default_factory=list)  # Candidates that are no grid.
    rule: str = "head"
