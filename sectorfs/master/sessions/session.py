"""One client's session, and the handles that all sessions hold."""

import errno
from collections.abc import Collection
from dataclasses import dataclass, field

import trio

from sectorfs.errors import SectorError
from sectorfs.protocol.sessions import MAX_HANDLES, Caller, ClientProcess, Handle, client_id
from sectorfs.wire.identity import Peer, Role
from sectorfs.wire.messages import Message
from sectorfs.wire.rpc import Connection


class ClientRecord(Message, frozen=True):
    """What is stored of a session's client, for people to know it by."""

    process: ClientProcess = ClientProcess()
    address: str = ""
    mount_point: bytes = b""
    started: float = 0.0  # the session


@dataclass(eq=False, slots=True)
class SessionState:
    """What the master knows of one client. It outlives the client's connections."""

    id: bytes
    identity: str  # only a peer with the same may resume it
    caches: bool
    record: ClientRecord = field(default_factory=ClientRecord)
    peer: Peer = field(default_factory=lambda: Peer(Role.ANONYMOUS))  # until it connects
    connection: Connection | None = None
    mount_point: bytes = b""
    absent_for: float = 0.0  # seconds without a connection
    settled: int = 1  # mutations below this serial are refused
    last_stored: int = 0  # no later serial has a stored reply
    handles: dict[int, Handle] = field(default_factory=dict)
    reasserted: set[int] = field(default_factory=set)  # on this connection, so far
    ran_long: bool = False  # a handler did, and the session has not given way since
    queue: trio.Lock = field(default_factory=trio.Lock)  # of its requests, while it gives way
    is_evicted: bool = False  # so it has ended, but its client may still trust its cache

    @property
    def client_id(self) -> str:
        return client_id(self.id)

    @property
    def role(self) -> Role:
        return Role(self.identity.partition(" ")[0])

    def is_admin(self, caller: Caller) -> bool:
        """Whether the user holds the admin's credentials: root does, and whoever runs the client.
        The other users of an admin's mount are ordinary ones."""
        return self.peer.role is Role.ADMIN and caller.uid in (0, self.record.process.uid)


class Handles:
    """The open files of all sessions, indexed by inode."""

    def __init__(self) -> None:
        self._by_ino: dict[int, dict[SessionState, dict[int, Handle]]] = {}

    def add(self, session: SessionState, handle: Handle) -> None:
        if known := session.handles.get(handle.number):
            self.remove(session, known)
        if len(session.handles) >= MAX_HANDLES:
            raise SectorError(errno.ENFILE, f"over the limit of {MAX_HANDLES} open files")
        session.handles[handle.number] = handle
        self._by_ino.setdefault(handle.ino, {}).setdefault(session, {})[handle.number] = handle

    def remove(self, session: SessionState, handle: Handle) -> None:
        del session.handles[handle.number]
        holders = self._by_ino[handle.ino]
        del holders[session][handle.number]
        if not holders[session]:
            del holders[session]
        if not holders:
            del self._by_ino[handle.ino]

    def holders(self, ino: int) -> Collection[SessionState]:
        return self._by_ino.get(ino, ())

    def open_among(self, inos: set[int]) -> set[int]:
        return self._by_ino.keys() & inos

    def held(self, session: SessionState, ino: int) -> Collection[Handle]:
        return self._by_ino.get(ino, {}).get(session, {}).values()

    def writers(self, session: SessionState, ino: int) -> set[int]:
        """The users who hold the file open for writing in this session."""
        return {handle.uid for handle in self.held(session, ino) if handle.writable}

    def has_writer(self, ino: int) -> bool:
        return any(self.writers(session, ino) for session in self.holders(ino))


def check_handle(
    session: SessionState, handle: Handle, *, read: bool = False, write: bool = False
) -> None:
    if session.handles.get(handle.number) != handle:
        raise SectorError(errno.EBADF, "the file is not open in this session")
    if read and not handle.readable:
        raise SectorError(errno.EBADF, "the file is not open for reading")
    if write and not handle.writable:
        raise SectorError(errno.EBADF, "the file is not open for writing")
