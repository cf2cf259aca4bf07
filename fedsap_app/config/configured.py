"""How a method and its learner come by their options."""

import inspect
from functools import cached_property
from typing import Any, ClassVar

from fedsap_app.config.schema import Kind, Settings
from fedsap_app.config.section import MethodOptions


class Configured:
    """A subclass sets `Options`, or annotates `options` with that class, which also types it."""

    Options: ClassVar[type[MethodOptions]] = MethodOptions
    settings: Settings
    part_rounds = 0  # How many of the first rounds go to learning part prototypes.

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        declared = inspect.get_annotations(cls).get("options")
        if isinstance(declared, type) and issubclass(declared, MethodOptions):
            cls.Options = declared

    @cached_property
    def options(self) -> Any:
        return self.options_of(self.Options)

    @property
    def tuning_rounds(self) -> range:
        """With `model.rank`: the rounds in which adapters are trained, alone or federated."""
        return range(self.part_rounds + 2, self.settings.num_rounds - 1)

    def options_of(self, kind: type[Kind]) -> Kind:
        """For a group that several methods share."""
        return self.settings.options(kind)
