"""The security server: the one service that takes connections without a certificate."""

import errno
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from typing import Any

import trio

from sectorfs.auth.certificates import DAY, Issuer, lifetime
from sectorfs.auth.credentials import lineage_of, read_identity
from sectorfs.auth.guard import ConnectionGuard
from sectorfs.auth.rules import check_address
from sectorfs.base import metrics
from sectorfs.base.addresses import listen
from sectorfs.base.service import notify_ready
from sectorfs.base.tasks import open_background
from sectorfs.errors import SectorError, quoted
from sectorfs.protocol import security as protocol
from sectorfs.protocol.addresses import (
    AddAddresses,
    AnnounceMaster,
    RemoveAddresses,
    WatchAddresses,
)
from sectorfs.protocol.groups import AddGroup, ChangeGroup, Group, ListGroups, RemoveGroup
from sectorfs.protocol.security import Account, Applied, Enrolled, Event, Issued
from sectorfs.protocol.services import GetRoster, Roster
from sectorfs.securityd import accounts, groups, members
from sectorfs.securityd.addresses import AddressDirectory
from sectorfs.securityd.audit import AuditLog
from sectorfs.securityd.ca import issue_credentials
from sectorfs.securityd.config import SecurityConfig
from sectorfs.securityd.metrics import of_state
from sectorfs.securityd.passwords import Passwords
from sectorfs.securityd.publisher import Publisher
from sectorfs.securityd.roster import RosterKeeper
from sectorfs.securityd.state import SecurityState, StateFile
from sectorfs.securityd.throttle import Throttle
from sectorfs.wire.control import serve
from sectorfs.wire.identity import Peer, Role
from sectorfs.wire.messages import Request, wire_name
from sectorfs.wire.rpc import AnyRequest, Connection, Routes
from sectorfs.wire.tls import Credentials, require_role

log = logging.getLogger(__name__)

ANONYMOUS_SECONDS = 30.0  # how long a connection without a certificate may last
UPKEEP_SECONDS = 1.0


async def run_server(config: SecurityConfig) -> None:
    file = StateFile(config.data)
    file.read()
    with closing(AuditLog(config.data)) as audit, metrics.reporting(lambda: of_state(file)):
        server = SecurityServer(config, audit)
        listener = await listen(config.listen)
        notify_ready()
        await server.run(listener)


class SecurityServer:
    """Answers the requests in protocol/security.py, each only for the roles that may send it."""

    def __init__(self, config: SecurityConfig, audit: AuditLog) -> None:
        self._config = config
        self._audit = audit
        self._file = StateFile(config.data)
        self._guard = ConnectionGuard(lambda peer: self._publisher.rules.admit(peer), audit.refusal)
        self._publisher: Publisher = Publisher(self._file, self._guard.review)
        self._addresses = AddressDirectory(config.data, config.masters)
        self._roster = RosterKeeper(read_identity(config.credentials).name)
        self._passwords = Passwords()
        self._throttle = Throttle()
        self._routes = Routes(self._audit_refusal)
        self._route(protocol.GetCa, self._get_ca, *Role)
        self._route(protocol.Login, self._login, *Role)
        self._route(protocol.Join, self._join, *Role)
        certified = set(Role) - {Role.ANONYMOUS}
        self._route(protocol.Renew, self._renew, *certified)
        self._route(protocol.WatchRevoked, self._watch_revoked, *certified)
        self._route(WatchAddresses, self._addresses.watch, *certified)
        self._route(protocol.ChangePassword, self._change_password, *Role)
        self._route(protocol.WatchPolicy, self._publisher.watch, Role.MASTER)
        self._route(GetRoster, self._get_roster, Role.MASTER)
        self._route(protocol.ReportAudit, self._report_audit, Role.MASTER)
        self._route(AnnounceMaster, self._announce_master, Role.MASTER)
        self._route(AddAddresses, self._add_addresses, Role.ADMIN)
        self._route(RemoveAddresses, self._remove_addresses, Role.ADMIN)
        self._route(protocol.AddAccount, self._add_account, Role.ADMIN)
        self._route(protocol.ChangeAccount, self._change_account, Role.ADMIN)
        self._route(protocol.RemoveAccount, self._remove_account, Role.ADMIN)
        self._route(AddGroup, self._add_group, Role.ADMIN)
        self._route(ChangeGroup, self._change_group, Role.ADMIN)
        self._route(RemoveGroup, self._remove_group, Role.ADMIN)
        self._route(ListGroups, self._list_groups, Role.ADMIN)
        self._route(protocol.ChangeRules, self._change_rules, Role.ADMIN)
        self._route(protocol.MakeToken, self._make_token, Role.ADMIN)
        self._route(protocol.Revoke, self._revoke, Role.ADMIN)
        self._route(protocol.GetOverview, self._get_overview, Role.ADMIN)
        self._route(protocol.ReadAudit, self._read_audit, Role.ADMIN)

    async def run(self, listener: trio.SocketListener) -> None:
        credentials = Credentials(self._config.credentials)
        async with open_background() as nursery:
            self._renew_own_certificate()
            nursery.start_soon(self._do_upkeep)
            await serve(
                listener,
                credentials,
                self._routes,
                handle=self._handle_connection,
                allow_anonymous=True,
            )

    async def _do_upkeep(self) -> None:
        while True:
            await trio.sleep(UPKEEP_SECONDS)
            try:
                self._renew_own_certificate()
                self._publisher.refresh()  # a command on this host may have changed the state
            except OSError as error:
                log.error("%s", error)
            self._audit.summarize_refusals()

    def _renew_own_certificate(self) -> None:
        folder = self._config.credentials
        identity = read_identity(folder)
        if time.time() >= identity.renew_after:
            issue_credentials(self._config.data, Role.SECURITY, identity.name, folder)

    async def _handle_connection(self, connection: Connection) -> None:
        anonymous = connection.peer.role is Role.ANONYMOUS
        try:
            with trio.move_on_after(ANONYMOUS_SECONDS if anonymous else math.inf):
                await self._guard.run_connection(connection)
        finally:
            self._publisher.forget(connection)
            self._roster.forget(connection)

    def _route(
        self,
        kind: type[AnyRequest],
        handler: Callable[[AnyRequest, Connection], Awaitable[object]],
        *roles: Role,
    ) -> None:
        async def guarded(request: AnyRequest, connection: Connection) -> object:
            require_role(connection.peer, *roles)
            self._publisher.check_current()
            return await handler(request, connection)

        self._routes.add(kind, guarded)

    def _audit_refusal(self, request: Request[Any], peer: Peer, error: SectorError) -> None:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            self._audit.refusal(peer, f"{wire_name(type(request))}: {error}")

    async def _change(self, peer: Peer, decide: Callable[[SecurityState], str]) -> Applied:
        with self._file.change() as state:
            description = decide(state)
        self._changed(peer, description)
        return await self._publisher.confirmed()

    def _changed(self, peer: Peer, description: str) -> None:
        self._audit.record(Event.CHANGE, peer, description)
        self._publisher.refresh()

    async def _authenticate(self, name: str, password: str, host: str) -> Account:
        members.check_name(name)
        state = self._file.read()
        if account := state.accounts.get(name):  # first, so that outsiders get no guess at all
            check_address(host, account.addresses, f"the account {quoted(name)}")
        self._throttle.begin(name, host, trio.current_time())
        stored = state.password_hashes.get(name)
        matches = await self._passwords.matches(password, stored)
        state = self._file.read()
        if not matches or state.password_hashes.get(name) != stored:
            raise SectorError(
                errno.EACCES, f"wrong password for {quoted(name)}, or no such account"
            )
        self._throttle.succeeded(name, host)
        return state.accounts[name]

    def _enrolled(self, certificates: list[Issued]) -> Enrolled:
        revoked = self._publisher.rules.policy.revoked_masters
        return Enrolled(self._addresses.for_configs(), certificates, revoked)

    def _liveness(self) -> members.Liveness:
        connected = {lineage_of(connection.peer.serial) for connection in self._guard.connections}
        return members.Liveness(time.time(), connected)

    def _issue(self, role: Role, name: str, lineage: int, public_key: bytes) -> Issued:
        state = self._file.read()
        return Issuer(state.cluster, state.ca_key).issue(
            role, name, lineage, public_key, time.time()
        )

    async def _get_ca(self, request: protocol.GetCa, connection: Connection) -> bytes:
        return self._file.read().ca

    async def _login(self, request: protocol.Login, connection: Connection) -> Enrolled:
        host = connection.peer.host
        account = await self._authenticate(request.name, request.password, host)
        issued = self._issue(Role.ACCOUNT, account.name, account.lineage, request.public_key)
        self._audit.record(Event.LOGIN, Peer(Role.ACCOUNT, account.name, host=host), "logged in")
        return self._enrolled([issued])

    async def _join(self, request: protocol.Join, connection: Connection) -> Enrolled:
        host = connection.peer.host
        with self._file.change() as state:
            invitation = members.find_invitation(state, request.secret, time.time())
            if invitation.role is Role.SLAVE:
                check_address(host, state.slave_ranges, "a slave")
            issued = members.join(state, request.secret, request.public_keys, self._liveness())
        self._changed(Peer(invitation.role, invitation.name, host=host), "joined with a token")
        return self._enrolled(issued)

    async def _renew(self, request: protocol.Renew, connection: Connection) -> Issued:
        peer, now = connection.peer, time.time()
        lineage = lineage_of(peer.serial)
        member = self._file.read().members.get(lineage)
        # Storing a member's renewal once a day at most keeps it from wearing out the disk.
        if peer.role is Role.ACCOUNT or (
            member and member.expires + DAY > now + lifetime(peer.role)
        ):
            return self._issue(peer.role, peer.name, lineage, request.public_key)
        with self._file.change() as state:
            issued = members.certify(state, peer.role, peer.name, lineage, request.public_key, now)
        self._changed(peer, "renewed its certificate")
        return issued

    async def _change_password(
        self, request: protocol.ChangePassword, connection: Connection
    ) -> Applied:
        peer = Peer(Role.ACCOUNT, request.name, host=connection.peer.host)
        account = await self._authenticate(request.name, request.old, peer.host)
        hashed = await self._passwords.hash(request.new)
        self._publisher.rules.check_not_revoked(Role.ACCOUNT, account.name, account.lineage)
        change = protocol.ChangeAccount(account.name)
        return await self._change(peer, lambda state: accounts.change(state, change, hashed))

    async def _add_account(self, request: protocol.AddAccount, admin: Connection) -> Applied:
        hashed = await self._passwords.hash(request.password)
        return await self._change(
            admin.peer, lambda state: accounts.add(state, request.account, hashed)
        )

    async def _change_account(self, request: protocol.ChangeAccount, admin: Connection) -> Applied:
        hashed = None if request.password is None else await self._passwords.hash(request.password)
        return await self._change(admin.peer, lambda state: accounts.change(state, request, hashed))

    async def _remove_account(self, request: protocol.RemoveAccount, admin: Connection) -> Applied:
        return await self._change(admin.peer, lambda state: accounts.remove(state, request.name))

    async def _add_group(self, request: AddGroup, admin: Connection) -> Applied:
        return await self._change(admin.peer, lambda state: groups.add(state, request.group))

    async def _change_group(self, request: ChangeGroup, admin: Connection) -> Applied:
        return await self._change(admin.peer, lambda state: groups.change(state, request))

    async def _remove_group(self, request: RemoveGroup, admin: Connection) -> Applied:
        return await self._change(admin.peer, lambda state: groups.remove(state, request.name))

    async def _list_groups(self, request: ListGroups, admin: Connection) -> list[Group]:
        return groups.listed(self._file.read())

    async def _change_rules(self, request: protocol.ChangeRules, admin: Connection) -> Applied:
        return await self._change(admin.peer, lambda state: accounts.change_rules(state, request))

    async def _make_token(self, request: protocol.MakeToken, admin: Connection) -> bytes:
        with self._file.change() as state:
            secret = members.invite(
                state, request.role, request.name, request.seconds, self._liveness()
            )
        self._changed(admin.peer, f"made a token for the {request.role} {request.name}")
        return secret

    async def _revoke(self, request: protocol.Revoke, admin: Connection) -> Applied:
        applied = await self._change(
            admin.peer,
            lambda state: members.revoke(state, request.name, request.role, self._liveness()),
        )
        valid = (member for member in self._file.read().members.values() if not member.revoked)
        self._addresses.keep_only({member.name for member in valid if member.role is Role.MASTER})
        return applied

    async def _announce_master(self, request: AnnounceMaster, master: Connection) -> None:
        if news := self._addresses.announce(master.peer, request):
            self._audit.record(Event.CHANGE, master.peer, news)
        if not request.database:
            self._roster.note_standby(master)

    async def _watch_revoked(
        self, request: protocol.WatchRevoked, connection: Connection
    ) -> protocol.Revoked:
        self._roster.note_version(connection, request.release)
        return await self._publisher.watch_revoked(request, connection)

    async def _get_roster(self, request: GetRoster, master: Connection) -> Roster:
        addresses = {entry.name: entry.address for entry in self._addresses.current().listed}
        return self._roster.roster(self._file.read(), addresses, time.time())

    async def _add_addresses(self, request: AddAddresses, admin: Connection) -> None:
        self._audit.record(Event.CHANGE, admin.peer, self._addresses.add(request.addresses))

    async def _remove_addresses(self, request: RemoveAddresses, admin: Connection) -> None:
        peers = (connection.peer for connection in self._guard.connections)
        running = {peer.name for peer in peers if peer.role is Role.MASTER}
        done = self._addresses.remove(request.addresses, running)
        self._audit.record(Event.CHANGE, admin.peer, done)

    async def _get_overview(
        self, request: protocol.GetOverview, admin: Connection
    ) -> protocol.Overview:
        policy = self._publisher.rules.policy
        return protocol.Overview(
            policy.accounts,
            policy.barred_uids,
            policy.accounts_required,
            policy.slave_ranges,
            list(self._file.read().members.values()),
        )

    async def _report_audit(self, request: protocol.ReportAudit, master: Connection) -> None:
        self._audit.append(request.entries)

    async def _read_audit(
        self, request: protocol.ReadAudit, admin: Connection
    ) -> protocol.AuditPage:
        return self._audit.read(request)
