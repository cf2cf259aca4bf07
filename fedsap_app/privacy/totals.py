"""Under `privacy.*`: from the sites' masked or noisy uploads to one upload for all of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from fedsap_app.common.errors import RunError, listing
from fedsap_app.common.tensors import Tensors, prefixed, under
from fedsap_app.config.keys import PrivacySettings
from fedsap_app.privacy.fixed_point import (
    RUNNING,
    flatten,
    pooled_upload,
    summands,
    unflatten,
)
from fedsap_app.privacy.masks import MASKED, add_masked
from fedsap_app.privacy.noise import NoisyMoments, denoised
from fedsap_app.prototypes.pooled import Pooled, Pooling

TOTAL = "total/"


@dataclass(frozen=True)
class Totals:
    """The other end of `uploads.py`."""

    privacy: PrivacySettings
    upload: Tensors  # The method's template.
    pooling: Pooling
    classes: Sequence[str]
    feature_dim: int = 0
    releases_matrix: bool = False  # Under noise.

    def template(self) -> Tensors:
        """What arrives from each site."""
        if not self.privacy.secure_sum:
            return self._unmasked()[0]
        return {MASKED: flatten(self._summands()).long()}

    def combine(
        self, state: Tensors, uploads: Mapping[str, Tensors], seal_keys: Iterable[bytes]
    ) -> tuple[Tensors, Tensors]:
        """Also returns what the state must remember: the total of the sites' latest class means."""
        (like, pooling), kept = self._unmasked(), {}
        if self.privacy.secure_sum:
            added = add_masked([upload[MASKED] for upload in uploads.values()], seal_keys)
            if (total := unflatten(added, self._summands(), len(uploads))) is None:
                raise RunError(
                    f"The masks of {listing(uploads)} do not cancel, so their sum was not used. "
                    "One has other keys or settings than the rest. Resume the run to try again."
                )
            earlier = under(TOTAL, state)  # Sites send how their latest means have changed.
            kept = {k: v + earlier.get(k, 0) for k, v in total.items() if k.startswith(RUNNING)}
            tensors = pooled_upload(total | kept, like, pooling)
        else:
            tensors = {k: torch.stack([u[k] for u in uploads.values()]).sum(0) for k in like}
        if self.privacy.is_noisy:
            moments = denoised(NoisyMoments.read(tensors))
            available = moments.tensors() | {"prototypes": moments.means.float()}
            tensors = {name: available[name] for name in self.upload}
        return tensors, prefixed(TOTAL, kept)

    def _unmasked(self) -> tuple[Tensors, Pooling]:
        if not self.privacy.is_noisy:
            return self.upload, self.pooling
        zeros = NoisyMoments.zeros(len(self.classes), self.feature_dim, self.releases_matrix)
        return zeros.tensors(), lambda _: Pooled.SUM

    def _summands(self) -> Tensors:
        return summands(*self._unmasked(), size=1)
