"""Writing a credentials folder, and reading whose it is without parsing a certificate."""

import errno
import hashlib
import os
import ssl
from pathlib import Path

import msgspec

from sectorfs.base.atomic import write_atomically
from sectorfs.base.locations import CA_FILE, IDENTITY_FILE
from sectorfs.errors import SectorError
from sectorfs.protocol.security import Issued
from sectorfs.wire.identity import Role

LINEAGE_BITS = 63


class Identity(msgspec.Struct, frozen=True):
    """The first line of the identity file, which PEM readers pass over. No peer ever sees it."""

    cluster: str
    role: Role
    name: str
    renew_after: int


def lineage_of(serial: int) -> int:
    """Returns a certificate's lineage: the part of its serial number that renewals keep.

    Revoking a lineage thus revokes a certificate together with all its renewals.
    """
    return serial >> LINEAGE_BITS


def read_identity(folder: Path) -> Identity:
    try:
        with open(folder / IDENTITY_FILE, "rb") as file:
            return msgspec.json.decode(file.readline(), type=Identity)
    except (OSError, msgspec.DecodeError) as error:
        raise _unreadable(folder, error) from error


def read_ca(folder: Path) -> bytes:
    try:
        return (folder / CA_FILE).read_bytes()
    except OSError as error:
        raise _unreadable(folder, error) from error


def _unreadable(folder: Path, error: Exception) -> SectorError:
    why = error.strerror if isinstance(error, OSError) else "they are damaged"
    return SectorError(errno.EACCES, f"cannot load the credentials in {folder}: {why}")


def fingerprint(ca: bytes) -> str:
    return hashlib.sha256(ssl.PEM_cert_to_DER_cert(ca.decode())).hexdigest()


def save_credentials(folder: Path, ca: bytes, private_key: bytes, issued: Issued) -> None:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=ca.decode())
    subject = dict(pair for part in context.get_ca_certs()[0]["subject"] for pair in part)  # type: ignore[misc]
    identity = Identity(subject["organizationName"], issued.role, issued.name, issued.renew_after)
    content = msgspec.json.encode(identity) + b"\n" + private_key + issued.certificate
    write_for_owner(folder / CA_FILE, ca, 0o644)
    write_for_owner(folder / IDENTITY_FILE, content, 0o600)


def write_for_owner(path: Path, content: bytes, mode: int) -> None:
    """Writes a file. Root gives it to the folder's owner, who would otherwise be locked out."""
    write_atomically(path, content, mode)
    if os.geteuid() == 0:
        owner = path.parent.stat()
        os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)
