"""Secure sums at a site: its key for a run, and the pairwise masks that cancel in the sum."""

import hashlib
import json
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

from fedsap_app.common.errors import PublicError
from fedsap_app.common.files import write_atomically, write_secret
from fedsap_app.common.names import KEY_FILES, tidy
from fedsap_app.common.stored import RESTORE, damaged, read_stored
from fedsap_app.privacy.cohort import Cohort, MaskKey

MASKED = "masked"  # The one array of a masked upload.
SIGNATURE = ec.ECDSA(hashes.SHA384())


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
            key, identity = cohort.keys[name], _public_key(known[name]) if name in known else None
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
