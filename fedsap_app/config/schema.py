"""`Settings`: all the keys together, the checks across them, and what follows from them."""

import inspect
import math
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, cast

from pydantic import (
    ValidationError,
    create_model,
    field_validator,
    model_validator,
)

from fedsap_app.common.errors import InputError, PublicError, suggest
from fedsap_app.config.keys import PATCH_ENCODERS, GeneralSettings
from fedsap_app.config.plugins import is_import_path, only_in_this_process
from fedsap_app.config.registry import METHODS, Traits, methods_with, traits_of
from fedsap_app.config.section import GROUPS, MethodOptions, explain

CLASSES_MUST_BE_PUBLIC = (
    "privacy.epsilon hides which classes a site holds, so the run must list them. Set "
    "data.classes=A,B,C."
)
DEFAULT_ROUNDS = 20
FEWEST_TUNED_ROUNDS = 4
PART_ROUNDS = 4  # In which sites learn part prototypes, behind one of these encoders.
FEWEST_ROUNDS_THROUGH_PARTS = 10  # A shorter run that tunes the encoder has none to spare.
DEFAULT_CLIENTS = 20

Kind = TypeVar("Kind", bound=MethodOptions)


def check_sampler_is_installed() -> None:
    if find_spec("opendp") is None:
        raise PublicError("privacy.epsilon needs the dp extra: pip install '.[dp]'.")


_FIELDS = {key.replace("-", "_"): (kind, kind()) for key, kind in GROUPS.items()}
if TYPE_CHECKING:
    _WithOptions = GeneralSettings
else:
    _WithOptions = create_model("_WithOptions", __base__=GeneralSettings, **_FIELDS)


class Settings(_WithOptions):
    """The general settings, and a group for each built-in method that has options."""

    @field_validator("method")
    @classmethod
    def _known(cls, method: str) -> str:
        method = method.lower() if method.lower() in METHODS else method
        if method not in METHODS and not is_import_path(method):
            raise ValueError(f"Unknown method {method!r}. {suggest(method, METHODS)}")
        return method

    @field_validator("quorum", mode="plain")
    @classmethod
    def _share_or_count(cls, quorum: object) -> int | float | None:
        """Read a quorum, in which `1` is one client and `1.0` is all of them."""
        text = str(quorum).strip()
        if quorum is None:
            return None
        if text.isdecimal() and int(text) > 0:
            return int(text)
        with suppress(ValueError):
            if 0 < float(text) <= 1:
                return float(text)
        raise ValueError(
            f"quorum={quorum} must be a share up to 1.0, or a whole number of clients."
        )

    @model_validator(mode="after")
    def _built_in_method_fits(self) -> Self:
        """Check a built-in method. A user's is checked when a run starts, since that imports it."""
        if self.method in METHODS:
            self.check_fits(traits_of(self.method))
        return self

    def check_fits(self, traits: Traits) -> None:
        if traits.closed_form and not self.model.is_frozen:
            raise InputError(
                f"method={self.method} needs a frozen pretrained encoder. Use the own-images "
                "preset, or set model.name=timm/resnet18.a1_in1k and model.frozen=true."
            )
        if bool(self.model.rank) != traits.tunes_encoder and not traits.trains_alone:
            raise InputError(
                f"method={self.method} cannot tune adapters inside the encoder. Set model.rank=0."
                if self.model.rank
                else f"method={self.method} needs model.rank. Use the own-images-tuned preset."
            )
        if self.model.rank and (self.rounds or DEFAULT_ROUNDS) < FEWEST_TUNED_ROUNDS:
            raise InputError(
                f"rounds={self.rounds} leaves none for tuning, since the first and the last two "
                f"gather statistics. Set rounds={FEWEST_TUNED_ROUNDS} or more."
            )
        if traits.label_free and self.model.is_frozen:
            raise InputError(
                f"method={self.method} trains the encoder, and this one is frozen. Set "
                "model.frozen=false, or model.name=resnet18."
            )
        if len(set(self.model.name)) > 1 and traits.needs_one_model:
            raise InputError(
                f"method={self.method} needs the same model at every client. Give one model.name, "
                "or use method=fedsap."
            )
        self._check_task(traits)
        self._check_privacy(traits)

    @property
    def has_special_task(self) -> bool:
        """Whether more is asked than the likeliest class of each image."""
        return self.data.is_multi_label or self.data.unit == "group" or bool(self.target.level)

    def pools_score_counts(self, traits: Traits) -> bool:
        """Whether sites may add up counts of held-out results. Noise does not cover those."""
        has_use = bool(self.target.level) or traits.serves_unlabelled
        return has_use and not (self.privacy.is_noisy or traits.sends_nothing)

    def _check_task(self, traits: Traits) -> None:
        target = self.target
        is_multi_label = self.data.is_multi_label
        if is_multi_label and not traits.multi_label:
            raise InputError(
                f"method={self.method} cannot do data.task=multi-label. These can: "
                f"{methods_with('multi_label')}."
            )
        if is_multi_label and self.privacy.is_noisy:
            raise InputError(
                "privacy.epsilon does not cover data.task=multi-label, where an image adds to "
                "several sums. Remove it, or make a single-label run for each label."
            )
        if is_multi_label and target.normal is not None:
            raise InputError(
                "With data.task=multi-label, an image without a label is the normal one. Remove "
                "target.normal: each label's sensitivity and specificity say the same."
            )
        if target.level and not is_multi_label and len(target.classes) != 1:
            raise InputError(
                f"target.{target.measure} needs the one class that it is for. Set target.class."
            )

    def _check_privacy(self, traits: Traits) -> None:
        privacy = self.privacy
        model = self.model
        method = f"method={self.method}"
        robust = self._robust_banks
        if privacy.secure_sum and not traits.summable:
            raise InputError(
                f"{method} needs each site's upload by itself, which privacy.secure-sum hides. Use "
                "fedsap, fedlda or fedavg, say. A method of your own that needs only the total "
                "can declare summable = True."
            )
        if privacy.is_on and robust:
            raise InputError(f"privacy.* works on a total. Set {min(robust)}.bank=mean.")
        if privacy.secure_sum and self.clients and self.cohort_size(self.clients) < 2:
            raise InputError(
                "privacy.secure-sum needs two clients in a round. Raise clients or participation."
            )
        if not privacy.is_noisy or traits.sends_nothing:
            return
        is_one_shot = self.num_rounds == 1 and not model.adapter and not model.features
        is_frozen = model.pretrained and model.is_frozen and len(model.name) == 1 and not model.rank
        if not (traits.noisable and is_frozen and (traits.closed_form or is_one_shot)):
            raise InputError(
                f"privacy.epsilon does not cover {method} with these settings, only statistics "
                "sent once from behind a frozen, pretrained encoder. Use own-images, or add to it: "
                "method=fedsap rounds=1 model.adapter=0."
            )
        if self.data.labelled < 1:
            raise InputError("privacy.epsilon does not cover data.labelled. Set it to 1.")

    @property
    def _robust_banks(self) -> list[str]:
        used = GROUPS.keys() - self.unused_sections
        groups = {key: getattr(self, key.replace("-", "_")) for key in used}
        return [key for key, group in groups.items() if getattr(group, "bank", "mean") != "mean"]

    def can_sum_securely(self, traits: Traits) -> bool:
        is_lone = self.clients and self.cohort_size(self.clients) < 2
        return traits.summable and not (is_lone or self._robust_banks)

    def with_secure_sum(self, by_default: bool) -> Self:
        """Return these settings with `privacy.secure-sum` settled, if the user has left it open."""
        if self.privacy.secure_sum is not None:
            return self
        privacy = self.privacy.model_copy(update={"secure_sum": by_default})
        return self.model_copy(update={"privacy": privacy})

    @property
    def releases_matrix(self) -> bool:
        """Whether noisy moments include Σ hhᵀ, which the nearest mean has no use for."""
        shrinkage = getattr(self, "fedlda").shrinkage  # noqa: B009 (the groups are made at run time)
        return traits_of(self.method).closed_form and shrinkage != 1

    def options(self, kind: type[Kind]) -> Kind:
        """The group of `kind` and, if `kind` is a user's, its own fields from `custom`."""
        group = getattr(self, kind.key.replace("-", "_"), MethodOptions()).pinned(self.num_rounds)
        if type(group) is kind:
            return cast(Kind, group)
        inherited = type(group).model_fields
        for name, field in inherited.items():
            if kind.model_fields[name].default != field.default:
                raise InputError(
                    f"{kind.__name__} redefines {name}. Set {kind.key}.{field.alias} instead."
                )
        own = [
            f"custom.{f.alias}" for name, f in kind.model_fields.items() if name not in inherited
        ]
        for key in (f"custom.{name}" for name in self.custom):
            if key.replace("_", "-") not in own:
                raise InputError(f"{kind.__name__} has no setting {key}. {suggest(key, own)}")
        try:
            return kind.model_validate(dict(group) | self.custom)
        except ValidationError as error:
            raise InputError(explain(error, "custom.")) from None

    @property
    def plugins(self) -> list[str]:
        return [name for name in (self.method, *self.model.name) if is_import_path(name)]

    @property
    def local_plugins(self) -> list[str]:
        """The plug-ins from a script or a notebook, which no other process can import."""
        return [name for name in self.plugins if only_in_this_process(name)]

    @property
    def share_minimum(self) -> int:
        """The fewest groups behind a shared statistic. Noise hides a rare class without one."""
        return 1 if self.privacy.is_noisy else self.data.share_minimum

    @property
    def num_threads(self) -> int:
        return self.threads or 1

    @property
    def num_rounds(self) -> int:
        if self.rounds:
            return self.rounds
        if traits_of(self.method).closed_form:
            return 1 + PART_ROUNDS if self.reads_patches else 1
        return 1 if self.reads_patches else DEFAULT_ROUNDS

    @property
    def can_read_patches(self) -> bool:
        """Whether the run could learn part prototypes.

        Noise would swamp part prototypes, and a user's method expects one vector per image.
        """
        model = self.model
        is_plain = model.is_frozen and not (model.rank or model.features or self.privacy.epsilon)
        is_known = len(model.name) == 1 and model.name[0] in PATCH_ENCODERS
        if not (is_plain and is_known and self.method in METHODS):
            return False
        return traits_of(self.method).closed_form or traits_of(self.method).trains_alone

    @property
    def reads_patches(self) -> bool:
        """Whether an image's features come from its patches too, and not only its class token."""
        has_rounds = self.rounds is None or self.rounds > PART_ROUNDS
        return self.can_read_patches and (has_rounds or traits_of(self.method).trains_alone)

    @property
    def can_tune_through_parts(self) -> bool:
        is_known = self.model.name[0] in PATCH_ENCODERS and self.method in METHODS
        return bool(self.model.rank) and is_known

    @property
    def tunes_through_parts(self) -> bool:
        """Whether adapters are trained on features that part prototypes read from the patches."""
        has_rounds = (self.rounds or DEFAULT_ROUNDS) >= FEWEST_ROUNDS_THROUGH_PARTS
        return self.can_tune_through_parts and has_rounds

    @property
    def unused_sections(self) -> set[str]:
        """The groups of settings that the method ignores. A user's method may build on any."""
        if self.method not in METHODS:
            return set()
        traits = traits_of(self.method)
        used = {self.method: True, "semi": traits.pseudo_labels, "label-free": traits.label_free}
        return {key for key in GROUPS if not used.get(key)}

    def cohort_size(self, clients: int) -> int:
        return max(1, round(self.participation * clients))

    def evaluates(self, done: int) -> bool:
        """Whether every client is scored once `done` rounds are over."""
        if self.reads_patches:  # There is no classifier before the end.
            return done == self.num_rounds
        if self.tunes_through_parts and done <= PART_ROUNDS:
            return False
        return done > 0 and (done % self.eval_every == 0 or done == self.rounds)

    def evaluates_sampled(self, done: int) -> bool:
        """Whether the next round's clients are scored before they train."""
        earliest = PART_ROUNDS + 1 if self.tunes_through_parts else 1
        first = max(earliest, self.num_rounds - self.eval_sampled)
        return first <= done < self.num_rounds and not self.reads_patches

    def replies_needed(self, asked: int) -> int:
        """The quorum among `asked` clients: a majority, unless `quorum` is a share or a count."""
        if self.quorum is None:
            return min(asked, asked // 2 + 1)
        if isinstance(self.quorum, int):
            return min(asked, self.quorum)
        return math.ceil(self.quorum * asked - 1e-9)

    def pinned(self) -> Self:
        """Make the schedules absolute, so that extending the run does not move them."""
        rounds = self.num_rounds
        fixed = {name: getattr(self, name).pinned(rounds) for name in _FIELDS}
        if self.train.schedule != "constant" and not self.train.schedule_end:
            fixed["train"] = self.train.model_copy(update={"schedule_end": rounds})
        return self.model_copy(update={"rounds": rounds, **fixed})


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
        """The rounds in which the adapters of `model.rank` are trained, alone or federated."""
        return range(self.part_rounds + 2, self.settings.num_rounds - 1)

    def options_of(self, kind: type[Kind]) -> Kind:
        """Return a group of options that several methods share."""
        return self.settings.options(kind)
