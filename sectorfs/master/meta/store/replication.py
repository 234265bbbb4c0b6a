"""Watching PostgreSQL's standbys, and applying the rules of standbys.py to the store."""

import contextlib
import errno
import logging
import math
from typing import TYPE_CHECKING, NoReturn

import msgspec
import trio

from sectorfs.base.tasks import open_tasks
from sectorfs.errors import SectorError, Unreachable, quoted
from sectorfs.master.meta.store import standbys
from sectorfs.master.meta.store.database import StoreFailed
from sectorfs.master.meta.store.standbys import (
    ACCEPT_KEY,
    STANDBYS_SETTING,
    KnownStandbys,
    Standby,
    StandbyReport,
)
from sectorfs.master.meta.store.store import Store

if TYPE_CHECKING:
    from sectorfs.master.meta.store.postgres import Postgres

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
ASK_SECONDS = 2.0
LATE_SECONDS = 5.0
GRACE_SECONDS = 15.0  # for which changes wait, while a new standby is being made synchronous

_SERVER = """
SELECT left(pg_walfile_name(pg_current_wal_lsn()), 8), pg_current_wal_flush_lsn() - '0/0',
    current_setting('synchronous_standby_names')"""
# An ordinary role sees only the names here, but it sees all of the slots. Subscribers, which have
# a database, and the programs that make backups cannot be promoted.
_CONNECTED = """
SELECT r.pid, r.application_name, COALESCE(r.replay_lsn, s.restart_lsn) - '0/0'
FROM pg_stat_replication r JOIN pg_stat_activity a USING (pid)
    LEFT JOIN pg_replication_slots s ON s.active_pid = r.pid
WHERE a.datid IS NULL AND r.application_name !~ '^(pg_basebackup|pg_receivewal|barman_)'
    AND r.pid NOT IN (SELECT pid FROM pg_stat_progress_basebackup)
    AND COALESCE(s.slot_name, '') !~ '^pg_basebackup_'"""
_IDLE_SLOTS = """
SELECT slot_name, restart_lsn - '0/0' FROM pg_replication_slots
WHERE slot_type = 'physical' AND NOT active AND restart_lsn IS NOT NULL"""
_STANDBY_POSITION = """
SELECT pg_postmaster_start_time(), pg_last_wal_replay_lsn() - '0/0' WHERE pg_is_in_recovery()"""


class StandbyMonitor:
    """Tells the store how far the standbys have come, and whether it must refuse changes.

    Create it before the store hands out an id.
    """

    def __init__(self, store: Store, database: "Postgres", accept_asynchronous: bool) -> None:
        self._store = store
        self._database = database
        self._accept_asynchronous = accept_asynchronous
        stored = store.setting(STANDBYS_SETTING)
        self._remembered = (
            msgspec.msgpack.decode(stored, type=KnownStandbys) if stored else KnownStandbys()
        )
        self._senders: set[int] | None = None  # the processes that served standbys at the last poll
        self._asked: list[Standby] = []
        self._refusing_from = -math.inf
        store.standby_position = 0
        timeline = self._remembered.timeline
        if timeline not in (self._poll().timeline, ""):
            store.skip_ids()  # a promoted standby may lack commits whose ids clients still hold

    async def run(self) -> NoReturn:
        await self._ask_servers()
        async with open_tasks() as nursery:
            nursery.start_soon(self._keep_asking)
            while True:
                if self._store.standby_position == self._store.committed:
                    self._poll()
                else:
                    await self._wait_for_standbys()
                await trio.sleep(POLL_SECONDS)

    def forget_absent(self) -> list[str]:
        seen = self._poll()
        absent = standbys.absent(self._remembered, seen)
        self._remember(standbys.remember(KnownStandbys(), seen))
        return absent

    async def _wait_for_standbys(self) -> None:
        """Waits until all standbys have what is committed now."""
        store, late_at = self._store, trio.current_time() + LATE_SECONDS
        position, seen = store.committed, self._poll()
        lsn = seen.lsn
        while why := standbys.obstacle(self._remembered, seen, lsn):
            if trio.current_time() > late_at:
                self._warn("standbys", f"deleted files keep their space, as {why}")
            await trio.sleep(POLL_SECONDS)
            seen = self._poll()
        await store.synced()
        store.standby_position = position
        store.warnings.pop("standbys", None)

    def _poll(self) -> StandbyReport:
        store = self._store
        store.rows("SELECT pg_stat_clear_snapshot()")  # or a transaction sees the same each time
        ((timeline, lsn, names),) = store.rows(_SERVER)
        senders = {pid: Standby(*standby) for pid, *standby in store.rows(_CONNECTED)}
        # A base backup looks like a standby for its first moment.
        known = senders.keys() if self._senders is None else self._senders & senders.keys()
        self._senders = set(senders)
        connected = [senders[pid] for pid in sorted(known)]
        slots = [Standby(*row) for row in store.rows(_IDLE_SLOTS)]
        seen = StandbyReport(
            timeline, lsn, names, connected, slots, self._asked, len(known) < len(senders)
        )
        self._remember(standbys.remember(self._remembered, seen))
        self._refuse_changes([] if self._accept_asynchronous else standbys.asynchronous(seen))
        return seen

    def _remember(self, remembered: KnownStandbys) -> None:
        if remembered != self._remembered:
            self._store.set_setting(STANDBYS_SETTING, msgspec.msgpack.encode(remembered))
            self._remembered = remembered

    def _refuse_changes(self, asynchronous: list[str]) -> None:
        if not asynchronous:
            self._store.refusal = None
            self._store.warnings.pop("asynchronous", None)
            self._refusing_from = trio.current_time() + GRACE_SECONDS
            return
        why = (
            f"the master refuses all changes, as PostgreSQL's standby {quoted(asynchronous[0])} is "
            "asynchronous, and a failover to it would lose some. List it in "
            f"synchronous_standby_names, or set `{ACCEPT_KEY} = true` in the master's config"
        )
        is_new = trio.current_time() < self._refusing_from
        self._store.refusal = Unreachable(why) if is_new else SectorError(errno.EROFS, why)
        self._warn("asynchronous", why)

    def _warn(self, subject: str, text: str) -> None:
        if self._store.warnings.get(subject) != text:
            log.warning("%s", text)
            self._store.warnings[subject] = text

    async def _keep_asking(self) -> NoReturn:
        while True:
            await trio.sleep(ASK_SECONDS)
            if self._store.standby_position != self._store.committed:
                await self._ask_servers()

    async def _ask_servers(self) -> None:
        async def ask_in_thread(server: dict[str, str]) -> None:
            await trio.to_thread.run_sync(ask, server, abandon_on_cancel=True)

        def ask(server: dict[str, str]) -> None:
            with (
                contextlib.suppress(StoreFailed),
                contextlib.closing(self._database.probe(server)) as other,
            ):
                for started, lsn in other.query(
                    _STANDBY_POSITION
                ):  # two names may lead to one server
                    found[started] = Standby(":".join(filter(None, server.values())), lsn or 0)

        found: dict[object, Standby] = {}
        async with open_tasks() as nursery:
            for server in self._database.other_servers():
                nursery.start_soon(ask_in_thread, server)
        self._asked = list(found.values())
