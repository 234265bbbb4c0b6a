"""Answering for `.cluster/clients` and `user.sector.holders`.

Nothing here waits for a lease, since these requests are how an admin frees one.
"""

import contextlib
import errno
import logging
from collections.abc import Iterable, Iterator

import trio
from msgspec.structs import replace

from sectorfs.base.sizes import counted
from sectorfs.base.tasks import open_tasks
from sectorfs.errors import SectorError, quoted
from sectorfs.master.clients.paths import VisiblePaths
from sectorfs.master.fs.access import EffectiveUser
from sectorfs.master.fs.filesystem import MasterFileSystem
from sectorfs.master.fs.xattrs import MAX_VALUE
from sectorfs.master.meta.inode import Inode
from sectorfs.master.replicas.pacing import run_in_turns
from sectorfs.master.sessions.session import SessionState
from sectorfs.master.sessions.sessions import Sessions
from sectorfs.protocol.bulk import BULK_HANDLES
from sectorfs.protocol.client_texts import describe_holder, one_line
from sectorfs.protocol.clients import (
    MAX_HOLDINGS,
    ClientDetails,
    ClientState,
    ClientSummary,
    DescribeClient,
    EvictClient,
    FileUse,
    HeldLock,
    LeasedPath,
    LeaseKind,
    ListClients,
    OpenPath,
    ReportUse,
    UseReport,
)
from sectorfs.protocol.namespace import ROOT_INO
from sectorfs.protocol.security import Event
from sectorfs.protocol.sessions import Caller, Handle
from sectorfs.wire.identity import Role
from sectorfs.wire.rpc import Connection, Routes

log = logging.getLogger(__name__)

REPORT_SECONDS = 2.0  # for a client to say what it has open
RETURN_SECONDS = 3.0  # after the master's start, in which every live client connects again


class ClientService:
    """Describes and evicts clients."""

    def __init__(self, fs: MasterFileSystem, sessions: Sessions) -> None:
        self.evictions = 0  # in this term
        self._fs = fs
        self._sessions = sessions
        self._authority = fs.access.authority
        self._all_back_by = trio.current_time() + RETURN_SECONDS

    def add_routes(self, routes: Routes) -> None:
        routes.add(ListClients, self._list)
        routes.add(DescribeClient, self._describe)
        routes.add(EvictClient, self._evict)

    async def holders(self, inode: Inode) -> str | None:
        """The value of `user.sector.holders`. The clients with locks come first."""
        if not inode.is_file:
            return None
        await self._wait_for_returns()
        ino, by_id = inode.ino, self._sessions.by_id
        asked = {*self._sessions.handles.holders(ino)}
        asked |= {by_id[held.session] for held in self._fs.locks.on_file(ino)}
        if (lease := self._fs.folder_leases.held.get(inode.parent)) and lease.write_back:
            asked.add(by_id[lease.holder])
        reports = await _reports_of(asked, ino)
        lines, all_locks = [], self._fs.locks.on_file(ino)
        for session in _oldest_first(asked):
            locks = [held.lock for held in all_locks if held.session == session.id]
            uses = self._uses(session, reports[session], self._sessions.handles.held(session, ino))
            uses = [use for use in uses if use.ino == ino]
            if locks or uses:
                summary = self._summary(session, is_silent=reports[session] is None)
                lines.append((not locks, describe_holder(summary, locks, uses)))
        await self._fs.store.synced()
        return _fitted([line for _, line in sorted(lines, key=lambda line: line[0])])

    async def _list(self, request: ListClients, connection: Connection) -> list[ClientSummary]:
        user = self._user(connection, request.caller)
        await self._wait_for_returns()
        # Asking about one inode spares each client the listing of all its files.
        reports = await _reports_of(self._clients(), ROOT_INO) if request.probe else {}
        silent = {session for session, report in reports.items() if report is None}
        return [
            self._shown_to(user, session, is_silent=session in silent)
            for session in _oldest_first(self._clients())
        ]

    async def _describe(self, request: DescribeClient, connection: Connection) -> ClientDetails:
        user = self._user(connection, request.caller)
        await self._wait_for_returns()
        if not (session := self._find(request.id)):
            raise SectorError(
                errno.ENOENT,
                f"no client has the ID {quoted(request.id[:80])}: see `sector clients`",
            )
        report = await _report_of(session, 0)
        summary = self._shown_to(user, session, is_silent=report is None)
        if user.session.is_admin(request.caller):
            user = self._user(connection, Caller(0, 0))
        paths = VisiblePaths(self._fs.tree, user, self._authority.trash_ino)
        locks, leases = self._fs.locks.of_session(session.id), self._leases_of(session)
        uses = self._uses(session, report, session.handles.values())
        details = ClientDetails(summary, report.traffic if report else None, [], [], [], 0)

        def steps() -> Iterator[None]:
            for ino, lock in locks[:MAX_HOLDINGS]:
                if path := paths.of(ino):
                    details.locks.append(HeldLock(path, lock))
                yield
            for ino, kind in leases[:MAX_HOLDINGS]:
                if path := paths.of(ino):
                    details.leases.append(LeasedPath(path, kind))
                yield
            for use in uses[:MAX_HOLDINGS]:
                if path := paths.of(use.ino, use.uid):
                    details.files.append(OpenPath(path, use))
                yield

        await run_in_turns(steps())
        await self._fs.store.synced()
        total = len(locks) + len(leases) + len(uses) + (max(report.more, 0) if report else 0)
        shown = len(details.locks) + len(details.leases) + len(details.files)
        return replace(details, not_shown=total - shown)

    async def _evict(self, request: EvictClient, connection: Connection) -> None:
        admin = self._user(connection, request.caller).session
        if not admin.is_admin(request.caller):
            raise SectorError(
                errno.EPERM, "only an admin may evict a client: be root on the admin's host"
            )
        if session := self._find(request.id):
            leases, locks = self._leases_of(session), self._fs.locks.of_session(session.id)
            for ino, kind in leases:
                if kind is not LeaseKind.FILE:
                    self._fs.folder_leases.note_cached(session, ino)
            self._sessions.evict(session)
            self.evictions += 1
            client = self._summary(session)
            what = (
                f"evicted the client {client.id} ({client.certificate} on "
                f"{one_line(client.process.host)}, {client.address}), "
                f"with {counted(len(locks), 'lock')} and {counted(len(leases), 'lease')}"
            )
            log.warning("uid %d of %s %s", request.caller.uid, connection.peer, what)
            self._authority.audit(Event.CHANGE, connection.peer, what)
        await self._fs.store.synced()

    def _user(self, connection: Connection, caller: Caller) -> EffectiveUser:
        return self._fs.access.user(self._sessions.of(connection), caller)

    def _clients(self) -> Iterable[SessionState]:
        """An SPE host has a session too, but can hold nothing."""
        return (each for each in self._sessions.by_id.values() if each.role is not Role.SPE)

    def _find(self, id: str) -> SessionState | None:
        return next((each for each in self._clients() if each.client_id == id), None)

    async def _wait_for_returns(self) -> None:
        """A new master learns of open files as the clients connect again."""
        while self._sessions.recovering and trio.current_time() < self._all_back_by:
            await trio.sleep(0.05)

    def _summary(self, session: SessionState, *, is_silent: bool = False) -> ClientSummary:
        state = ClientState.SILENT if is_silent else ClientState.CONNECTED
        role, name, _ = session.identity.split(" ")
        record = session.record
        return ClientSummary(
            session.client_id,
            state if session.connection else ClientState.AWAY,
            f"{role} {name}",
            record.address,
            replace(record.process, user=name) if role == Role.ACCOUNT else record.process,
            record.mount_point,
            record.started,
            0.0 if session.connection else self._sessions.seconds_left(session),
        )

    def _shown_to(
        self, user: EffectiveUser, session: SessionState, *, is_silent: bool = False
    ) -> ClientSummary:
        """A mount point is a path too, and may lie in somebody's home."""
        summary = self._summary(session, is_silent=is_silent)
        is_own = session.identity == user.session.identity and (
            session.role is Role.ACCOUNT or session.record.process.uid == user.uid
        )
        if is_own or session is user.session or user.session.is_admin(user.caller):
            return summary
        return replace(summary, mount_point=b"")

    def _leases_of(self, session: SessionState) -> list[tuple[int, LeaseKind]]:
        folders = [
            (ino, LeaseKind.FOLDER if lease.write_back else LeaseKind.NAMES)
            for ino, lease in self._fs.folder_leases.held.items()
            if lease.holder == session.id
        ]
        return folders + [(ino, LeaseKind.FILE) for ino in self._fs.leases.of_session(session.id)]

    def _uses(
        self, session: SessionState, report: UseReport | None, handles: Iterable[Handle]
    ) -> list[FileUse]:
        """The client's open files, by its own report if there is one, and else by these handles."""
        if report is None:
            guessed = (
                FileUse(each.ino, each.writable, each.uid, 0, each.number not in BULK_HANDLES)
                for each in handles
            )
            return list(dict.fromkeys(guessed))
        uses = [use for use in report.files[:MAX_HOLDINGS] if self._could_use(session, use.ino)]
        if session.role is Role.ACCOUNT and uses:  # its local uids mean nothing here
            with contextlib.suppress(SectorError):
                if account := self._authority.account(session.peer):
                    return [replace(use, uid=account.uid) for use in uses]
        return uses

    def _could_use(self, session: SessionState, ino: int) -> bool:
        """A descriptor from an earlier session holds nothing until it is next used."""
        if self._sessions.handles.held(session, ino):
            return True
        inode = self._fs.tree.find(ino) if 0 < ino < 1 << 63 else None
        lease = self._fs.folder_leases.held.get(inode.parent) if inode else None
        return lease is not None and lease.holder == session.id


async def _report_of(session: SessionState, ino: int) -> UseReport | None:
    with trio.move_on_after(REPORT_SECONDS), contextlib.suppress(SectorError):
        if session.connection:
            return await session.connection.call(ReportUse(ino))
    return None


async def _reports_of(
    sessions: Iterable[SessionState], ino: int
) -> dict[SessionState, UseReport | None]:
    """Asks all at once, so that several silent clients take no longer than one."""
    reports: dict[SessionState, UseReport | None] = {}

    async def ask(session: SessionState) -> None:
        reports[session] = await _report_of(session, ino)

    async with open_tasks() as nursery:
        for session in _oldest_first(sessions):
            nursery.start_soon(ask, session)
    return reports


def _oldest_first(sessions: Iterable[SessionState]) -> list[SessionState]:
    return sorted(sessions, key=lambda session: (session.record.started, session.id))


def _fitted(lines: list[str]) -> str:
    """Only the IDs, if that is all that an attribute has room for."""
    if len(text := "".join(lines).encode()) <= MAX_VALUE:
        return text.decode()
    ids = [line.partition(" ")[0] + "\n" for line in lines]
    return "".join(ids[: MAX_VALUE // len(ids[0])])
