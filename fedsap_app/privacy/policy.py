"""What a site's owner allows. No setting of a run loosens it."""

import json
import math
from fnmatch import fnmatchcase
from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from fedsap_app.common.errors import PublicError, listing, suggest
from fedsap_app.config.keys import ARCHITECTURES
from fedsap_app.config.plugins import is_import_path
from fedsap_app.config.registry import METHODS, Traits
from fedsap_app.config.schema import Settings
from fedsap_app.config.section import Names, Section, matches

PRESET_ENCODERS = ("hf/facebook/dinov2-small", "timm/resnet18.a1_in1k", "timm/resnet18.tv_in1k")
ANY = "*"
WIDEST_FEATURES = 512  # A dense layer with many more outputs passes on the map that it reads.
USUAL_BUDGET = 8.0
Digest = Annotated[
    str, matches("policy.bundles", "[0-9a-f]{64}", "what `fedsap deploy hash` prints")
]
NO_CLASS = (
    "it sends only those class names that the run lists or its owner approved, and has none. Add "
    "data.classes=A,B,C."
)


class Refusal(PublicError):
    """A run breaks one of the owner's rules.

    `allowing` is the rule's value under which the run would be let through, if there is one.
    """

    def __init__(self, rule: str, why: str, allowing: str = "") -> None:
        self.rule = rule
        self.why = why
        self.allowing = allowing
        remedy = f" Change that, or have its owner set `{rule}: {allowing}` under policy."
        text = f"its policy refuses the run, by the rule {rule} in its site.yaml: {why}"
        super().__init__(text + remedy if allowing else text)

    def for_plain_node(self) -> str:
        """Word it for a SuperNode that has its policy in `--node-config`."""
        text = f"its policy refuses the run, by the rule policy.{self.rule}: {self.why}"
        if not self.allowing:
            return text
        key = f"policy.{self.rule}={self.allowing}"
        return f"{text} Change that, or have its owner add {key} to its --node-config."


class Policy(Section):
    bundles: tuple[Digest, ...] = ()
    """The hashes of other code than the installed FedSAP that may run here."""
    methods: Names = ("*",)
    """The methods that may run. A pattern never matches a plug-in, which must be named in full."""
    models: Names = (*ARCHITECTURES, *PRESET_ENCODERS)
    """The same for `model.name`. The site downloads an allowed encoder that it lacks."""
    classes: Names = ()
    """Class names that may leave, besides those that a run lists. `*` approves all."""
    weights: bool = False
    """Model weights may leave."""
    feature_maps: bool = False
    """Features that keep the layout of images may leave."""
    single_uploads: bool = False
    """The server may see this site's upload outside a secure sum."""
    whole_matrix: bool = False
    """The whole matrix of second moments may leave, in place of a low-rank one."""
    progress: bool = True
    """The operator may see what share of the images is encoded, except under `privacy.epsilon`."""
    share_minimum: PositiveInt = 3
    """The least `data.share-minimum` of a run."""
    smallest_cohort: int = Field(2, ge=2)
    """The fewest sites in a secure sum."""
    epsilon: PositiveFloat | None = None
    """The largest ε of a run. With this or `budget`, runs without noise are refused."""
    delta: float = Field(1e-5, ge=1e-15, le=0.01)
    """The largest δ of a run, where `epsilon` or `budget` is set. The budget is at this δ."""
    budget: PositiveFloat | None = None
    """The largest ε of all noisy runs together. The default is `epsilon`, or else 8. There is none
    for an owner who has set both `whole-matrix: true` and `share-minimum: 1`."""
    counts_on: Names = ()
    """The sites whose noise this one counts on."""
    colluders: NonNegativeInt = 0
    """How many of those may fail it."""

    @model_validator(mode="after")
    def _methods_exist(self) -> Self:
        for name in self.methods:
            if not (is_import_path(name) or any(fnmatchcase(known, name) for known in METHODS)):
                raise ValueError(f"policy.methods: no method is {name!r}. {suggest(name, METHODS)}")
        return self

    @property
    def total_epsilon(self) -> float:
        """The budget of all noisy runs together.

        A noisy release has the whole matrix and the rarest class, which only the noise hides.
        """
        hides_neither = self.whole_matrix and self.share_minimum == 1
        return self.budget or self.epsilon or (math.inf if hides_neither else USUAL_BUDGET)

    def check_names(self, settings: Settings, model: str) -> None:
        """Refuse a method or model, before anything that they name is imported or downloaded."""
        for rule, name in ("methods", settings.method), ("models", model):
            allowed = getattr(self, rule)
            by_pattern = not is_import_path(name) and any(fnmatchcase(name, p) for p in allowed)
            if not (name in allowed or by_pattern):
                why = f"{name} is not among {listing(allowed) or 'none'}."
                raise Refusal(rule, why, json.dumps(",".join([*allowed, name])))

    def check_run(self, settings: Settings, traits: Traits) -> None:
        """Raise a `Refusal` that names the first of the owner's rules that a run would break.

        A site that sends nothing passes most rules, in `federation/client/owner.py`. The rules on
        the cohort and the budget are checked with each upload, in `uploads.py`.
        """
        self._check_what_is_sent(settings, traits)
        self._check_who_sees_it(settings, traits)
        self._check_noise(settings)
        if not (settings.data.classes or self.classes or traits.label_free):
            raise Refusal("classes", NO_CLASS)

    def _check_what_is_sent(self, settings: Settings, traits: Traits) -> None:
        method = f"method={settings.method}"
        width = settings.model.features or 0
        if traits.shares_weights and not self.weights:
            raise Refusal("weights", f"{method} would send weights.", "true")
        is_wide = width > WIDEST_FEATURES and not settings.model.pretrained
        if (traits.two_depths or is_wide) and not (self.feature_maps or traits.sends_nothing):
            cause = method if traits.two_depths else f"model.features over {WIDEST_FEATURES}"
            why = f"{cause} would send features that keep the layout of images."
            raise Refusal("feature-maps", why, "true")
        if settings.data.share_minimum < self.share_minimum:
            raise Refusal("share-minimum", f"set data.share-minimum={self.share_minimum} or more.")

    def _check_who_sees_it(self, settings: Settings, traits: Traits) -> None:
        privacy = settings.privacy
        method = f"method={settings.method}"
        if not (privacy.secure_sum or self.single_uploads or traits.sends_nothing):
            can = settings.can_sum_securely(traits)
            cause = "privacy.secure-sum=false" if can else f"{method} with these settings"
            cause = "a run of one site" if settings.clients == 1 else cause
            why = f"{cause} would show the server this site's own upload."
            raise Refusal("single-uploads", why, "true")
        if privacy.whole_matrix and traits.shares_matrix and not self.whole_matrix:
            why = "privacy.whole-matrix=true would show which images took part."
            raise Refusal("whole-matrix", why, "true")

    def _check_noise(self, settings: Settings) -> None:
        privacy = settings.privacy
        if most := self.epsilon or self.budget:
            if privacy.epsilon is None or privacy.epsilon > most:
                rule = "epsilon" if self.epsilon else "budget"
                raise Refusal(rule, f"set privacy.epsilon={most:g} or less.")
            if privacy.delta > self.delta:
                raise Refusal("delta", f"set privacy.delta={self.delta:g} or less.")
