"""The token that a new host joins with: where to go, which CA to trust, and a single-use secret."""

import base64
import errno
import zlib
from typing import Self

import msgspec

from sectorfs.errors import SectorError
from sectorfs.wire.identity import Role

SECRET_BYTES = 16
JOIN_ROLES = {  # the certificates that a token for each role gives
    Role.SLAVE: (Role.SLAVE, Role.SPE),
    Role.HOST: (Role.HOST,),
    Role.ADMIN: (Role.ADMIN,),
    Role.MASTER: (Role.MASTER,),
    Role.SPHERED: (Role.SPHERED,),
}
_PREFIX = "sector-"


class Token(msgspec.Struct, frozen=True, array_like=True):
    """What `sector token` prints and `sector join` reads."""

    security: str  # HOST:PORT
    role: Role
    name: str
    ca_digest: bytes
    secret: bytes

    def text(self) -> str:
        # zlib is here for its checksum, which tells a token cut short from one that was refused.
        packed = zlib.compress(msgspec.msgpack.encode(self))
        return _PREFIX + base64.urlsafe_b64encode(packed).decode().rstrip("=")

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            packed = base64.urlsafe_b64decode("".join(text.split()).removeprefix(_PREFIX) + "==")
            token = msgspec.msgpack.decode(zlib.decompress(packed), type=cls)
            if token.role in JOIN_ROLES:
                return token
        except (ValueError, zlib.error, msgspec.DecodeError):
            pass
        raise SectorError(
            errno.EINVAL, "this is not a whole token: copy the line that `sector token` printed"
        )
