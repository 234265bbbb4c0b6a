"""What a policy allows. No I/O happens here.

An account's privileges and its right to run jobs follow its uid: they bind its logins, the users
of trusted hosts with that uid, and their jobs. So no way in is wider than another.
"""

import errno
import ipaddress
import os
from collections.abc import Iterable
from dataclasses import dataclass

from sectorfs.auth.credentials import lineage_of
from sectorfs.errors import SectorError, quoted
from sectorfs.protocol.security import Account, Policy
from sectorfs.protocol.sessions import Caller
from sectorfs.wire.identity import Peer, Role
from sectorfs.wire.tls import require_role

NOBODY = 65534
MAX_ID = (1 << 32) - 2

Names = tuple[bytes, ...]  # a path, as the names from the root down


def parse_ranges(ranges: Iterable[str]) -> list[str]:
    try:
        return [str(ipaddress.ip_network(text.strip(), strict=False)) for text in ranges]
    except ValueError as error:
        raise SectorError(errno.EINVAL, f"{error}: write such as 10.1.0.0/16") from error


def parse_host(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.ip_address(host)
    return getattr(address, "ipv4_mapped", None) or address


def check_address(host: str, ranges: Iterable[str], who: str) -> None:
    networks = [ipaddress.ip_network(text) for text in ranges]
    if networks and not any(parse_host(host) in network for network in networks):
        raise SectorError(
            errno.EACCES, f"{who} may not connect from {host}: ask an admin to allow that address"
        )


@dataclass(frozen=True)
class Privileges:
    """The folders that a restricted account is kept to."""

    name: str
    readable: list[Names]
    writable: list[Names]

    def allow(self, path: Names, want: int) -> bool:
        """`want` has the bits of os.access. Searching is also allowed on the way to a folder."""
        folders = self.writable if want & os.W_OK else self.readable
        if any(path[: len(folder)] == folder for folder in folders):
            return True
        only_search = not want & (os.R_OK | os.W_OK)
        return only_search and (not path or any(folder[: len(path)] == path for folder in folders))


_NO_PRIVILEGES = Privileges("", [], [])


def _privileges(account: Account) -> Privileges:
    def split(folders: tuple[str, ...]) -> list[Names]:
        return [tuple(name for name in path.encode().split(b"/") if name) for path in folders]

    return Privileges(account.name, split(account.read + account.write), split(account.write))


class AccessRules:
    """One version of the policy, indexed to say who may connect, as which user, and to where."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._by_name = {account.name: account for account in policy.accounts}
        self._by_uid = {account.uid: account for account in policy.accounts}
        self._barred = set(policy.barred_uids)
        self._revoked = set(policy.revoked)
        self._named_gids = named = frozenset(policy.named_gids)
        # By uid, each account's named groups. It is empty in a cluster that has none.
        self._memberships = {
            account.uid: named.intersection((account.gid, *account.groups))
            for account in (policy.accounts if named else ())
        }
        self._privileges = {
            account.uid: _privileges(account)
            for account in policy.accounts
            if "/" not in account.write
        }

    def admit(self, peer: Peer) -> None:
        """Raises unless the peer's certificate is still valid, and may be used from its address."""
        self.check_not_revoked(peer.role, peer.name, lineage_of(peer.serial))
        if peer.role is Role.ACCOUNT:
            who = f"the account {quoted(peer.name)}"
            check_address(peer.host, self._by_name[peer.name].addresses, who)
        elif peer.role in (Role.SLAVE, Role.SPE):
            check_address(peer.host, self.policy.slave_ranges, f"a {peer.role}")

    def check_not_revoked(self, role: Role, name: str, lineage: int) -> None:
        if role is Role.ACCOUNT:
            account = self._by_name.get(name)
            if account is None:
                raise SectorError(errno.EACCES, f"the account {quoted(name)} has been removed")
            if account.lineage != lineage:
                raise SectorError(
                    errno.EACCES, f"this login of {quoted(name)} has ended: run `sector login`"
                )
        elif lineage in self._revoked:
            raise SectorError(
                errno.EKEYREVOKED if role is Role.MASTER else errno.EACCES,  # it is to stop
                f"the certificate of the {role} {quoted(name)} is revoked: "
                "join again with a new token",
            )

    def account(self, peer: Peer) -> Caller | None:
        if peer.role is not Role.ACCOUNT:
            return None
        self.check_not_revoked(peer.role, peer.name, lineage_of(peer.serial))
        account = self._by_name[peer.name]
        return Caller(account.uid, account.gid, account.groups)

    def user(self, peer: Peer, caller: Caller, *, squash_root: bool) -> Caller:
        """The user whose rights a request has."""
        if account_user := self.account(peer):
            return account_user
        require_role(peer, Role.HOST, Role.ADMIN, Role.SPHERED, Role.ACCOUNT)
        if not (0 <= caller.uid <= MAX_ID and 0 <= caller.gid <= MAX_ID):
            raise SectorError(errno.EINVAL, f"{caller.uid}:{caller.gid} is not a user and a group")
        if peer.role is Role.HOST and squash_root:
            groups = tuple(group for group in caller.groups if group)
            caller = Caller(caller.uid or NOBODY, caller.gid or NOBODY, groups)
        if peer.role is not Role.SPHERED:
            self.check_uid(caller.uid)
        elif account := self._by_uid.get(caller.uid):
            # A job has the groups that it was submitted with, and loses those its account loses.
            held = {account.gid, *account.groups}
            groups = tuple(group for group in caller.groups if group in held)
            caller = Caller(caller.uid, caller.gid if caller.gid in held else NOBODY, groups)
        return self._with_named_groups(caller) if caller.uid in self._memberships else caller

    def _with_named_groups(self, caller: Caller) -> Caller:
        """The cluster says which named groups an account is in, whatever its host or job says."""
        own = self._memberships[caller.uid]
        claimed = self._named_gids.intersection((caller.gid, *caller.groups))
        if claimed == own:
            return caller
        lost = claimed - own
        groups = (*(gid for gid in caller.groups if gid not in lost), *sorted(own - claimed))
        gid = self._by_uid[caller.uid].gid if caller.gid in lost else caller.gid
        return Caller(caller.uid, gid, groups, caller.umask)

    def privileges(self, uid: int) -> Privileges | None:
        """None for a user whom only modes restrict."""
        return _NO_PRIVILEGES if self._uid_refusal(uid) else self._privileges.get(uid)

    def check_uid(self, uid: int) -> None:
        if refusal := self._uid_refusal(uid):
            raise SectorError(errno.EACCES, refusal)

    def job_refusal(self, uid: int) -> str:
        """Returns why that user may not run jobs, or "" if it may."""
        account = self._by_uid.get(uid)
        if account and not account.jobs:
            return (
                f"the account {quoted(account.name)} may not run jobs: ask an admin for the right"
            )
        return self._uid_refusal(uid)

    def _uid_refusal(self, uid: int) -> str:
        if uid in self._barred:
            return f"the account with uid {uid} has been removed"
        if self.policy.accounts_required and uid and uid not in self._by_uid:
            return f"uid {uid} has no account, and this cluster requires one: ask an admin"
        return ""
