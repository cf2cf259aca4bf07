"""Certificates for the server, and a key pair for each site."""

import ipaddress
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_pem_private_key,
    load_ssh_public_key,
)
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

LIFETIME = timedelta(days=5 * 365)
AUTHORITY_LIFETIME = timedelta(days=30 * 365)
AUTHORITY_NAME = "FedSAP authority"


@dataclass(frozen=True)
class Certified:
    certificate: bytes
    key: bytes

    @classmethod
    def of(cls, certificate: x509.Certificate, key: ec.EllipticCurvePrivateKey) -> "Certified":
        private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        return cls(certificate.public_bytes(Encoding.PEM), private)


def new_authority() -> Certified:
    """The sites trust it, and for nothing but their connection to this server."""
    key = ec.generate_private_key(ec.SECP384R1())
    signs_only = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=True,
        encipher_only=False,
        decipher_only=False,
    )
    certificate = (
        _certificate(AUTHORITY_NAME, key, key, AUTHORITY_LIFETIME)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), True)
        .add_extension(signs_only, True)
    )
    return Certified.of(certificate.sign(key, hashes.SHA384()), key)


def new_server(hosts: Sequence[str], authority: Certified) -> Certified:
    """Make the server's certificate and key.

    Raises ValueError if the authority's key is not that of its certificate.
    """
    signer = load_pem_private_key(authority.key, None)
    key = ec.generate_private_key(ec.SECP384R1())
    trusted = x509.load_pem_x509_certificate(authority.certificate).public_key()
    if not isinstance(signer, ec.EllipticCurvePrivateKey) or signer.public_key() != trusted:
        raise ValueError("the key is another authority's")
    names = [_alternative(name) for name in dict.fromkeys([*hosts, "localhost", "127.0.0.1"])]
    certificate = (
        _certificate("FedSAP server", key, signer, LIFETIME)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
        .add_extension(x509.SubjectAlternativeName(names), False)
    )
    return Certified.of(certificate.sign(signer, hashes.SHA384()), key)


def hosts_of(certificate: x509.Certificate) -> list[str]:
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    return [str(name.value) for name in names]


def _certificate(
    subject: str,
    owner: ec.EllipticCurvePrivateKey,
    signer: ec.EllipticCurvePrivateKey,
    lifetime: timedelta,
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(_name(subject))
        .issuer_name(_name(AUTHORITY_NAME))
        .public_key(owner.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))  # Allows for a site whose clock is behind.
        .not_valid_after(now + lifetime)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(owner.public_key()), False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False
        )
    )


def as_flower_has_it(public_key: Path) -> bytes | None:
    """A `.pub` file's key in PEM; None if it holds no key that Flower takes."""
    with suppress(OSError, ValueError, UnsupportedAlgorithm):
        key = load_ssh_public_key(public_key.read_bytes())
        if isinstance(key, ec.EllipticCurvePublicKey):
            return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    return None


def site_keys() -> tuple[bytes, bytes]:
    """A private and a public key, in the OpenSSH form that Flower's node authentication reads."""
    key = ec.generate_private_key(ec.SECP384R1())
    return (
        key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()),
        key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + b"\n",
    )


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _alternative(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
