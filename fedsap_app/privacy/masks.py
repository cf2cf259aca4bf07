"""Pairwise masks, which hide each site's upload and cancel in the sum.

Each pair of sites agrees on a secret by X25519. HKDF makes a key of it for one attempt at one sum,
and ChaCha20 expands that into 64-bit values, which one of the two adds and the other subtracts.

A seal is one more mask, which only its site knows. It cancels with nothing, so the server learns
nothing from an attempt unless every site in it later gives its seal's key.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from torch import Tensor

from fedsap_app.privacy.cohort import MaskKey

MASKED = "masked"  # The one array of a masked upload.
SIGNATURE = ec.ECDSA(hashes.SHA384())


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
        (np.add if site < other else np.subtract)(result, mask, out=result)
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
