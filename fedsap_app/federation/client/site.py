"""What every client has: a name, a folder with what was fixed at enrolment, and ways to fail."""

import hashlib
import logging
import secrets
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
from filelock import FileLock

from fedsap_app.common.errors import FedSAPError, InputError, PublicError, RunError
from fedsap_app.common.events import say
from fedsap_app.common.files import (
    RESTORE,
    private_folder,
    read_stored,
    write_atomically,
    write_secret,
)
from fedsap_app.config.registry import Traits
from fedsap_app.config.schema import Settings
from fedsap_app.data.cache import cache_root
from fedsap_app.data.sources.opening import restore_arrays
from fedsap_app.data.table import ImageTable
from fedsap_app.federation.messages import Problem
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.network import Network, build_network
from fedsap_app.models.weights import Weights, locate_weights
from fedsap_app.privacy.noise import Ledger
from fedsap_app.privacy.policy import Policy
from fedsap_app.privacy.secure_sum import Keys
from fedsap_app.privacy.uploads import Sender
from fedsap_app.prototypes.stand_ins import StandIns
from fedsap_app.results.folder import IMAGES
from fedsap_app.results.migrations.images import read_images

BLUEPRINT = "blueprint.json"
SECRET = "stand-ins.secret"
# PyTorch raises these as plain RuntimeErrors.
ALLOCATION_FAILURES = ("DefaultCPUAllocator:", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")


class UnusableImages(InputError):
    """The images cannot be read.

    The text can name files, so a real site keeps it to its own log.
    """


@contextmanager
def reading_images() -> Iterator[None]:
    try:
        yield
    except PublicError:
        raise
    except InputError as error:
        raise UnusableImages(str(error)) from None


@dataclass(frozen=True)
class Site:
    name: str
    settings: Settings
    traits: Traits
    state: Path
    model_folder: Path
    model_name: str
    local_weights: str | None
    device: str
    threads: int
    common: Path | None = None  # Lists the images that every client is scored on.
    pooled: Path | None = None  # Lists all clients' images, to probe an encoder with.
    cores: int | None = None  # For encoding. None is all of them.
    policy: Policy | None = None  # A simulated site has none.
    records: Path | None = None  # The folder of its audit log and ledger.
    identity: Path | None = None  # Its private key.
    peers: Path | None = None  # The folder of the other sites' public keys.

    is_simulated: ClassVar[bool]

    @property
    def keeps_results(self) -> bool:
        """Whether scores, metrics and failures stay here, since the noise does not cover them."""
        return bool(self.settings.privacy.epsilon) and not self.is_simulated

    @contextmanager
    def keeping_failures(self) -> Iterator[None]:
        """A server could send arrays on which only some images fail, and learn from that."""
        try:
            yield
        except Exception:
            if not self.keeps_results:
                raise
            say(traceback.format_exc(), logging.ERROR)

    def sender(self, experiment: str) -> Sender:
        keys = Keys(self.name, experiment, self.state, self.identity, self.peers)
        ledger = Ledger(self.records, self.policy) if self.records and self.policy else None
        return Sender(keys, self.policy, ledger)

    def stand_ins(self, images: ImageTable) -> StandIns:
        """The secret outlasts a run, so that two runs' models cannot be averaged to undo the move.

        A simulation's is in the cache, so that runs on one machine agree.
        """
        folder = self.state.parent if self.policy else cache_root()
        private_folder(folder)
        with FileLock(folder / f".{SECRET}.lock"):
            if not (folder / SECRET).exists():
                write_secret(folder / SECRET, secrets.token_bytes(32))
        material = (folder / SECRET).read_bytes() + " ".join(sorted(images.refs)).encode()
        seed = int.from_bytes(hashlib.sha256(material).digest())
        return StandIns(self.settings.data.share_minimum, seed)

    def weights(self, blueprint: Blueprint | None = None) -> Weights | None:
        weights = locate_weights(self.model_name, self.local_weights)
        if weights and blueprint and weights.digest != blueprint.weights_digest:
            raise InputError(
                f"{weights.tensors} has changed since the run began. Restore it, or start anew."
            )
        return weights

    def fresh_network(self, blueprint: Blueprint, num_classes: int) -> Network:
        weights = None if blueprint.frozen and not blueprint.tuning else self.weights(blueprint)
        return build_network(blueprint, num_classes, weights)

    def images(self, path: Path | None = None) -> ImageTable:
        images = read_images(path or self.state / IMAGES)
        restore_arrays(images, self.settings.data)
        return images

    def blueprint(self) -> Blueprint:
        return read_stored(self.state / BLUEPRINT, Blueprint, RESTORE)


def pin(path: Path, make: Callable[[], str], durable: bool = True) -> None:
    """Write a file once, so that later changes to the data do not change a run under way."""
    if not path.exists():
        write_atomically(path, make(), durable)


class Diverged(RunError):
    pass


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(text in str(error) for text in ALLOCATION_FAILURES)
    )


def describe(error: Exception) -> Problem | None:
    """Describe an error for the server, or return None if it has no known remedy."""
    if isinstance(error, FedSAPError):
        bad_input = isinstance(error, InputError)
        diverged = isinstance(error, Diverged)
        return Problem(str(error), bad_input=bad_input, diverged=diverged)
    if isinstance(error, OSError):
        return Problem(f"its disk failed: {error}. Check free space and permissions there.")
    if is_out_of_memory(error):
        return Problem(
            "it ran out of memory. Lower workers, or start a new run with a lower "
            "train.batch-size or data.image-size."
        )
    return None
