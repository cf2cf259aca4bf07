"""The settings under `privacy`."""

from importlib.util import find_spec

from pydantic import Field

from fedsap_app.common.errors import PublicError
from fedsap_app.config.section import Section

CLASSES_MUST_BE_PUBLIC = (
    "privacy.epsilon hides which classes a site holds, so the run must list them. Set "
    "data.classes=A,B,C."
)


def check_sampler_is_installed() -> None:
    if find_spec("opendp") is None:
        raise PublicError("privacy.epsilon needs the dp extra: pip install '.[dp]'.")


class PrivacySettings(Section):
    secure_sum: bool | None = None  # None: on real sites, if the method can use them.
    whole_matrix: bool = False
    epsilon: float | None = Field(None, ge=0.001, le=10**6)
    delta: float = Field(1e-5, ge=1e-15, le=0.01)
    shared_noise: bool = False  # In a simulation, clients count on each other's noise.

    @property
    def is_on(self) -> bool:
        return bool(self.secure_sum) or self.epsilon is not None
