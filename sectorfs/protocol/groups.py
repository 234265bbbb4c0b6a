"""Named groups. A group is a name for a gid, and its members are the accounts that have the gid."""

from sectorfs.protocol.security import Applied
from sectorfs.protocol.sessions import Caller
from sectorfs.wire.messages import Message, Request


class Group(Message, frozen=True):
    name: str
    gid: int
    members: tuple[str, ...] = ()  # accounts


class AddGroup(Request[Applied], frozen=True):
    """Accounts that have the gid already are members too."""

    group: Group


class ChangeGroup(Request[Applied], frozen=True):
    """None leaves a field as it is."""

    name: str
    new_name: str | None = None
    gid: int | None = None
    members: tuple[str, ...] | None = None
    joining: tuple[str, ...] = ()
    leaving: tuple[str, ...] = ()


class RemoveGroup(Request[Applied], frozen=True):
    name: str


class ListGroups(Request[list[Group]], frozen=True):
    pass


class GetAccountIds(Request[Caller | None], frozen=True):
    """To the master: the uid and groups that the sender's account has now."""
