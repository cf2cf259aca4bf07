"""The one place where an upload gets its noise and its masks, under the site's policy."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from fedsap_app.common.errors import RunError
from fedsap_app.common.tensors import Tensors, load_tensors, prefixed, save_tensors, under
from fedsap_app.config.keys import MAX_CLIENTS
from fedsap_app.config.registry import Traits
from fedsap_app.config.schema import Settings
from fedsap_app.privacy.cohort import Cohort, Reliance
from fedsap_app.privacy.noise import Ledger, noise_scale, release
from fedsap_app.privacy.policy import Policy, Refusal
from fedsap_app.privacy.records import Attempts
from fedsap_app.privacy.secure_sum import (
    MASKED,
    RUNNING,
    Keys,
    flatten,
    masked,
    seal_key,
    sealed,
    summands,
    to_fixed_point,
)
from fedsap_app.prototypes.bank import Pooled
from fedsap_app.training.learner import Learner

LOCK = ".sending"


@dataclass(frozen=True)
class Sender:
    """A site in one run. A simulated one has no policy, and keeps no ledger."""

    keys: Keys
    policy: Policy | None
    ledger: Ledger | None

    @property
    def reliance(self) -> Reliance:
        policy = self.policy or Policy()
        return Reliance(counts_on=policy.counts_on, colluders=policy.colluders)

    def open_seal(self, context: str) -> bytes:
        with FileLock(self.keys.state / LOCK):
            Attempts(self.keys.state).open(context)
        return seal_key(self.keys.private(), context)


@dataclass(frozen=True)
class UploadRequest:
    """What the server has asked for."""

    settings: Settings
    traits: Traits
    round: int
    classes: Sequence[str]
    loss_weights: Mapping[str, float]
    snapshot: str | None
    cohort: Cohort | None
    counted_from: str | None = None  # For counts of scores: what the classifier was made from.


class Protected(NamedTuple):
    upload: Tensors
    running: Tensors  # This site's part in the server's running total.
    seal: str | None = None  # What the server must name to have the seal opened.


@dataclass(frozen=True)
class Uploads:
    sender: Sender
    request: UploadRequest
    learner: Learner

    def protect(self, upload: Tensors, running: Tensors) -> Protected:
        """A task that comes again gets the same bytes. Other values under the same masks would
        show their difference, and new noise would cost privacy again."""
        request = self.request
        privacy = self.request.settings.privacy
        if not (upload or (privacy.is_noisy and request.traits.noisable)):
            return Protected(upload, {})
        with FileLock(self._state / LOCK):
            if not privacy.secure_sum:
                return Protected(self._noisy(1), {})
            cohort = self._checked_cohort()
            context = self._digest(
                request.round,
                cohort.model_dump(),
                dict(request.loss_weights),
                request.settings.model_dump(mode="json"),
            )
            path = self._state / "sent" / f"{context}.safetensors"
            if not path.exists():
                self._join(cohort, context)
                upload = self._noisy(cohort.divisor(self._name)) if privacy.is_noisy else upload
                upload, running = self._masked(upload, running, cohort, context)
                for earlier in path.parent.glob("*.safetensors"):
                    earlier.unlink()
                save_tensors(path, prefixed("sent/", upload) | prefixed("running/", running))
            saved = load_tensors(path)
        seal = context if cohort.is_sealed else None
        return Protected(under("sent/", saved), under("running/", saved), seal)

    @property
    def _state(self) -> Path:
        return self.sender.keys.state

    @property
    def _name(self) -> str:
        return self.sender.keys.site

    def _digest(self, *further: object) -> str:
        """Sites that were told different things get different ones, and their masks then clash."""
        settings = self.request.settings
        facts = [self.sender.keys.experiment, settings.method, list(self.request.classes)]
        text = json.dumps([*facts, settings.privacy.model_dump(), *further], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()

    def _checked_cohort(self) -> Cohort:
        sender = self.sender
        cohort = self.request.cohort
        least = (sender.policy or Policy()).smallest_cohort
        if cohort is None or len(cohort.keys) < least:
            raise Refusal("smallest-cohort", f"a secure sum needs {least} sites.")
        if sender.policy and not sender.reliance.accepts(self._name, cohort):
            raise Refusal("counts-on", "it and the sites that it counts on would add too little.")
        sender.keys.check(cohort)
        return cohort

    def _join(self, cohort: Cohort, context: str) -> None:
        request = self.request
        attempts = Attempts(self._state)
        # The server numbers the rounds. What makes an upload the same is where it starts from.
        is_noisy = request.settings.privacy.is_noisy
        start = "" if request.traits.closed_form or is_noisy else request.snapshot or ""
        if request.round <= self.learner.part_rounds:
            start = f"parts {request.round}"
        attempts.note(
            context,
            request.counted_from or start,
            {n: cohort.divisor(n) if is_noisy else 0 for n in cohort.keys},
        )
        if self.sender.policy and not cohort.is_sealed:
            attempts.open(context)

    def _noisy(self, divisor: int) -> Tensors:
        """Return the noisy release.

        It is made from the frozen features themselves, so that nothing a method does can get into
        it. `Attempts` lets the server read the release with one divisor only, so it is charged
        once.
        """
        settings = self.request.settings
        data = self.learner.data
        assert settings.privacy.epsilon
        folder = self._state / "noisy" / self._digest()
        if not (path := folder / f"{divisor}.safetensors").exists():
            sigma = noise_scale(settings.privacy.epsilon, settings.privacy.delta)
            if self.sender.ledger and not any(folder.glob("[0-9]*.safetensors")):
                self.sender.ledger.charge(self.sender.keys.experiment, sigma)
            images = data.train.inputs[:], data.train.labels, data.train.units
            shape = len(self.request.classes), settings.releases_matrix
            save_tensors(path, release(*images, *shape, sigma / divisor**0.5).tensors())
        return load_tensors(path)

    def _masked(
        self, upload: Tensors, before: Tensors, cohort: Cohort, context: str
    ) -> tuple[Tensors, Tensors]:
        is_noisy = self.request.settings.privacy.is_noisy
        is_plain_sum = is_noisy or self.request.counted_from
        pooling = (lambda _: Pooled.SUM) if is_plain_sum else self.learner.pooling
        terms = summands(upload, pooling, self.learner.size)
        try:
            fixed = to_fixed_point(terms, len(cohort.keys))
            running = {name: term for name, term in terms.items() if name.startswith(RUNNING)}
            running = to_fixed_point(running, MAX_CLIENTS)
        except OverflowError as error:
            raise RunError(
                f"its {error} is too large for a secure sum. Start a new run with a lower train.lr."
            ) from None
        fixed |= {name: term - before.get(name, 0) for name, term in running.items()}
        key = self.sender.keys.private()
        values = masked(flatten(fixed), self._name, key, cohort.keys, context)
        values = sealed(values, seal_key(key, context)) if cohort.is_sealed else values
        return {MASKED: values}, running
