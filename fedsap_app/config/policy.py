"""What a site's owner allows. It stands in `site.yaml`, and no setting of a run loosens it."""

from fnmatch import fnmatchcase
from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from fedsap_app.common.errors import PublicError, listing, suggest
from fedsap_app.config.plugins import is_import_path
from fedsap_app.config.registry import METHODS, Traits
from fedsap_app.config.schema import ARCHITECTURES, Settings
from fedsap_app.config.section import Names, Section, spelt

PRESET_ENCODERS = ("hf/facebook/dinov2-small", "timm/resnet18.a1_in1k")
Digest = Annotated[str, spelt("policy.bundles", "[0-9a-f]{64}", "what `fedsap deploy hash` prints")]


class Refusal(PublicError):
    def __init__(self, rule: str, why: str) -> None:
        super().__init__(f"its policy refuses the run, by the rule {rule} in its site.yaml: {why}")


class Policy(Section):
    bundles: tuple[Digest, ...] = ()
    methods: Names = ("*",)  # A pattern never matches a plug-in, which must be named in full.
    models: Names = (*ARCHITECTURES, *PRESET_ENCODERS)
    weights: bool = False
    share_minimum: PositiveInt = 3
    secure_sum: bool = False
    smallest_cohort: int = Field(2, ge=2)
    retries: NonNegativeInt = 2
    epsilon: PositiveFloat | None = None
    delta: float = Field(1e-5, ge=1e-15, le=0.01)
    budget: PositiveFloat | None = None
    colluders: NonNegativeInt = 0

    @model_validator(mode="after")
    def _methods_exist(self) -> Self:
        for name in self.methods:
            if not (is_import_path(name) or any(fnmatchcase(known, name) for known in METHODS)):
                raise ValueError(f"policy.methods: no method is {name!r}. {suggest(name, METHODS)}")
        return self

    @property
    def total_epsilon(self) -> float | None:
        return self.budget or self.epsilon

    def check_names(self, settings: Settings, model: str) -> None:
        """Before anything that the settings name is imported or downloaded."""
        for rule, name in ("methods", settings.method), ("models", model):
            allowed = getattr(self, rule)
            by_pattern = not is_import_path(name) and any(fnmatchcase(name, p) for p in allowed)
            if not (name in allowed or by_pattern):
                raise Refusal(rule, f"{name} is not among {listing(allowed) or 'none'}.")

    def check_run(self, settings: Settings, traits: Traits) -> None:
        privacy, minimum = settings.privacy, settings.data.share_minimum
        if traits.shares_weights and not self.weights:
            raise Refusal("weights", f"method={settings.method} would send weights.")
        if minimum < self.share_minimum:
            raise Refusal("share-minimum", f"set data.share-minimum={self.share_minimum} or more.")
        if self.secure_sum and not privacy.secure_sum:
            raise Refusal("secure-sum", "set privacy.secure-sum=true.")
        if most := self.epsilon or self.budget:
            if privacy.epsilon is None or privacy.epsilon > most:
                rule = "epsilon" if self.epsilon else "budget"
                raise Refusal(rule, f"set privacy.epsilon={most:g} or less.")
            if privacy.delta > self.delta:
                raise Refusal("delta", f"set privacy.delta={self.delta:g} or less.")
