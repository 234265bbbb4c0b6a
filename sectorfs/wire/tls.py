"""TLS 1.3 under the cluster's own CA.

A certificate's subject holds the cluster's id (O), a role (OU) and a name (CN). Peers are told
apart by role, never by host name, so addresses may change freely.
"""

import errno
import re
import ssl
from pathlib import Path
from typing import Any

from sectorfs.base.locations import CA_FILE, IDENTITY_FILE
from sectorfs.errors import SectorError
from sectorfs.wire.identity import Peer, Role

_REJECTED = re.compile("ALERT_.*(CERTIFICATE|UNKNOWN_CA|DECRYPT_ERROR)")


class Credentials:
    """A folder with the CA's certificate and our own. A renewal is picked up by itself."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._contexts: dict[tuple[bool, bool], tuple[int, ssl.SSLContext]] = {}

    def client_context(self) -> ssl.SSLContext:
        return self._context(server=False, allow_anonymous=False)

    def server_context(self, *, allow_anonymous: bool = False) -> ssl.SSLContext:
        return self._context(server=True, allow_anonymous=allow_anonymous)

    def _context(self, *, server: bool, allow_anonymous: bool) -> ssl.SSLContext:
        identity = self.folder / IDENTITY_FILE
        try:
            written = identity.stat().st_mtime_ns
            cached = self._contexts.get((server, allow_anonymous))
            if cached and cached[0] == written:
                return cached[1]
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
            context.load_verify_locations(self.folder / CA_FILE)
            context.load_cert_chain(identity)
        except OSError as error:
            raise SectorError(
                errno.EACCES, f"cannot load the credentials in {self.folder}: {error.strerror}"
            ) from error
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        context.verify_mode = ssl.CERT_OPTIONAL if allow_anonymous else ssl.CERT_REQUIRED
        if server:
            context.num_tickets = 0
        self._contexts[server, allow_anonymous] = (written, context)
        return context


def peer_from(certificate: dict[str, Any] | None, host: str) -> Peer:
    """Reads the peer's identity from a verified certificate, as `getpeercert` gives it."""
    if not certificate:
        return Peer(Role.ANONYMOUS, host=host)
    subject = dict(pair for part in certificate["subject"] for pair in part)
    try:
        role = Role(subject.get("organizationalUnitName", ""))
    except ValueError:
        raise SectorError(errno.EACCES, f"the certificate of {host} states no role") from None
    return Peer(role, subject["commonName"], int(certificate["serialNumber"], 16), host)


def certificate_refusal(error: BaseException) -> SectorError | None:
    """The refusal behind a broken stream, if it broke over a certificate, theirs or ours."""
    cause = error.__cause__
    if isinstance(cause, ssl.SSLCertVerificationError):
        why = f"its certificate is not valid for this cluster ({cause.verify_message})"
    elif isinstance(cause, ssl.SSLError) and _REJECTED.search(cause.reason or ""):
        why = "it rejects our certificate, which has expired or is another cluster's"
    else:
        return None
    return SectorError(
        errno.EACCES,
        f"{why}: check the address and the clocks. An account must then log in again, and a host "
        "whose certificate has expired needs a new one: see `sector cert issue --help`",
    )


def require_role(peer: Peer, *roles: Role) -> None:
    if peer.role not in roles:
        wanted = " or ".join(roles)
        raise SectorError(errno.EACCES, f"{peer} is refused: this needs the role {wanted}")
