"""Reserving space for the writes in a client's log, whose calls return before they are stored.

Each slave keeps a reserve that ordinary writes may not use (`protocol.cluster.reserve`). The
reservations share a part of that, so a log can be stored even if others fill the cluster first.
None is given once the cluster is nearly full. A write then goes the ordinary way, on which its own
`close` reports the lack of room.
"""

import errno
import os
from dataclasses import dataclass, field
from typing import NamedTuple

import trio

from sectorfs.errors import SectorError
from sectorfs.master.fs.access import Access, EffectiveUser
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.store.database import SuppressRefusal
from sectorfs.master.replicas.service import Replicas
from sectorfs.master.sessions.session import SessionState
from sectorfs.protocol.changes import RESERVATION_SECONDS, Reservation, ReserveSpace, SpaceWanted


class _ReservationKey(NamedTuple):
    session: bytes
    uid: int
    policy_root: int


class _ReservedBytes(NamedTuple):
    size: int  # of one copy
    until: float


@dataclass
class Reservations:
    """Answers ReserveSpace. It stores nothing, since a client that reconnects asks again."""

    access: Access
    replicas: Replicas
    _held: dict[_ReservationKey, _ReservedBytes] = field(default_factory=dict)

    def reserve_space(self, request: ReserveSpace, session: SessionState) -> Reservation:
        if not self.may_reserve(request.wanted, session):
            raise SectorError(errno.EACCES, "only a user who may write there may reserve space")
        return self.reserve(request.wanted, session)

    def may_reserve(self, wanted: SpaceWanted, session: SessionState) -> bool:
        """Whether the user may write in the folder, or has a lease below it, which shows that."""
        if wanted.size <= 0:
            return True
        tree, root = self.access.tree, wanted.policy_root
        with SuppressRefusal():
            user = self.access.user(session, wanted.caller)
            for folder, held in self.access.folders.held.items():
                is_own = held.holder == session.id and held.user.uid == user.uid
                if is_own and tree.is_below(folder, root):
                    return True
            user.require(tree.get(root), os.W_OK)
            return True
        return False

    def reserve(self, wanted: SpaceWanted, session: SessionState) -> Reservation:
        user = self.access.user(session, wanted.caller)
        root = self.access.tree.get(wanted.policy_root)
        user.require_path_to(root)
        key, now = _ReservationKey(session.id, user.uid, root.ino), trio.current_time()
        self._held.pop(key, None)
        placement = self.replicas.place(root.ino, session.peer.host)
        if wanted.size <= 0:
            return Reservation(0, placement)
        self._held = {other: held for other, held in self._held.items() if held.until > now}
        size = max(0, min(wanted.size, self._available(user, root)))
        self._held[key] = _ReservedBytes(size, now + RESERVATION_SECONDS)
        return Reservation(size, placement)

    def _available(self, user: EffectiveUser, root: Inode) -> int:
        """The most that the user may reserve below the folder.

        Half of what is left stays for the next client.
        """
        reserved = sum(held.size for held in self._held.values())
        return (self.replicas.reservable(root.ino) - reserved) // 2
