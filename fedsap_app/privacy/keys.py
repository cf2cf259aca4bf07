"""A site's key for one run's secure sums, and its check on the other sites' keys."""

import json
from dataclasses import dataclass
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.serialization import load_ssh_private_key, load_ssh_public_key

from fedsap_app.common.errors import PublicError
from fedsap_app.common.files import write_atomically, write_secret
from fedsap_app.common.names import KEY_FILES, tidy
from fedsap_app.common.stored import RESTORE, damaged, read_stored
from fedsap_app.privacy.cohort import Cohort, MaskKey
from fedsap_app.privacy.masks import announce_key, is_signed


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
        if (
            present := checked | {name: key.public for name, key in cohort.keys.items()}
        ) != checked:
            write_atomically(record, json.dumps(present))


def _public_key(path: Path) -> ec.EllipticCurvePublicKey | None:
    try:
        key = load_ssh_public_key(path.read_bytes())
    except (ValueError, UnsupportedAlgorithm):
        return None
    return key if isinstance(key, ec.EllipticCurvePublicKey) else None
