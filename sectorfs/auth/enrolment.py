"""A newcomer's side of logging in and joining. No secret is sent to a server that is not pinned."""

import errno
import re
import ssl
from pathlib import Path

from sectorfs.auth.certificates import new_key
from sectorfs.auth.credentials import fingerprint, save_credentials
from sectorfs.auth.revoked_masters import RevokedMasters
from sectorfs.auth.tokens import Token
from sectorfs.errors import SectorError, Unreachable
from sectorfs.protocol.security import GetCa, Join, Login
from sectorfs.wire.control import connect
from sectorfs.wire.identity import Role
from sectorfs.wire.messages import Reply, Request
from sectorfs.wire.tls import Credentials


class Anonymous(Credentials):
    """Shows no certificate. Without a CA it verifies none either."""

    def __init__(self, ca: bytes | None) -> None:
        super().__init__(Path())
        self._ca = ca

    def client_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False
        if self._ca is None:
            context.verify_mode = ssl.CERT_NONE
        else:
            context.load_verify_locations(cadata=self._ca.decode())
        return context


async def fetch_ca(security: str, expected: str) -> bytes:
    """The certificate of the server's CA, if its fingerprint is the one expected."""
    expected = re.sub(r"[\s:]", "", expected).lower()
    if not re.fullmatch("[0-9a-f]{64}", expected):
        raise SectorError(errno.EINVAL, "a fingerprint is 64 hexadecimal digits: copy it whole")
    try:
        async with connect(security, Anonymous(None), Role.ANONYMOUS) as connection:
            offered = await connection.call(GetCa())
    except Unreachable as error:
        raise Unreachable(str(error).replace(Role.ANONYMOUS, "security server")) from error
    try:
        # Written out afresh, so that nothing but the certificate that was hashed is trusted.
        ca = ssl.DER_cert_to_PEM_cert(ssl.PEM_cert_to_DER_cert(offered.decode())).encode()
    except ValueError:
        ca = b""
    if not ca or fingerprint(ca) != expected:
        raise SectorError(
            errno.EACCES,
            f"the server at {security} is not the expected cluster's, so nothing was sent to it: "
            "check the address with an admin",
        )
    return ca


async def ask_anonymously(security: str, ca: bytes, request: Request[Reply]) -> Reply:
    async with connect(security, Anonymous(ca), Role.SECURITY) as connection:
        return await connection.call(request)


async def log_in(security: str, ca: bytes, name: str, password: str, folder: Path) -> list[str]:
    """Fills the credentials folder, and returns the masters' addresses."""
    private_key, public_key = new_key()
    enrolled = await ask_anonymously(security, ca, Login(name, password, public_key))
    save_credentials(folder, ca, private_key, enrolled.certificates[0])
    RevokedMasters(Credentials(folder)).add(enrolled.revoked_masters)
    return enrolled.masters


async def join(token: Token, folders: list[Path]) -> list[str]:
    """Fills a credentials folder for each of the token's roles, and returns the masters."""
    ca = await fetch_ca(token.security, token.ca_digest.hex())
    keys = [new_key() for _ in folders]
    request = Join(token.secret, [public_key for _, public_key in keys])
    enrolled = await ask_anonymously(token.security, ca, request)
    for folder, (private_key, _), issued in zip(folders, keys, enrolled.certificates, strict=True):
        save_credentials(folder, ca, private_key, issued)
        RevokedMasters(Credentials(folder)).add(enrolled.revoked_masters)
    return enrolled.masters
