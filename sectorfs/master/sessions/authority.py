"""The master's view of who may do what.

It follows the security server's policy and keeps the latest in the store, so the cluster works
while that server is down. Until it has had a first policy, it admits nobody.
"""

import errno
import logging
import os
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NoReturn

import msgspec
import trio

from sectorfs.auth.address_book import AddressBook
from sectorfs.auth.credentials import lineage_of
from sectorfs.auth.guard import ConnectionGuard
from sectorfs.auth.refusals import RefusalBudget
from sectorfs.auth.rules import AccessRules, Names, Privileges
from sectorfs.auth.tickets import KEY_BYTES, MasterSigner
from sectorfs.base.reconnect import Reconnector
from sectorfs.base.tasks import open_background
from sectorfs.errors import SectorError, Unreachable, quoted
from sectorfs.master.meta.changes import SecurityPolicyChanged
from sectorfs.master.meta.history.numbers import FIRST_SNAPSHOT_INO
from sectorfs.master.meta.store.database import StoreFailed
from sectorfs.master.meta.store.store import Store
from sectorfs.protocol.groups import GetAccountIds
from sectorfs.protocol.namespace import JOBS_INO, ROOT_INO, WORK_INO
from sectorfs.protocol.security import (
    MAX_AUDIT_PAGE,
    MAX_AUDIT_TEXT,
    AuditEntry,
    Event,
    Policy,
    ReportAudit,
    Revoked,
    WatchPolicy,
    WatchRevoked,
)
from sectorfs.protocol.sessions import Caller
from sectorfs.wire.identity import Peer, Role
from sectorfs.wire.rpc import Connection
from sectorfs.wire.tls import Credentials

log = logging.getLogger(__name__)

POLICY_SETTING = "policy"
SECRET_SETTING = "signing_secret"
FIRST_POLICY_SECONDS = 3.0
QUIET_FAILURES = 30  # of tries to reach the security server, so that its restart is no warning
REPORT_SECONDS = 0.25
WATCH_SECONDS = 10.0
MAX_UNREPORTED = 20_000
MAX_LINKS_TRIED = 1024


def decode_policy(setting: bytes) -> Policy:
    return msgspec.msgpack.decode(setting, type=Policy)


class Authority:
    """Applies the security policy to connections and users, and reports to the audit log."""

    def __init__(self, store: Store, *, squash_root: bool = True) -> None:
        self.signer = MasterSigner(_signing_secret(store))
        self.security_server: Connection | None = None  # the latest, which may have ended
        self.trash_ino = 0  # the file system sets it
        # Waits for clients to stop acting on an older policy, before a new one is confirmed.
        self.wait_for_clients: Callable[[], Awaitable[None]] = trio.lowlevel.checkpoint
        self._store = store
        self.links_in_snapshots: Callable[[int, int], list[tuple[int, Names]]] = lambda *_: []
        self._squash_root = squash_root
        self._known_rules: AccessRules | None = None
        self._new_policy = trio.Event()
        self._guard = ConnectionGuard(self._admit, self.audit_refusal)
        self._refusals = RefusalBudget()
        self._unreported: deque[AuditEntry] = deque()
        if stored := store.setting(POLICY_SETTING):
            self._enforce(decode_policy(stored))

    @property
    def policy(self) -> Policy:
        return self._rules.policy

    @property
    def has_policy(self) -> bool:
        return self._known_rules is not None

    async def wait_for_policy(self) -> None:
        if self._known_rules is None:
            await self._new_policy.wait()

    async def handle_connection(self, connection: Connection) -> None:
        """Runs a connection for as long as the policy admits its peer."""
        with trio.move_on_after(FIRST_POLICY_SECONDS):
            await self.wait_for_policy()
        await self._guard.run_connection(connection)

    def _admit(self, peer: Peer) -> None:
        if peer.role is Role.DASK:
            raise SectorError(errno.EACCES, f"{peer} is refused: its role is for slaves alone")
        self._rules.admit(peer)

    async def watch_revoked(self, request: WatchRevoked, connection: Connection) -> Revoked:
        if request.version == self.policy.version:
            with trio.move_on_after(WATCH_SECONDS):
                await self._new_policy.wait()
        return Revoked(self.policy.version, self.policy.revoked, self.policy.revoked_masters)

    async def get_account_ids(self, _: GetAccountIds, connection: Connection) -> Caller | None:
        return self.account(connection.peer)

    def account(self, peer: Peer) -> Caller | None:
        return self._rules.account(peer)

    def user(self, peer: Peer, caller: Caller) -> Caller:
        return self._rules.user(peer, caller, squash_root=self._squash_root)

    def identity(self, peer: Peer) -> str:
        """A name for the peer that stays the same when its certificate is renewed."""
        return f"{peer.role} {peer.name} {lineage_of(peer.serial)}"

    def is_admitted(self, identity: str) -> bool:
        role, name, lineage = identity.split(" ")
        try:
            self._rules.check_not_revoked(Role(role), name, int(lineage))
        except SectorError:
            return False
        return True

    def job_refusal(self, uid: int) -> str:
        return self._rules.job_refusal(uid)

    def check_privilege(self, uid: int, ino: int, want: int) -> None:
        """Holds a user to the folders of the account with that uid. `want` is as for os.access.

        `.jobs` and the work area are exempt: their modes and the right to run jobs guard them.
        """
        privileges = self._rules.privileges(uid)
        if privileges is None:
            return
        links = self._links(ino)
        if any(self._allows(privileges, link, want) for link in links):
            return
        # An open file whose last name is gone is in no folder; it stays with those who made it.
        if not links and self._store.value("SELECT uid FROM inodes WHERE ino = ?", ino) == uid:
            return
        self._rules.check_uid(uid)
        action = "write" if want & os.W_OK else "read"
        raise SectorError(
            errno.EACCES,
            f"the account {quoted(privileges.name)} has no privilege to {action} here: "
            "ask an admin for it",
        )

    def audit(self, event: Event, who: object, what: str) -> None:
        self._report([AuditEntry(time.time(), event, str(who), what)])

    def audit_refusal(self, who: object, what: str) -> None:
        self._report(self._refusals.entries(str(who), what, time.time()))

    async def run(self, credentials: Credentials, addresses: AddressBook) -> None:
        """Follows the security server's policy, until cancelled."""
        reconnector = Reconnector()

        async def follow() -> None:
            async with (
                addresses.connect_security(credentials) as (connection, _),
                open_background() as nursery,
            ):
                self.security_server = connection
                nursery.start_soon(self._send_reports, connection)
                version = -1
                while True:
                    stored = self.policy.version if self._known_rules else -1
                    if policy := await connection.call(WatchPolicy(version, stored)):
                        self._store.warnings.pop("security", None)
                        self.adopt(policy)
                        await self._store.synced()
                        await self.wait_for_clients()
                        version = policy.version
                        reconnector.worked()

        def note_failure(error: SectorError) -> None:
            if isinstance(error, StoreFailed):
                raise error
            if error.errno == errno.ESTALE or reconnector.failures > QUIET_FAILURES:
                self._store.warnings["security"] = f"logins, joins and renewals fail: {error}"
            if reconnector.is_news(error):
                log.info("waiting for the security server: %s", error)

        try:
            await reconnector.run(follow, note_failure)
        finally:
            self._spill_reports(keep=0)

    def adopt(self, policy: Policy) -> None:
        self._store.set_setting(POLICY_SETTING, msgspec.msgpack.encode(policy))
        self._enforce(policy)
        self._store.emit(SecurityPolicyChanged(policy))

    @property
    def _rules(self) -> AccessRules:
        if self._known_rules is None:
            raise Unreachable("the master has not yet heard from the security server: start it")
        return self._known_rules

    def _enforce(self, policy: Policy) -> None:
        self._known_rules = AccessRules(policy)
        self._new_policy.set()
        self._new_policy = trio.Event()
        self._guard.review()
        old_key = self.signer.slave_key
        self.signer.use_generation(policy.key_generation)
        if self.signer.slave_key != old_key:
            for connection in self._guard.connections:
                if connection.peer.role is Role.SLAVE:
                    connection.close("it must register again, for the new signing key")

    def _links(self, ino: int) -> list[tuple[int, Names]]:
        """Each of the inode's names, as a folder and the path from it."""
        if ino in (ROOT_INO, JOBS_INO, WORK_INO, self.trash_ino):
            return [(ino, ())]
        if ino >= FIRST_SNAPSHOT_INO:
            return self.links_in_snapshots(ino, MAX_LINKS_TRIED)
        sql = "SELECT parent, name FROM entries WHERE ino = ? LIMIT ?"
        return [(parent, (name,)) for parent, name in self._store.rows(sql, ino, MAX_LINKS_TRIED)]

    def _allows(self, privileges: Privileges, link: tuple[int, Names], want: int) -> bool:
        folder, path = link
        while folder != ROOT_INO:
            if folder in (JOBS_INO, WORK_INO):
                return True
            if folder == self.trash_ino:  # after the day comes the path that it was removed from
                return not path or privileges.allow(path[1:], want)
            if not (links := self._links(folder)):
                return False
            folder, path = links[0][0], links[0][1] + path
        return privileges.allow(path, want)

    def _report(self, entries: list[AuditEntry]) -> None:
        for entry in entries:
            what = entry.what[:MAX_AUDIT_TEXT].encode(errors="backslashreplace").decode()
            self._unreported.append(msgspec.structs.replace(entry, what=what))
        self._spill_reports(keep=MAX_UNREPORTED)

    def _spill_reports(self, keep: int) -> None:
        while len(self._unreported) > keep:
            log.warning("this has not reached the audit log: %r", self._unreported.popleft())

    async def _send_reports(self, connection: Connection) -> NoReturn:
        while True:
            self._report(self._refusals.summaries(time.time()))
            while count := min(len(self._unreported), MAX_AUDIT_PAGE):
                page = [self._unreported.popleft() for _ in range(count)]
                try:
                    await connection.call(ReportAudit(page))
                except BaseException:
                    self._unreported.extendleft(reversed(page))
                    raise
            await trio.sleep(REPORT_SECONDS)


def _signing_secret(store: Store) -> bytes:
    secret = store.setting(SECRET_SETTING)
    if secret is None:
        store.set_setting(SECRET_SETTING, secret := os.urandom(KEY_BYTES))
    return secret
