"""A site's key for one run's secure sums, and its check on the other sites' keys."""

from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.serialization import load_ssh_private_key, load_ssh_public_key

from fedsap_app.client.site import Site
from fedsap_app.common.errors import PublicError
from fedsap_app.common.files import replacing
from fedsap_app.common.names import KEY_FILES, tidy
from fedsap_app.common.stored import RESTORE, damaged
from fedsap_app.protocol.masks import announce_key, is_signed
from fedsap_app.protocol.messages import Cohort
from fedsap_app.runs.progress import MaskKey


def private_mask_key(site: Site) -> X25519PrivateKey:
    path = site.state / "mask.key"
    if not path.exists():
        with replacing(path) as scratch:
            scratch.touch(0o600)
            scratch.write_bytes(X25519PrivateKey.generate().private_bytes_raw())
    try:
        return X25519PrivateKey.from_private_bytes(path.read_bytes())
    except ValueError:
        raise damaged(path, RESTORE) from None


def public_mask_key(site: Site, experiment: str) -> MaskKey:
    identity = load_ssh_private_key(site.identity.read_bytes(), None) if site.identity else None
    assert identity is None or isinstance(identity, ec.EllipticCurvePrivateKey)
    return announce_key(private_mask_key(site), site.name, experiment, identity)


def check_cohort(site: Site, experiment: str, cohort: Cohort) -> None:
    """A site with a policy masks only with sites whose public keys its owner holds."""
    own = cohort.keys.get(site.name)
    if (
        own is None
        or bytes.fromhex(own.public) != private_mask_key(site).public_key().public_bytes_raw()
    ):
        raise PublicError("the secure sum does not have its key.")
    if site.peers is None:
        return
    known = {tidy(path.stem): path for path in site.peers.glob(KEY_FILES)}
    for name in sorted(cohort.keys.keys() - {site.name}):
        identity = _public_key(known[name]) if name in known else None
        if not (identity and is_signed(cohort.keys[name], name, experiment, identity)):
            raise PublicError(
                f"it cannot tell that a mask key is {name}'s. Its owner must get {name}.pub from "
                "that site, and put it in peers/."
            )


def _public_key(path: Path) -> ec.EllipticCurvePublicKey | None:
    try:
        key = load_ssh_public_key(path.read_bytes())
    except (ValueError, UnsupportedAlgorithm):
        return None
    return key if isinstance(key, ec.EllipticCurvePublicKey) else None
