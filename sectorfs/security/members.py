"""Decisions about the services and hosts of a cluster: tokens, certificates and revocation."""

import errno
import hashlib
import re
import secrets

from msgspec.structs import replace

from sectorfs.errors import SectorError, quoted
from sectorfs.protocol.security import Issued, Member
from sectorfs.security.certificates import DAY, Issuer, lifetime
from sectorfs.security.credentials import LINEAGE_BITS
from sectorfs.security.state import Invitation, State
from sectorfs.security.tokens import JOIN_ROLES, SECRET_BYTES
from sectorfs.wire.identity import Role

MAX_TOKEN_SECONDS = DAY


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}", name):
        raise SectorError(
            errno.EINVAL,
            f"{quoted(name[:80])} is not a name: use up to 64 letters, digits, '_', '.' and '-'",
        )


def new_lineage() -> int:
    return 1 << LINEAGE_BITS - 1 | secrets.randbits(LINEAGE_BITS - 1)


def find_member(state: State, role: Role, name: str) -> Member | None:
    """The one that is not revoked."""
    for member in state.members.values():
        if (member.role, member.name, member.revoked) == (role, name, False):
            return member
    return None


def certify(
    state: State, role: Role, name: str, lineage: int, public_key: bytes, now: float
) -> Issued:
    check_name(name)
    issued = Issuer(state.cluster, state.ca_key).issue(role, name, lineage, public_key, now)
    state.members[lineage] = Member(role, name, lineage, int(now) + lifetime(role))
    return issued


def invite(state: State, role: Role, name: str, seconds: int, now: float) -> bytes:
    check_name(name)
    if role not in JOIN_ROLES:
        raise SectorError(errno.EINVAL, f"a token is for one of: {', '.join(JOIN_ROLES)}")
    if not 0 < seconds <= MAX_TOKEN_SECONDS:
        raise SectorError(errno.EINVAL, "a token lasts between a second and a day")
    _require_free(state, role, name)
    state.invitations = {key: old for key, old in state.invitations.items() if old.expires >= now}
    secret = secrets.token_bytes(SECRET_BYTES)
    state.invitations[_digest(secret)] = Invitation(role, name, int(now) + seconds)
    return secret


def find_invitation(state: State, secret: bytes, now: float) -> Invitation:
    invitation = state.invitations.get(_digest(secret))
    if invitation is None or invitation.expires < now:
        raise SectorError(
            errno.EACCES,
            "the token has expired, is used up or was never made: get another with `sector token`",
        )
    return invitation


def join(state: State, secret: bytes, public_keys: list[bytes], now: float) -> list[Issued]:
    invitation = find_invitation(state, secret, now)
    roles = JOIN_ROLES[invitation.role]
    if len(public_keys) != len(roles):
        raise SectorError(errno.EINVAL, f"the token is for a {invitation.role}: copy it unchanged")
    _require_free(state, invitation.role, invitation.name)
    del state.invitations[_digest(secret)]
    return [
        certify(state, role, invitation.name, new_lineage(), key, now)
        for role, key in zip(roles, public_keys, strict=True)
    ]


def revoke(state: State, name: str, role: Role | None) -> str:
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
        if member.role in (Role.SECURITY, Role.ADMIN, Role.MASTER) and not any(
            other.role is member.role and other not in chosen for other in live
        ):
            raise SectorError(
                errno.EBUSY,
                f"{quoted(name)} is the only {member.role}, and the cluster needs one: "
                "add another first, or name one role with --role",
            )
        state.members[member.lineage] = replace(member, revoked=True)
        state.key_generation += member.role is Role.SLAVE
    for key in tokens:
        del state.invitations[key]
    revoked = [str(member.role) for member in chosen] + ["token"] * len(tokens)
    return f"revoked {name}: {', '.join(revoked)}"


def _require_free(state: State, role: Role, name: str) -> None:
    for each in JOIN_ROLES[role]:
        if find_member(state, each, name):
            raise SectorError(
                errno.EEXIST,
                f"the {each} {quoted(name)} has already joined: choose another name, "
                f"or first run `sector cert revoke {name} --role {role}`",
            )


def _digest(secret: bytes) -> str:
    return hashlib.sha256(secret).hexdigest()
