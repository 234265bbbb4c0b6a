"""Decisions about named groups. Membership is stored in the accounts, and nowhere else."""

import errno
from collections.abc import Collection

from msgspec.structs import replace

from sectorfs.auth.rules import MAX_ID, NOBODY
from sectorfs.errors import SectorError, quoted
from sectorfs.protocol.groups import ChangeGroup, Group
from sectorfs.protocol.security import ChangeAccount
from sectorfs.securityd import accounts
from sectorfs.securityd.members import check_name
from sectorfs.securityd.state import SecurityState


def listed(state: SecurityState) -> list[Group]:
    members: dict[int, list[str]] = {gid: [] for gid in state.groups.values()}
    for name, account in sorted(state.accounts.items()):
        for gid in members.keys() & {account.gid, *account.groups}:
            members[gid].append(name)
    return [Group(name, gid, tuple(members[gid])) for name, gid in sorted(state.groups.items())]


def add(state: SecurityState, group: Group) -> str:
    """Like the other changes here, returns what the audit log is to say."""
    _define(state, group.name, group.gid)
    _join(state, group.gid, group.members)
    members = ", ".join(sorted(_members(state, group.gid))) or "none"
    return f"added the group {group.name}: gid {group.gid}, members {members}"


def change(state: SecurityState, request: ChangeGroup) -> str:
    if request == ChangeGroup(request.name):
        raise SectorError(errno.EINVAL, "nothing to change: see `sector group set --help`")
    old_gid = _find(state, request.name)
    name = request.name if request.new_name is None else request.new_name
    gid = old_gid if request.gid is None else request.gid
    del state.groups[request.name]
    _define(state, name, gid)
    before = _members(state, old_gid)
    for member in request.leaving:
        if accounts.find(state, member).name not in before:
            raise SectorError(
                errno.ENOENT, f"{quoted(member)} is not a member of {quoted(request.name)}"
            )
    if gid != old_gid:
        _renumber(state, old_gid, gid)
    wanted = before if request.members is None else set(request.members)
    wanted = wanted.union(request.joining).difference(request.leaving)
    _leave(state, gid, before - wanted)
    _join(state, gid, wanted)
    changes = [f"name {name}"] * (name != request.name) + [f"gid {gid}"] * (gid != old_gid)
    changes += [f"added {member}" for member in sorted(wanted - before)]
    changes += [f"removed {member}" for member in sorted(before - wanted)]
    return f"changed the group {request.name}: {', '.join(changes) or 'it is as it was'}"


def remove(state: SecurityState, name: str) -> str:
    gid = _find(state, name)
    _leave(state, gid, members := _members(state, gid))
    del state.groups[name]
    return f"removed the group {name}: gid {gid}, members {', '.join(sorted(members)) or 'none'}"


def _find(state: SecurityState, name: str) -> int:
    if name not in state.groups:
        alike = [other for other in state.groups if other.lower() == name.lower()]
        fix = f"did you mean {alike[0]}?" if alike else "see `sector group list`"
        raise SectorError(errno.ENOENT, f"there is no group {quoted(name)}: {fix}")
    return state.groups[name]


def _define(state: SecurityState, name: str, gid: int) -> None:
    check_name(name)
    if name.isdecimal():
        raise SectorError(errno.EINVAL, f"the name {name} would be read as a gid: add a letter")
    if not 0 < gid <= MAX_ID or gid == NOBODY:
        raise SectorError(
            errno.EINVAL,
            f"{gid} cannot be a group's gid: use one from 1 to {MAX_ID}, except {NOBODY}",
        )
    for other, its_gid in state.groups.items():
        if other.lower() == name.lower() or its_gid == gid:
            raise SectorError(
                errno.EEXIST, f"the group {quoted(other)} with gid {its_gid} exists already"
            )
    state.groups[name] = gid


def _members(state: SecurityState, gid: int) -> set[str]:
    return {one.name for one in state.accounts.values() if gid == one.gid or gid in one.groups}


def _join(state: SecurityState, gid: int, names: Collection[str]) -> None:
    for name in sorted(set(names) - _members(state, gid)):
        groups = (*accounts.find(state, name).groups, gid)
        accounts.change(state, ChangeAccount(name, groups=groups), None)


def _leave(state: SecurityState, gid: int, names: Collection[str]) -> None:
    for name in sorted(names):
        account = state.accounts[name]
        if account.gid == gid:
            raise SectorError(
                errno.EBUSY,
                f"that is the primary group of {quoted(name)}: "
                f"first run `sector user set {name} --gid GROUP`",
            )
        groups = tuple(other for other in account.groups if other != gid)
        state.accounts[name] = replace(account, groups=groups)


def _renumber(state: SecurityState, old: int, new: int) -> None:
    members = _members(state, old)
    if strangers := _members(state, new) - members:
        raise SectorError(
            errno.EEXIST,
            f"{quoted(min(strangers))} has the gid {new}, and would become a member: "
            "choose another gid, or add that account first",
        )
    for name in members:
        account = state.accounts[name]
        groups = tuple(dict.fromkeys(new if gid == old else gid for gid in account.groups))
        gid = new if account.gid == old else account.gid
        state.accounts[name] = replace(account, gid=gid, groups=groups)
