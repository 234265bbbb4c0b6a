"""Refuses the requests that would pass a quota, and never a batch whose calls have returned.

A request is judged by what it adds on balance, once it has run, so one that replaces a file or
frees space passes. A refusal rolls it back. The master's own work is never refused.

A client's log cannot be judged that way. So for each session with a lease under a quota, a *margin*
of the quota stays free, as large as the most that a log can hold. The margins are kept thus:

| When the room would fall below the margins | What happens                                      |
|--------------------------------------------|---------------------------------------------------|
| by a new lease                             | It is not granted, so changes go singly           |
| by a batch                                 | It applies, and its client gives its leases back  |
| by any other request                       | It recalls the leases, and then runs again        |

Only a client that sends more than its margin after it was told to stop has a batch refused.
"""

import contextlib
import errno
import functools
import math
from collections.abc import AsyncIterator
from typing import Any

import trio

from sectorfs.base.sizes import counted, format_size
from sectorfs.errors import SectorError, quoted
from sectorfs.master.fs.folder_leases import FolderLeaseManager
from sectorfs.master.fs.quotas.meter import QuotaAmount, QuotaMeter, QuotaRoom
from sectorfs.master.fs.quotas.table import JOB_FACTOR, QuotaKey, QuotaKind, QuotaTable
from sectorfs.master.meta.changes import SessionEnded
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.sessions.dispatcher import MustWait
from sectorfs.master.sessions.session import SessionState
from sectorfs.protocol.changes import ApplyBatch
from sectorfs.protocol.jobs import WriteResult
from sectorfs.protocol.namespace import ROOT_INO
from sectorfs.protocol.quotas import UNSENT_BYTES, UNSENT_FILES
from sectorfs.wire.messages import Request

CLOSING_SECONDS = 1.0  # a program's `close` reaches the master later than its next call may
CLOSING_POLL_SECONDS = 0.02


class QuotaEnforcer:
    """Checks each request's growth, and keeps the margins of the sessions that hold leases."""

    def __init__(
        self,
        store: Store,
        tree: Tree,
        table: QuotaTable,
        meter: QuotaMeter,
        leases: FolderLeaseManager,
    ) -> None:
        self._tree = tree
        self._store = store
        self._table = table
        self._meter = meter
        self._leases = leases
        # The sessions that have a margin, with what each has used of it. Some may have no lease by
        # now, which is found out only when it matters.
        self._margins: dict[QuotaKey, dict[bytes, QuotaAmount]] = {}
        self._awaited: dict[int, float] = {}  # until when each open orphan's close is waited for
        for folder, held in leases.held.items() if table else ():
            for key in self._keys_under(folder, held.user.uid):
                self._margins.setdefault(key, {})[held.holder] = QuotaAmount()
        store.changes.subscribe_after((SessionEnded,), self._sessions_ended)

    def admit_lease(self, session: SessionState, folder: int, uid: int) -> bool:
        """Sets the session's margins aside, and returns False if there is no room for them."""
        keys = self._keys_under(folder, uid) if self._table else []
        if not all(self._has_margins(key, self._meter.room(key), session.id) for key in keys):
            return False
        for key in keys:
            self._margins.setdefault(key, {})[session.id] = QuotaAmount()
        return True

    def check_request(self, request: Request[Any], session: SessionState) -> None:
        """For a request that has run, in its transaction."""
        if isinstance(request, ApplyBatch):
            return
        for key, more in self._meter.growth().items():
            room = self._meter.room(key)
            if not self._has_margins(key, room):
                top = key[1] if key[0] is QuotaKind.FOLDER else ROOT_INO
                self._leases.require_all_free(session, top, self._leased_under(key))
            # A user must still be told why a job has failed.
            if _passes(more, room) and not isinstance(request, WriteResult):
                self._await_closes(key)
                raise self.refusal(key, by_size=more.size > 0 > room.size)

    def check_batch(self, session: SessionState) -> bool:
        """For a batch that has been applied. Returns whether its client must give its leases up."""
        must_stop = False
        for key, more in self._meter.growth().items():
            margins, room = self._margins.setdefault(key, {}), self._meter.room(key)
            if (used := margins.get(session.id)) is None:  # no lease of its own allowed this
                if _passes(more, room) or not self._has_margins(key, room):
                    raise self.refusal(key, by_size=more.size > 0 and room.size < math.inf)
                continue
            if self._has_margins(key, room, session.id):
                margins[session.id] = QuotaAmount()
                continue
            used = QuotaAmount(used.size + more.size, used.files + more.files)
            quota = self._table.get(key)
            by_size = bool(quota.size) and used.size > UNSENT_BYTES
            if by_size or (quota.files and used.files > UNSENT_FILES):
                raise self.refusal(key, by_size=by_size)
            self._store.after(functools.partial(margins.update, {session.id: used}))
            must_stop = True
        return must_stop

    def refusal(self, key: QuotaKey, *, by_size: bool, named_as: int = 0) -> SectorError:
        (kind, id), quota = key, self._table.get(key)
        limit = format_size(quota.size) if by_size else counted(quota.files, "file")
        if kind is QuotaKind.JOBS:
            return SectorError(
                errno.EDQUOT,
                f"the working files of uid {id}'s jobs would pass {limit}, which is {JOB_FACTOR} "
                "times that user's quota: run less at once, free ended jobs' results with "
                "`sphere clean`, or ask an admin for more",
            )
        path = self._tree.path(named_as or id) if kind is QuotaKind.FOLDER else None
        whose = f"uid {id}" if kind is QuotaKind.USER else quoted(path or b"the folder")
        return SectorError(
            errno.EDQUOT,
            f"this would pass the quota of {whose}, which is {limit}: "
            "delete files, or ask an admin for more",
        )

    def _has_margins(self, key: QuotaKey, room: QuotaRoom, also: bytes | None = None) -> bool:
        """Whether the room holds each session's margin. `also` counts as one of those sessions."""
        margins = self._margins.get(key, {})

        def has_room() -> bool:
            count = len(margins) + (also is not None and also not in margins)
            is_free = room.size >= count * UNSENT_BYTES and room.files >= count * UNSENT_FILES
            return is_free or not count

        if has_room():
            return True
        if margins.keys() - {also}:
            holders = {self._leases.held[folder].holder for folder in self._leased_under(key)}
            for session in margins.keys() - holders - {also}:
                del margins[session]
        return has_room()

    def _keys_under(self, folder: int, uid: int) -> list[QuotaKey]:
        return self._table.keys_for(self._tree.usage.path(folder), uid)

    def _leased_under(self, key: QuotaKey) -> list[int]:
        margins, leases = self._margins.get(key, {}), self._leases.held.items()
        return [
            folder
            for folder, held in leases
            if held.holder in margins and key in self._keys_under(folder, held.user.uid)
        ]

    def _await_closes(self, key: QuotaKey) -> None:
        """Gives a removed file that still seems to be open a moment to be closed."""
        now, inos = trio.current_time(), [each.ino for each in self._meter.open_orphans(key)]
        self._awaited = {ino: until for ino, until in self._awaited.items() if self._tree.find(ino)}
        if any(self._awaited.setdefault(ino, now + CLOSING_SECONDS) > now for ino in inos):
            raise MustWait(_pause())

    def _sessions_ended(self, changes: list[SessionEnded]) -> None:
        for key, margins in list(self._margins.items()):
            for change in changes:
                margins.pop(change.session, None)
            if not margins:
                del self._margins[key]


def _passes(more: QuotaAmount, room: QuotaRoom) -> bool:
    return more.size > 0 > room.size or more.files > 0 > room.files


@contextlib.asynccontextmanager
async def _pause() -> AsyncIterator[None]:
    await trio.sleep(CLOSING_POLL_SECONDS)
    yield
