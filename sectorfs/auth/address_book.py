"""The addresses of the masters and the security server, as one program knows them.

It has those of its config, and those that it has learned from the cluster. The learned ones are
stored beside its credentials, the one place that every service may write. A program that starts
takes them up only if they were learned under its config, so an edit of a config takes effect.
"""

import contextlib
import logging
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Protocol, Self

import msgspec
import trio
from msgspec.structs import replace

from sectorfs.auth.credentials import write_for_owner
from sectorfs.base.events import WATCH_SECONDS
from sectorfs.base.tasks import open_background, open_tasks
from sectorfs.errors import SectorError, Unreachable
from sectorfs.protocol.addresses import AddressList, WatchAddresses
from sectorfs.wire.control import dial
from sectorfs.wire.identity import Role
from sectorfs.wire.rpc import Connection
from sectorfs.wire.tls import Credentials

log = logging.getLogger(__name__)

BOOK_FILE = "addresses.json"
HEAD_START = 0.25  # seconds for which a silent address holds up the next


class MemberConfig(Protocol):
    """The keys that the configs of clients, slaves, SPE hosts and sphered share."""

    @property
    def credentials(self) -> Path: ...
    @property
    def masters(self) -> list[str]: ...
    @property
    def security(self) -> str: ...


class _Learned(msgspec.Struct, frozen=True):
    """The content of the file."""

    configured: list[str]  # the config's addresses at the time
    cluster: AddressList = AddressList()
    answered: str = ""  # where the security server last did, if not at the config's address


class AddressBook:
    """Says which addresses to try, and in which order."""

    def __init__(self, folder: Path, masters: Sequence[str] = (), security: str = "") -> None:
        self.changed = trio.Event()  # is replaced once it is set
        self._file = folder / BOOK_FILE
        self._masters = list(masters)
        self._security = security
        self._learned = _Learned([security, *masters])
        self._file_stamp: tuple[int, int] | None = None
        if (stored := self._read()) and stored.configured == self._learned.configured:
            self._learned = stored

    @classmethod
    def of(cls, config: MemberConfig) -> Self:
        return cls(config.credentials, config.masters, config.security)

    @property
    def cluster(self) -> AddressList:
        return self._learned.cluster

    def masters(self) -> list[str]:
        return self._in_order([*self._masters, *self.cluster.of(Role.MASTER)])

    def preferred_masters(self) -> list[str]:
        """Those of the config that are still in use. An admin chose them for this host."""
        return [address for address in self._masters if address not in self.cluster.former]

    def security(self) -> list[str]:
        """None if the config names none, since the program then does without that server."""
        if not self._security:
            return []
        return self._in_order(
            [self._learned.answered, self._security, *self.cluster.of(Role.SECURITY)]
        )

    def learn_from_security(self, cluster: AddressList, address: str) -> None:
        """The server's list replaces any other, so that a master's false one does not last."""
        answered = "" if address == self._security else address
        self._keep(replace(self._learned, cluster=cluster, answered=answered))

    def learn_from_master(self, cluster: AddressList) -> None:
        if cluster.version > self.cluster.version:
            self._keep(replace(self._learned, cluster=cluster))

    def reread(self) -> None:
        """Takes up what another program with these credentials has learned since, under any
        config: ours may have been rewritten meanwhile, as by a new login."""
        if stored := self._read():
            answered = stored.answered or next(iter(stored.configured), "")
            answered = "" if answered == self._security else answered
            self._adopt(replace(self._learned, cluster=stored.cluster, answered=answered))

    def save(self) -> None:
        write_for_owner(self._file, msgspec.json.encode(self._learned), 0o644)

    async def watch(self, request: WatchAddresses, _: Connection) -> AddressList:
        """How a master passes the list on."""
        if request.version == self.cluster.version:
            with trio.move_on_after(WATCH_SECONDS):
                await self.changed.wait()
        return self.cluster

    @contextlib.asynccontextmanager
    async def connect_security(
        self, credentials: Credentials
    ) -> AsyncIterator[tuple[Connection, str]]:
        """A running connection to the security server, and the address at which it answered."""
        self.reread()
        connection, address = await _dial_first(self.security(), credentials)
        async with open_background() as nursery:
            nursery.start_soon(connection.run)
            yield connection, address

    def _read(self) -> _Learned | None:
        """None unless the file has changed."""
        try:
            status = self._file.stat()
            if self._file_stamp != (stamp := (status.st_ino, status.st_mtime_ns)):
                self._file_stamp = stamp
                return msgspec.json.decode(self._file.read_bytes(), type=_Learned)
        except OSError:  # nothing was learned, or the credentials cannot be read either
            pass
        except ValueError as error:
            log.warning("ignoring the addresses in %s: %s", self._file, error)
        return None

    def _in_order(self, addresses: list[str]) -> list[str]:
        # A former address stays as a last resort: it may be in use again, unknown to us.
        distinct = dict.fromkeys(filter(None, addresses))
        return sorted(distinct, key=lambda address: address in self.cluster.former)

    def _keep(self, learned: _Learned) -> None:
        before = self.masters(), self.preferred_masters(), self.security()
        self._adopt(learned)
        if before != (self.masters(), self.preferred_masters(), self.security()):
            try:
                self.save()
            except OSError as error:
                log.warning("cannot keep the cluster's addresses in %s: %s", self._file, error)

    def _adopt(self, learned: _Learned) -> None:
        if learned != self._learned:
            self._learned = learned
            self.changed.set()
            self.changed = trio.Event()


async def hang_up(connection: Connection) -> None:
    """Closes a connection that was never run."""
    connection.close()
    await connection.run()


def as_one_error(errors: Sequence[SectorError]) -> SectorError:
    """For the failures at several addresses. A refusal says more than silence does."""
    refusal = next((error for error in errors if not isinstance(error, Unreachable)), None)
    return refusal or Unreachable("; ".join(dict.fromkeys(map(str, errors))))


async def _dial_first(addresses: list[str], credentials: Credentials) -> tuple[Connection, str]:
    """Each address is tried once the one before has failed, or has had its head start."""
    reached: list[tuple[Connection, str]] = []
    failures: dict[str, SectorError] = {}

    async def attempt(address: str, failed: trio.Event) -> None:
        try:
            reached.append((await dial(address, credentials, Role.SECURITY), address))
            nursery.cancel_scope.cancel()
        except SectorError as error:
            failures[address] = error
            failed.set()

    try:
        async with open_tasks() as nursery:
            for address in addresses:
                nursery.start_soon(attempt, address, failed := trio.Event())
                with trio.move_on_after(HEAD_START):
                    await failed.wait()
        if not reached:
            raise as_one_error([failures[address] for address in addresses])
        return reached.pop(0)
    finally:
        with trio.CancelScope(shield=True):
            for spare, _ in reached:
                await hang_up(spare)
