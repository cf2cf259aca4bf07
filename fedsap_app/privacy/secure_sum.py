"""Secure sums: a site's keys and masks, uploads as whole numbers, and reading their total.

Each pair of sites derives a mask that one adds and the other subtracts, so only the total is clear.
"""

import hashlib
import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.serialization import load_ssh_private_key, load_ssh_public_key
from torch import Tensor

from fedsap_app.common.errors import PublicError, RunError, listing
from fedsap_app.common.files import RESTORE, damaged, read_stored, write_atomically, write_secret
from fedsap_app.common.names import KEY_FILES, tidy
from fedsap_app.common.tensors import Tensors, prefixed, under
from fedsap_app.config.keys import PrivacySettings
from fedsap_app.privacy.cohort import Cohort, MaskKey
from fedsap_app.privacy.noise import NoisyMoments, denoised
from fedsap_app.prototypes.bank import Pooled, Pooling

MASKED = "masked"  # The one array of a masked upload.
SIGNATURE = ec.ECDSA(hashes.SHA384())
FIXED_POINT = 2**30
RUNNING = f"{Pooled.LATEST_MEAN.value}/"
TOTAL = "total/"


@dataclass(frozen=True)
class Keys:
    site: str
    experiment: str
    state: Path  # The site's folder for this run.
    identity: Path | None  # Its private key. A simulated site has none, and no peers.
    peers: Path | None  # The folder of the other sites' public keys.

    def private(self) -> X25519PrivateKey:
        path = self.state / "mask.key"
        if not path.exists():
            write_secret(path, X25519PrivateKey.generate().private_bytes_raw())
        try:
            return X25519PrivateKey.from_private_bytes(path.read_bytes())
        except ValueError:
            raise damaged(path, RESTORE) from None

    def public(self) -> MaskKey:
        identity = load_ssh_private_key(self.identity.read_bytes(), None) if self.identity else None
        assert identity is None or isinstance(identity, ec.EllipticCurvePrivateKey)
        return announce_key(self.private(), self.site, self.experiment, identity)

    def check(self, cohort: Cohort) -> None:
        """A site masks only with sites whose public keys its owner holds."""
        own = cohort.keys.get(self.site)
        if own is None or own.public != self.private().public_key().public_bytes_raw().hex():
            raise PublicError("the secure sum does not have its key.")
        if self.peers is None:
            return
        known = {tidy(path.stem): path for path in self.peers.glob(KEY_FILES)}
        # A mask key that was checked once stays good when its site renews the key that signed it.
        record = self.state / "checked-keys.json"
        checked = read_stored(record, dict[str, str], RESTORE) if record.exists() else {}
        for name in sorted(cohort.keys.keys() - {self.site}):
            key = cohort.keys[name]
            identity = _public_key(known[name]) if name in known else None
            is_checked = checked.get(name) == key.public
            if not (identity and (is_checked or is_signed(key, name, self.experiment, identity))):
                raise PublicError(
                    f"it cannot tell that a mask key is {name}'s. Its owner must get {name}.pub "
                    "from that site, and put it in peers/."
                )
        present = checked | {name: key.public for name, key in cohort.keys.items()}
        if present != checked:
            write_atomically(record, json.dumps(present))


def _public_key(path: Path) -> ec.EllipticCurvePublicKey | None:
    try:
        key = load_ssh_public_key(path.read_bytes())
    except (ValueError, UnsupportedAlgorithm):
        return None
    return key if isinstance(key, ec.EllipticCurvePublicKey) else None


def announce_key(
    private: X25519PrivateKey,
    site: str,
    experiment: str,
    identity: ec.EllipticCurvePrivateKey | None,
) -> MaskKey:
    """Signed with the site's own key, so that the server cannot put another in its place."""
    public = private.public_key().public_bytes_raw().hex()
    signature = identity.sign(_statement(public, site, experiment), SIGNATURE) if identity else b""
    return MaskKey(public=public, signature=signature.hex())


def is_signed(key: MaskKey, site: str, experiment: str, by: ec.EllipticCurvePublicKey) -> bool:
    try:
        by.verify(bytes.fromhex(key.signature), _statement(key.public, site, experiment), SIGNATURE)
    except InvalidSignature:
        return False
    return True


def _statement(public: str, site: str, experiment: str) -> bytes:
    return json.dumps(["fedsap mask key", experiment, site, public]).encode()


def masked(
    values: Tensor, site: str, private: X25519PrivateKey, keys: Mapping[str, MaskKey], context: str
) -> Tensor:
    """Masks cancel only between sites with the same `context`, which must never be used twice."""
    result = values.numpy().view(np.uint64).copy()
    for other in keys.keys() - {site}:
        secret = private.exchange(
            X25519PublicKey.from_public_bytes(bytes.fromhex(keys[other].public))
        )
        mask = _stream(_derived(secret, context), len(result))
        if site < other:
            result += mask
        else:
            result -= mask
    return torch.from_numpy(result.view(np.int64))


def seal_key(private: X25519PrivateKey, context: str) -> bytes:
    return _derived(private.private_bytes_raw(), f"seal {context}")


def sealed(values: Tensor, key: bytes) -> Tensor:
    result = values.numpy().view(np.uint64) + _stream(key, len(values))
    return torch.from_numpy(result.view(np.int64))


def add_masked(uploads: Sequence[Tensor], seal_keys: Iterable[bytes] = ()) -> Tensor:
    """Modulo 2⁶⁴, and without the seals."""
    total = np.zeros(len(uploads[0]), np.uint64)
    for upload in uploads:
        total += upload.numpy().view(np.uint64)
    for key in seal_keys:
        total -= _stream(key, len(total))
    return torch.from_numpy(total.view(np.int64))


def _derived(secret: bytes, context: str) -> bytes:
    return HKDF(hashes.SHA256(), 32, None, hashlib.sha256(context.encode()).digest()).derive(secret)


def _stream(key: bytes, length: int) -> np.ndarray:
    stream = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor()
    return np.frombuffer(stream.update(bytes(8 * length)), "<u8")


def summands(upload: Tensors, pooling: Pooling, size: int) -> Tensors:
    """Return the weighted tensors under `KIND/values/`, and the weights as `KIND/weight`."""
    terms = {}
    for name, tensor in upload.items():
        kind = pooling(name)
        weight = _weight(kind, upload, size)
        wide = tensor.double() if tensor.is_floating_point() else tensor.long()
        terms[f"{kind.value}/values/{name}"] = wide * weight
        terms[f"{kind.value}/weight"] = weight
    return terms


def _weight(kind: Pooled, upload: Tensors, size: int) -> Tensor:
    if kind is Pooled.MEAN_BY_COUNT:
        return upload["counts"][:, None]
    if kind is Pooled.LATEST_MEAN:
        return (upload["counts"][:, None] > 0).long()
    return torch.tensor(size if kind is Pooled.MEAN_BY_SIZE else 1)


def to_fixed_point(terms: Tensors, sites: int) -> Tensors:
    """Turn the terms into whole numbers.

    Raises OverflowError unless the total of that many `sites` is sure to fit in 64 bits.
    """
    fixed = {}
    for name, term in terms.items():
        scaled = (term * FIXED_POINT).round() if term.is_floating_point() else term
        if scaled.numel() and not scaled.abs().max() < 2**62 / sites:
            raise OverflowError(name.split("/", 2)[-1])
        fixed[name] = scaled.long()
    return fixed


def flatten(fixed: Tensors) -> Tensor:
    """Join the terms into one vector.

    The last entry is the same at every site, so a total shows whether its masks cancelled.
    """
    return torch.cat([*(fixed[name].flatten() for name in sorted(fixed)), _witness(fixed)])


def unflatten(total: Tensor, like: Tensors, sites: int) -> Tensors | None:
    """Undo `flatten` on a total, or return None unless it is the sum of that many sites'."""
    if total[-1] != sites * _witness(like):
        return None
    parts = total[:-1].split([like[name].numel() for name in sorted(like)])
    return {
        name: part.view(like[name].shape) for name, part in zip(sorted(like), parts, strict=True)
    }


def _witness(terms: Tensors) -> Tensor:
    layout = repr([(name, tuple(terms[name].shape)) for name in sorted(terms)])
    return torch.tensor([zlib.crc32(layout.encode())])


def pooled_upload(total: Tensors, template: Tensors, pooling: Pooling) -> Tensors:
    """What one site would upload if it stood for all of them."""
    upload = {}
    for name, like in template.items():
        kind = pooling(name)
        value = total[f"{kind.value}/values/{name}"].double()
        value = value / FIXED_POINT if like.is_floating_point() else value
        if kind is not Pooled.SUM:
            value = value / total[f"{kind.value}/weight"].clamp(min=1)
        upload[name] = (value if like.is_floating_point() else value.round()).to(like.dtype)
    if running := under(RUNNING, total):  # A class counts as held while its holders sit out.
        upload["counts"] = upload["counts"].maximum(running["weight"].flatten())
    return upload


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
        """Return the pooled upload, and the total of the latest means for the state to keep."""
        (like, pooling) = self._unmasked()
        kept = {}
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
