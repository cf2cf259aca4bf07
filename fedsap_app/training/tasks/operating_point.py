"""Where a site has set one class's threshold, and on what evidence."""

from typing import Literal

from pydantic import BaseModel, Field


class OperatingPoint(BaseModel):
    threshold: float | None = Field(ge=0, le=1)  # None without any case to set it from.
    source: Literal["own", "pooled"]
    cases: float = Field(ge=0, le=1e9)  # The held-out groups that it rests on.
    needed: int = Field(ge=0, le=10**12)  # How many would support it.
