"""The one place where an upload gets its noise and its masks, under the site's policy."""

import hashlib
import json
from dataclasses import dataclass

from filelock import FileLock

from fedsap_app.client.keys import check_cohort, private_mask_key
from fedsap_app.client.site import Site
from fedsap_app.common.errors import RunError
from fedsap_app.common.files import write_atomically
from fedsap_app.common.stored import RESTORE, read_stored
from fedsap_app.common.tensors import Tensors, load_tensors, prefixed, save_tensors, under
from fedsap_app.config.policy import Policy, Refusal
from fedsap_app.config.schema import MAX_CLIENTS
from fedsap_app.geometry.noise import noise_scale, release
from fedsap_app.geometry.sums import RUNNING, Pooled, flatten, summands, to_fixed_point
from fedsap_app.protocol.masks import MASKED, masked
from fedsap_app.protocol.messages import Cohort, Task
from fedsap_app.runs.ledger import Ledger
from fedsap_app.training.learner import Learner

Attempts = dict[str, tuple[str, list[str]]]  # By context: the snapshot, and the cohort's names.


@dataclass(frozen=True)
class Uploads:
    site: Site
    task: Task
    learner: Learner

    def protect(self, upload: Tensors, running: Tensors) -> tuple[Tensors, Tensors]:
        """What to send, and `running` anew: this site's part in the server's running total.

        A task that comes again gets the same bytes. Other values under the same masks would show
        their difference, and new noise would cost privacy again.
        """
        privacy, context = self.site.settings.privacy, self._context()
        if not (upload or (privacy.epsilon and self.task.traits.noisable)):
            return upload, {}
        path = self.site.state / "sent" / f"{context}.safetensors"
        with FileLock(self.site.state / ".sending"):
            if not path.exists():
                cohort = self._admit(context) if privacy.secure_sum else None
                upload = self._noisy(cohort) if privacy.epsilon else upload
                if cohort:
                    upload, running = self._masked(upload, running, cohort, context)
                for earlier in path.parent.glob("*.safetensors"):
                    earlier.unlink()
                save_tensors(path, prefixed("sent/", upload) | prefixed("running/", running))
            saved = load_tensors(path)
        return under("sent/", saved), under("running/", saved)

    def _context(self) -> str:
        """All that sites must agree on. Told different things, their masks would not cancel."""
        task, privacy = self.task, self.site.settings.privacy
        facts: list[object] = [task.experiment, task.settings.method, list(task.classes)]
        facts.append(privacy.model_dump())
        if privacy.secure_sum and task.cohort:
            facts += [task.round, task.cohort.model_dump(), task.loss_weights]
            facts.append(task.settings.model_dump(mode="json"))
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()

    def _admit(self, context: str) -> Cohort:
        site, cohort, policy = self.site, self.task.cohort, self.site.policy
        least = policy.smallest_cohort if policy else Policy().smallest_cohort
        if cohort is None or len(cohort.keys) < least:
            raise Refusal("smallest-cohort", f"a secure sum needs {least} sites.")
        check_cohort(site, self.task.experiment, cohort)
        path, names = site.state / "attempts.json", sorted(cohort.keys)
        attempts = read_stored(path, Attempts, RESTORE) if path.exists() else {}
        if context in attempts:
            raise RunError("it was asked to use old masks again.")
        # The server numbers the rounds. What makes an upload the same is where it starts from.
        start = "" if self.task.traits.closed_form else self.task.snapshot or ""
        tried = {tuple(sites) for earlier, sites in attempts.values() if earlier == start}
        if policy and len(tried | {tuple(names)}) > 1 + policy.retries:
            raise Refusal(
                "retries", f"this upload has been in sums with {len(tried)} sets of sites."
            )
        write_atomically(path, json.dumps(attempts | {context: (start, names)}))
        return cohort

    def _noisy(self, cohort: Cohort | None) -> Tensors:
        """From the frozen features themselves, so that nothing a method does can get into it."""
        site, train = self.site, self.learner.data.train
        privacy, colluders = site.settings.privacy, site.policy.colluders if site.policy else 0
        sigma = noise_scale(privacy.epsilon, privacy.delta)
        if site.records:
            Ledger(site.records, site.policy).charge(self.task.experiment, sigma)
        share = sigma / max(1, len(cohort.keys) - colluders if cohort else 1) ** 0.5
        classes, with_matrix = len(self.task.classes), site.settings.releases_matrix
        return release(train.inputs, train.labels, classes, with_matrix, share).tensors()

    def _masked(
        self, upload: Tensors, before: Tensors, cohort: Cohort, context: str
    ) -> tuple[Tensors, Tensors]:
        is_noisy = self.site.settings.privacy.epsilon is not None
        pooling = (lambda _: Pooled.SUM) if is_noisy else self.learner.pooling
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
        key = private_mask_key(self.site)
        return {MASKED: masked(flatten(fixed), self.site.name, key, cohort.keys, context)}, running
