"""Decisions about the services and hosts of a cluster: tokens, certificates and revocation."""

import errno
import hashlib
import re
import secrets
from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from sectorfs.auth.certificates import DAY, Issuer, lifetime
from sectorfs.auth.credentials import LINEAGE_BITS
from sectorfs.auth.tokens import JOIN_ROLES, SECRET_BYTES
from sectorfs.errors import SectorError, quoted
from sectorfs.protocol.security import Issued, Member
from sectorfs.securityd.state import SecurityState, UnusedToken
from sectorfs.wire.identity import Role

MAX_TOKEN_SECONDS = DAY
KEPT_AFTER_EXPIRY = 180 * DAY  # so that a clock that is set back revives no revoked certificate


class Liveness(NamedTuple):
    """Tells which members are running, from the time and the lineages that are connected."""

    now: float
    connected: Collection[int] = ()

    def is_running(self, member: Member) -> bool:
        return member.expires >= self.now and member.lineage in self.connected


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}", name):
        raise SectorError(
            errno.EINVAL,
            f"{quoted(name[:80])} is not a name: use up to 64 letters, digits, '_', '.' and '-'",
        )


def new_lineage() -> int:
    return 1 << LINEAGE_BITS - 1 | secrets.randbits(LINEAGE_BITS - 1)


def find_member(state: SecurityState, role: Role, name: str) -> Member | None:
    """Finds the member of that role and name that is not revoked."""
    for member in state.members.values():
        if (member.role, member.name, member.revoked) == (role, name, False):
            return member
    return None


def certify(
    state: SecurityState, role: Role, name: str, lineage: int, public_key: bytes, now: float
) -> Issued:
    check_name(name)
    issued = Issuer(state.cluster, state.ca_key).issue(role, name, lineage, public_key, now)
    state.members[lineage] = Member(role, name, lineage, int(now) + lifetime(role))
    return issued


def invite(state: SecurityState, role: Role, name: str, seconds: int, liveness: Liveness) -> bytes:
    now = liveness.now
    check_name(name)
    if role not in JOIN_ROLES:
        raise SectorError(errno.EINVAL, f"a token is for one of: {', '.join(JOIN_ROLES)}")
    if not 0 < seconds <= MAX_TOKEN_SECONDS:
        raise SectorError(errno.EINVAL, "a token lasts between a second and a day")
    _replaced_by(state, role, name, liveness)
    state.invitations = {key: old for key, old in state.invitations.items() if old.expires >= now}
    secret = secrets.token_bytes(SECRET_BYTES)
    state.invitations[_digest(secret)] = UnusedToken(role, name, int(now) + seconds)
    return secret


def find_invitation(state: SecurityState, secret: bytes, now: float) -> UnusedToken:
    invitation = state.invitations.get(_digest(secret))
    if invitation is None or invitation.expires < now:
        raise SectorError(
            errno.EACCES,
            "the token has expired, is used up or was never made: get another with `sector token`",
        )
    return invitation


def join(
    state: SecurityState, secret: bytes, public_keys: list[bytes], liveness: Liveness
) -> list[Issued]:
    now = liveness.now
    invitation = find_invitation(state, secret, now)
    roles = JOIN_ROLES[invitation.role]
    if len(public_keys) != len(roles):
        raise SectorError(errno.EINVAL, f"the token is for a {invitation.role}: copy it unchanged")
    _drop_long_expired(state, now)
    for member in _replaced_by(state, invitation.role, invitation.name, liveness):
        _mark_revoked(state, member)
    del state.invitations[_digest(secret)]
    return [
        certify(state, role, invitation.name, new_lineage(), key, now)
        for role, key in zip(roles, public_keys, strict=True)
    ]


def revoke(state: SecurityState, name: str, role: Role | None, liveness: Liveness) -> str:
    """Returns what the audit log is to say. A slave takes its machine's SPE host with it."""
    roles = set(Role) - {Role.SECURITY} if role is None else JOIN_ROLES.get(role, (role,))
    live = [member for member in state.members.values() if not member.revoked]
    chosen = [member for member in live if member.name == name and member.role in roles]
    tokens = [
        key
        for key, token in state.invitations.items()
        if token.name == name and token.role in roles
    ]
    if not chosen and not tokens:
        raise SectorError(
            errno.ENOENT, f"no certificate or token is named {quoted(name)}: see `sector cert list`"
        )
    for member in chosen:
        is_needed = member.role in (Role.SECURITY, Role.ADMIN) or (
            member.role is Role.MASTER and liveness.is_running(member)
        )
        if is_needed and not any(one.role is member.role and one not in chosen for one in live):
            way_out = "stop it" if member.role is Role.MASTER else "name one role with --role"
            raise SectorError(
                errno.EBUSY,
                f"{quoted(name)} is the only {member.role}, and the cluster needs one: "
                f"add another first, or {way_out}",
            )
        _mark_revoked(state, member)
    for key in tokens:
        del state.invitations[key]
    revoked = [str(member.role) for member in chosen] + ["token"] * len(tokens)
    return f"revoked {name}: {', '.join(revoked)}"


def _drop_long_expired(state: SecurityState, now: float) -> None:
    """TLS refuses their certificates, so even their revocations are no longer needed."""
    state.members = {
        lineage: member
        for lineage, member in state.members.items()
        if member.expires + KEPT_AFTER_EXPIRY > now
    }


def _mark_revoked(state: SecurityState, member: Member) -> None:
    state.members[member.lineage] = replace(member, revoked=True)
    state.key_generation += member.role is Role.SLAVE


def _replaced_by(state: SecurityState, role: Role, name: str, liveness: Liveness) -> list[Member]:
    """Returns the members of that name that a newcomer replaces.

    Only an expired member or a stopped master can be replaced. Any other raises EEXIST.
    """
    found = [member for each in JOIN_ROLES[role] if (member := find_member(state, each, name))]
    replaceable = role is Role.MASTER or any(member.expires < liveness.now for member in found)
    if found and (not replaceable or any(map(liveness.is_running, found))):
        revoking = f"run `sector cert revoke {name} --role {role}`"
        raise SectorError(
            errno.EEXIST,
            f"the {found[0].role} {quoted(name)} has already joined: choose another name, or "
            f"first {'stop that master' if role is Role.MASTER else revoking}",
        )
    return found


def _digest(secret: bytes) -> str:
    return hashlib.sha256(secret).hexdigest()
