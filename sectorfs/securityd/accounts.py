"""Decisions about accounts: what is a valid one, and what adding or removing one entails."""

import errno
import json
import posixpath

from msgspec.structs import replace

from sectorfs.auth.rules import MAX_ID, NOBODY, parse_ranges
from sectorfs.errors import SectorError, quoted
from sectorfs.protocol.security import Account, ChangeAccount, ChangeRules
from sectorfs.securityd.members import check_name, new_lineage
from sectorfs.securityd.state import SecurityState

MAX_LIST = 1024  # groups, folders or address ranges of one account
_CHANGEABLE = ("gid", "groups", "read", "write", "jobs", "addresses")


def add(state: SecurityState, account: Account, password_hash: str) -> str:
    """Like the other changes here, returns what the audit log is to say."""
    for other in state.accounts.values():
        if other.name == account.name or other.uid == account.uid:
            raise SectorError(
                errno.EEXIST,
                f"the account {quoted(other.name)} with uid {other.uid} exists already",
            )
    account = state.accounts[account.name] = _checked(replace(account, lineage=new_lineage()))
    state.password_hashes[account.name] = password_hash
    state.barred_uids.discard(account.uid)
    fields = ", ".join(_shown(account, field) for field in ("uid", *_CHANGEABLE))
    return f"added the account {account.name}: {fields}"


def change(state: SecurityState, request: ChangeAccount, password_hash: str | None) -> str:
    fields = {key: value for key in _CHANGEABLE if (value := getattr(request, key)) is not None}
    account = _checked(replace(find(state, request.name), **fields))
    changes = [_shown(account, field) for field in fields]
    if password_hash:
        state.password_hashes[account.name] = password_hash
        changes.append("a new password")
    if password_hash or request.end_logins:
        account = replace(account, lineage=new_lineage())
        changes.append("logins ended")
    if not changes:
        raise SectorError(errno.EINVAL, "nothing to change: see `sector user set --help`")
    state.accounts[account.name] = account
    return f"changed the account {account.name}: {', '.join(changes)}"


def remove(state: SecurityState, name: str) -> str:
    account = find(state, name)
    del state.accounts[name], state.password_hashes[name]
    # Bar the uid, or its jobs and its users on trusted hosts would escape the account's limits.
    state.barred_uids.add(account.uid)
    return f"removed the account {name}, and barred uid {account.uid}"


def change_rules(state: SecurityState, request: ChangeRules) -> str:
    changes = []
    if request.accounts_required is not None:
        state.accounts_required = request.accounts_required
        changes.append(f"accounts are {'required' if state.accounts_required else 'optional'}")
    if request.slave_ranges is not None:
        state.slave_ranges = parse_ranges(request.slave_ranges)
        changes.append(f"slaves may connect from {', '.join(state.slave_ranges) or 'anywhere'}")
    if request.unbar_uid is not None:
        if request.unbar_uid not in state.barred_uids:
            raise SectorError(errno.ENOENT, f"uid {request.unbar_uid} is not barred")
        state.barred_uids.remove(request.unbar_uid)
        changes.append(f"uid {request.unbar_uid} is no longer barred")
    return ", ".join(changes)


def find(state: SecurityState, name: str) -> Account:
    if name not in state.accounts:
        raise SectorError(
            errno.ENOENT, f"there is no account {quoted(name)}: see `sector user list`"
        )
    return state.accounts[name]


def _shown(account: Account, field: str) -> str:
    return f"{field} {json.dumps(getattr(account, field), ensure_ascii=False)}"


def _checked(account: Account) -> Account:
    check_name(account.name)
    for number in (account.uid, account.gid, *account.groups):
        if not 0 < number <= MAX_ID:
            raise SectorError(
                errno.EINVAL, f"an account's uid and groups are from 1 to {MAX_ID}, not {number}"
            )
    if account.uid == NOBODY:
        raise SectorError(errno.EINVAL, f"uid {NOBODY} is what root is squashed to: use another")
    if max(map(len, (account.groups, account.read, account.write, account.addresses))) > MAX_LIST:
        raise SectorError(
            errno.E2BIG, f"over the limit of {MAX_LIST} groups, folders or ranges in an account"
        )
    return replace(
        account,
        read=tuple(map(_folder, account.read)),
        write=tuple(map(_folder, account.write)),
        addresses=tuple(parse_ranges(account.addresses)),
    )


def _folder(path: str) -> str:
    if not path.startswith("/") or ".." in path.split("/") or "\0" in path:
        raise SectorError(
            errno.EINVAL,
            f"{quoted(path)} is not a folder's path from the cluster's root, such as /projects/sky",
        )
    return posixpath.normpath("/" + path.lstrip("/"))
