"""Where the masters and the security server are.

The security server keeps the list. Masters announce themselves to it, and pass the list on. An
address only says where to call: whoever answers must still show a certificate of the right role.
"""

from typing import Annotated

import msgspec

from sectorfs.wire.identity import Role
from sectorfs.wire.messages import Message, Request

MAX_ADDRESSES = 32  # in use, and as many former ones

Address = Annotated[
    str, msgspec.Meta(pattern=r"(?a)\A([\w.-]+|\[[\w:.%-]+\]):[0-9]{1,5}\Z", max_length=260)
]


class ListedAddress(Message, frozen=True):
    """One address of a master, or of the security server."""

    role: Role
    address: Address
    name: str = ""  # of the master that announced it


class AddressList(Message, frozen=True):
    """All the addresses, as of one version. A later list has a higher one."""

    version: int = 0
    listed: Annotated[tuple[ListedAddress, ...], msgspec.Meta(max_length=MAX_ADDRESSES)] = ()
    # No longer in use, though configs may still name them.
    former: Annotated[tuple[Address, ...], msgspec.Meta(max_length=MAX_ADDRESSES)] = ()

    def of(self, role: Role) -> list[str]:
        return [entry.address for entry in self.listed if entry.role is role]


class WatchAddresses(Request[AddressList], frozen=True):
    """To the security server or the master.

    Answers once the list differs from `version`, or after some seconds.
    """

    version: int = -1


class AnnounceMaster(Request[None], frozen=True):
    """A master that serves or stands by tells the security server where it listens."""

    host: str  # the IP address that it is bound to; if that is a wildcard, the caller's counts
    port: int
    database: str = ""  # tells databases apart; empty from a standby, which follows another master


class AddAddresses(Request[None], frozen=True):
    addresses: list[ListedAddress]


class RemoveAddresses(Request[None], frozen=True):
    """They need not be listed: one that only configs name is tried last from then on."""

    addresses: list[Address]
