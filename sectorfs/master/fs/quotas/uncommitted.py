"""Limits what an account keeps on the slaves by writing extents and never committing them.

A writer commits an extent within moments. So each round lists what lies under the accounts' grants
that have been open since the round before. If the extents that two rounds in a row find
uncommitted do not fit in the account's quota, their grants are closed, which deletes them.

Trusted hosts and jobs write through Sector's own programs, which commit or give up by themselves.
"""

import contextlib
import logging
import math
from collections import Counter, defaultdict
from typing import NoReturn

import trio

from sectorfs.base.sizes import format_size
from sectorfs.errors import SectorError, quoted
from sectorfs.master.fs.quotas.meter import QuotaMeter
from sectorfs.master.fs.quotas.table import QuotaKind, QuotaTable
from sectorfs.master.meta.store.database import StoreFailed
from sectorfs.master.replicas.catalog import PAGE
from sectorfs.master.replicas.placement import DURABLE_COPIES
from sectorfs.master.replicas.service import Replicas
from sectorfs.master.sessions.authority import Authority
from sectorfs.master.sessions.sessions import Sessions
from sectorfs.protocol.cluster import ListExtents
from sectorfs.protocol.extents import GRANT_ID_BYTES
from sectorfs.protocol.namespace import ROOT_INO
from sectorfs.protocol.security import Account, Event
from sectorfs.wire.identity import Role

log = logging.getLogger(__name__)

ROUND_SECONDS = 10.0
LISTING_SECONDS = 5.0
PAUSE_SECONDS = 0.002  # between two listings
IN_FLIGHT = 128 << 20  # that a writer on a slow link may have, even with no room left
MOST_PENDING = 1 << 16  # extents of one account


class UncommittedLimit:
    """Closes the grants of an account that holds too much under them."""

    def __init__(
        self,
        table: QuotaTable,
        meter: QuotaMeter,
        replicas: Replicas,
        sessions: Sessions,
        authority: Authority,
    ) -> None:
        self._table = table
        self._meter = meter
        self._replicas = replicas
        self._state = replicas.state
        self._sessions = sessions
        self._authority = authority

    async def run(self) -> NoReturn:
        grants: set[bytes] = set()
        pending: set[bytes] = set()
        while True:
            await trio.sleep(ROUND_SECONDS)
            earlier_grants, earlier, grants, pending = grants, pending, set(), set()
            for account, owners in self._open_grants().items():
                if self._room(account) == math.inf:
                    continue
                grants.update(owners)
                found = await self._list([each for each in owners if each in earlier_grants])
                pending.update(found)
                is_flood = len(found) > MOST_PENDING
                stale = {id: size for id, size in found.items() if id in earlier or is_flood}
                size = sum(stale.values()) // DURABLE_COPIES
                if is_flood or size > self._room(account) + IN_FLIGHT:
                    self._close(account, {id[:GRANT_ID_BYTES] for id in stale}, owners, size)

    def _open_grants(self) -> dict[Account, dict[bytes, bytes]]:
        """Each account's grants, with their sessions."""
        found = defaultdict[Account, dict[bytes, bytes]](dict)
        if self._table and self._authority.has_policy:
            accounts = {account.name: account for account in self._authority.policy.accounts}
            for session in self._sessions.by_id.values():
                if session.peer.role is Role.ACCOUNT and session.peer.name in accounts:
                    for grant in self._state.grants.of_session(session.id):
                        found[accounts[session.peer.name]][grant] = session.id
        return found

    def _room(self, account: Account) -> float:
        """The most that the account could commit, by its own quota and those of its folders."""
        room = sum(map(self._room_in, account.write))
        if account.uid in self._table.users:
            return min(room, max(0, self._meter.room((QuotaKind.USER, account.uid)).size))
        return room

    def _room_in(self, path: str) -> float:
        tree, ino = self._state.tree, ROOT_INO
        for name in filter(None, path.encode().split(b"/")):
            ino = child.ino if (child := tree.child(ino, name)) and child.is_folder else ino
            if not (child and child.is_folder):
                break
        keys = self._table.keys_for(tree.usage.path(ino), -1)
        return max(0, min((self._meter.room(key).size for key in keys), default=math.inf))

    async def _list(self, grants: list[bytes]) -> Counter[bytes]:
        """The uncommitted extents under the grants, with the bytes of all their copies."""
        found: Counter[bytes] = Counter()
        for slave in list(self._state.registry.live()) if grants else ():
            with contextlib.suppress(trio.TooSlowError):
                for grant in grants:
                    await self._list_on(slave.id, grant, found)
        return found

    async def _list_on(self, slave: int, grant: bytes, found: Counter[bytes]) -> None:
        after, state = b"", self._state
        while len(found) <= MOST_PENDING:
            await trio.sleep(PAUSE_SECONDS)
            try:
                with trio.fail_after(LISTING_SECONDS):
                    listing = ListExtents(after, grant, PAGE, True)
                    page = await self._replicas.slave_connection(slave).call(listing)
            except StoreFailed:
                raise
            except SectorError:
                return
            committed = state.catalog.find_all(page.extents)
            for id, length in zip(page.extents, page.lengths, strict=False):
                if id not in committed and not state.grants.has_tombstone(id):
                    found[id] += length
            if not (page.more and page.extents):
                return
            after = page.extents[-1]

    def _close(
        self, account: Account, grants: set[bytes], owners: dict[bytes, bytes], size: int
    ) -> None:
        with self._state.store.transaction():
            for grant in sorted(grants):
                self._replicas.close_grant(owners[grant], grant)
        what = (
            f"{format_size(size)} that it wrote and did not commit pass its quota, and are deleted"
        )
        log.warning("the account %s: %s", quoted(account.name), what)
        self._authority.audit(Event.REFUSAL, f"account {account.name}", what)
