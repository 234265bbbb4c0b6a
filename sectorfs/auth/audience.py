"""Comparing whom two inodes admit, without knowing who is in which group.

The trash, snapshots and jobs' outputs must not admit anyone whom some other inode kept out. Owners
are left out of the comparison, since an owner can give itself any right.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from sectorfs.auth import acls
from sectorfs.auth.acls import AclEntry
from sectorfs.auth.permissions import Owned


@dataclass(frozen=True, slots=True)
class Audience:
    """The rights that an inode's mode and ACL give to all but its owner, with the mask applied."""

    users: dict[int, int]
    groups: dict[int, int]  # the owning one too
    others: int

    @classmethod
    def of(cls, inode: Owned, join: Callable[[int, int], int] = operator.or_) -> Self:
        """`join` makes one of two entries, if the owning group is named too."""
        mask, others = inode.mode >> 3 & 0o7, inode.mode & 0o7
        if not (inode.acl and mask):
            return cls({}, {inode.gid: mask}, others)
        users, groups = dict[int, int](), dict[int, int]()
        for tag, rights, id in acls.unpack_entries(inode.acl):
            if tag != acls.USER:
                gid = id if tag == acls.GROUP else inode.gid
                groups[gid] = join(groups.get(gid, 0), rights & mask)
            elif id != inode.uid:
                users[id] = rights & mask
        return cls(users, groups, others)

    @property
    def least(self) -> int:
        """What a user who is not named has, whatever that user's groups are."""
        return functools.reduce(operator.and_, self.groups.values(), self.others)

    @property
    def most(self) -> int:
        """What such a user may have."""
        return functools.reduce(operator.or_, self.groups.values(), self.others)

    @property
    def everyones(self) -> int:
        return functools.reduce(operator.and_, self.users.values(), self.least)

    def beyond(self, other: Self) -> int:
        """The rights that somebody may have here, and lack in the other."""
        most, least = self.most, other.least
        extra = self.others & ~other.others
        for uid in self.users.keys() | other.users.keys():
            extra |= self.users.get(uid, most) & ~other.users.get(uid, least)
        for gid in self.groups.keys() | other.groups.keys():
            extra |= self.groups.get(gid, self.others) & ~other.groups.get(gid, least)
        return extra


def rights_beyond(inode: Owned, other: Owned) -> int:
    """The rights that somebody may have in `inode`, and lack in `other`."""
    return Audience.of(inode).beyond(Audience.of(other))


def narrowed(inode: Owned, limit: Owned) -> tuple[int, bytes]:
    """A mode and an `acl` for the inode that give nobody a right that either of the two denies."""
    # An entry with w and another with x do not add up to the right to remove a name.
    one, other = Audience.of(inode, max), Audience.of(limit, max)
    floor, other_floor, others = one.least, other.least, one.others & other.others

    def common(ours: dict[int, int], theirs: dict[int, int]) -> dict[int, int]:
        ids = sorted(ours.keys() | theirs.keys())
        return {id: ours.get(id, floor) & theirs.get(id, other_floor) for id in ids}

    users, groups = common(one.users, other.users), common(one.groups, other.groups)
    own_group, kept = groups.pop(inode.gid), inode.mode & ~0o077
    if not (users or groups):
        return kept | own_group << 3 | others, b""
    entries = [
        *(AclEntry(acls.USER, rights, uid) for uid, rights in users.items()),
        AclEntry(acls.OWNING_GROUP, own_group),
        *(AclEntry(acls.GROUP, rights, gid) for gid, rights in groups.items()),
    ]
    # With an empty mask the entries would not count, and those whom they shut out would be others.
    mask = functools.reduce(operator.or_, (entry.rights for entry in entries), others)
    if not mask or len(entries) + 3 > acls.MAX_ACL_ENTRIES:
        return kept, b""
    return kept | mask << 3 | others, acls.pack_entries(entries)
