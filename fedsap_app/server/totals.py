"""Under `privacy.*`: from the sites' masked or noisy uploads to one update for all of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fedsap_app.common.errors import RunError, listing
from fedsap_app.common.tensors import Tensors, prefixed, under
from fedsap_app.config.schema import Settings
from fedsap_app.geometry.noise import NoisyMoments, denoised
from fedsap_app.geometry.sums import (
    RUNNING,
    Pooled,
    Pooling,
    flatten,
    pooled_upload,
    summands,
    unflatten,
)
from fedsap_app.protocol.checks import Update
from fedsap_app.protocol.masks import MASKED, add_masked

EVERYONE, TOTAL = "all sites", "total/"


@dataclass(frozen=True)
class Totals:
    """The other end of `client/uploads.py`."""

    settings: Settings
    upload: Tensors  # The method's template.
    pooling: Pooling
    classes: Sequence[str]
    feature_dim: int

    @property
    def is_noisy(self) -> bool:
        return self.settings.privacy.epsilon is not None

    def template(self) -> Tensors:
        """What arrives from each site."""
        if not self.settings.privacy.secure_sum:
            return self._unmasked()[0]
        return {MASKED: flatten(self._summands()).long()}

    def combine(self, state: Tensors, updates: Sequence[Update]) -> tuple[Update, Tensors]:
        """Also returns what the state must remember: the total of the sites' latest class means."""
        names = tuple(update.client.name for update in updates)
        (like, pooling), kept = self._unmasked(), {}
        if self.settings.privacy.secure_sum:
            added = add_masked([update.tensors[MASKED] for update in updates])
            if (total := unflatten(added, self._summands(), len(updates))) is None:
                raise RunError(
                    f"The masks of {listing(names)} do not cancel, so their sum was not used. One "
                    "has other keys or settings than the rest. Resume the run to try again."
                )
            earlier = under(TOTAL, state)  # Sites send how their latest means have changed.
            kept = {k: v + earlier.get(k, 0) for k, v in total.items() if k.startswith(RUNNING)}
            tensors = pooled_upload(total | kept, like, pooling)
        else:
            tensors = {k: torch.stack([u.tensors[k] for u in updates]).sum(0) for k in like}
        if self.is_noisy:
            moments = denoised(NoisyMoments.read(tensors))
            available = moments.tensors() | {"prototypes": moments.means.float()}
            tensors = {name: available[name] for name in self.upload}
        everyone = updates[0].client.model_copy(
            update={"name": EVERYONE, "counts": dict.fromkeys(self.classes, 10**12)}
        )
        return Update(everyone, tensors, names), prefixed(TOTAL, kept)

    def _unmasked(self) -> tuple[Tensors, Pooling]:
        if not self.is_noisy:
            return self.upload, self.pooling
        zeros = NoisyMoments.zeros(
            len(self.classes), self.feature_dim, self.settings.releases_matrix
        )
        return zeros.tensors(), lambda _: Pooled.SUM

    def _summands(self) -> Tensors:
        return summands(*self._unmasked(), size=1)
