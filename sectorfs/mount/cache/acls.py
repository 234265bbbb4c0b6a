"""The ACLs and capabilities of the inodes that the kernel knows. No I/O, and no clock.

The kernel asks for an inode's ACL whenever it checks a user who is not the owner, and for its
capability before every write. Both come with the attributes. So the answer is what the latest
attributes said, and the hooks give it without Python for the many inodes that have neither.
"""

from sectorfs.auth.acls import inode_xattrs
from sectorfs.protocol.namespace import Attr


class KnownAcls:
    """An inode is in `attrs` if it has an ACL or a capability, or with None if it may have."""

    def __init__(self) -> None:
        self.attrs: dict[int, Attr | None] = {}  # `kernel/_hooks.c` reads it
        self._expiring: set[int] = set()
        self._expiring_next: set[int] = set()

    def note(self, attr: Attr, *, is_current: bool) -> None:
        """Records attributes. Unless they are known to be current, they do not end a doubt."""
        ino = attr.ino
        if not is_current and self.attrs.get(ino, attr) is None:
            return
        self._expiring.discard(ino)
        self._expiring_next.discard(ino)
        if attr.acl or attr.default_acl or attr.capability:
            self.attrs[ino] = attr
        else:
            self.attrs.pop(ino, None)

    def changed(self, ino: int, *, is_open: bool) -> None:
        """Only fresh attributes can tell what the inode has now."""
        if not (is_open or ino in self.attrs):  # the kernel may not have it, and never forget it
            self._expiring_next.add(ino)
        self.attrs[ino] = None

    def forgotten(self, ino: int) -> None:
        """This may come after a new lookup of the inode, so the entry stays for a while."""
        if ino in self.attrs:
            self._expiring_next.add(ino)

    def expire(self) -> None:
        """Call it at intervals that are longer than the kernel may keep attributes."""
        for ino in self._expiring:
            self.attrs.pop(ino, None)
        self._expiring, self._expiring_next = self._expiring_next - self._expiring, set()


def acls_differ(one: Attr | None, other: Attr | None) -> bool:
    return (inode_xattrs(one) if one else {}) != (inode_xattrs(other) if other else {})
