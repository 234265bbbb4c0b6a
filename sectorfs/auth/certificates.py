"""Keys and X.509 certificates, in the form that wire/tls.py reads."""

import errno
import secrets
from datetime import UTC, datetime

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from sectorfs.auth.credentials import LINEAGE_BITS
from sectorfs.errors import SectorError
from sectorfs.protocol.security import Issued
from sectorfs.wire.identity import Role

DAY = 86400
CA_SECONDS = 30 * 365 * DAY
MEMBER_SECONDS = 180 * DAY
LOGIN_SECONDS = DAY
CLOCK_SKEW = 3600
CA_KEY_BYTES = 31  # any such number is below the order of the curve
CURVE = ec.SECP256R1()


def new_key() -> tuple[bytes, bytes]:
    """A private key as PEM, and the public key to have certified."""
    key = ec.generate_private_key(CURVE)
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    public = key.public_key().public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    return private, public


def lifetime(role: Role) -> int:
    return LOGIN_SECONDS if role is Role.ACCOUNT else MEMBER_SECONDS


class Issuer:
    """The CA of one cluster, which signs certificates."""

    def __init__(self, cluster: str, ca_key: bytes) -> None:
        self._key = ec.derive_private_key(int.from_bytes(ca_key), CURVE)
        self._organization = x509.NameAttribute(NameOID.ORGANIZATION_NAME, cluster)
        self._name = x509.Name(
            [self._organization, x509.NameAttribute(NameOID.COMMON_NAME, "Sector CA")]
        )

    def own_certificate(self, now: float) -> bytes:
        builder = (
            self._builder(self._name, self._key.public_key(), now, CA_SECONDS)
            .serial_number(x509.random_serial_number())
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_usage(ca=True), critical=True)
        )
        return self._sign(builder)

    def issue(self, role: Role, name: str, lineage: int, public_key: bytes, now: float) -> Issued:
        subject = x509.Name(
            [
                self._organization,
                x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, role.value),
                x509.NameAttribute(NameOID.COMMON_NAME, name),
            ]
        )
        purposes = [ExtendedKeyUsageOID.CLIENT_AUTH, ExtendedKeyUsageOID.SERVER_AUTH]
        builder = (
            self._builder(subject, _load_public_key(public_key), now, lifetime(role))
            .serial_number(lineage << LINEAGE_BITS | secrets.randbits(LINEAGE_BITS))
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_usage(ca=False), critical=True)
            .add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
        )
        return Issued(role, name, self._sign(builder), int(now) + lifetime(role) // 6)

    def _builder(
        self, subject: x509.Name, key: ec.EllipticCurvePublicKey, now: float, seconds: int
    ) -> x509.CertificateBuilder:
        authority = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        return (
            x509.CertificateBuilder()
            .subject_name(subject)
            .issuer_name(self._name)
            .public_key(key)
            .not_valid_before(datetime.fromtimestamp(now - CLOCK_SKEW, UTC))
            .not_valid_after(datetime.fromtimestamp(now + seconds, UTC))
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
            .add_extension(authority, critical=False)
        )

    def _sign(self, builder: x509.CertificateBuilder) -> bytes:
        return builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def _load_public_key(encoded: bytes) -> ec.EllipticCurvePublicKey:
    try:
        key = serialization.load_der_public_key(encoded)
    except (ValueError, UnsupportedAlgorithm) as error:
        raise SectorError(errno.EINVAL, "the key to certify cannot be read") from error
    if not isinstance(key, ec.EllipticCurvePublicKey) or key.curve.name != CURVE.name:
        raise SectorError(errno.EINVAL, "the key to certify must be a P-256 key")
    return key


def _usage(*, ca: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=not ca,
        key_cert_sign=ca,
        crl_sign=ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
