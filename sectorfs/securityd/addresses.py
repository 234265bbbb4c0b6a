"""The list of the masters' and the security server's addresses.

It has a file of its own, which is not in the backup: a restored head may be somewhere else, and
masters announce themselves again whenever they connect.
"""

import errno
import logging
from collections.abc import Collection
from pathlib import Path

import msgspec
from msgspec.structs import replace

from sectorfs.auth.credentials import write_for_owner
from sectorfs.auth.rules import parse_host
from sectorfs.base.addresses import join_address, split_address
from sectorfs.base.events import WatchedVersion
from sectorfs.errors import SectorError, quoted
from sectorfs.protocol.addresses import (
    MAX_ADDRESSES,
    AddressList,
    AnnounceMaster,
    ListedAddress,
    WatchAddresses,
)
from sectorfs.wire.identity import Peer, Role
from sectorfs.wire.rpc import Connection

log = logging.getLogger(__name__)

DIRECTORY_FILE = "addresses.json"


class _StoredAddresses(msgspec.Struct, frozen=True):
    """The content of the file."""

    configured: list[str]  # `masters` in the server's config, at the time
    announced: dict[str, str] = {}  # by the master's name
    added: list[ListedAddress] = []  # by admins
    former: list[str] = []  # the oldest first
    database: str = ""  # as the serving master last announced it


class AddressDirectory:
    """Keeps the list, and answers long polls for it. A change returns what to audit, or ""."""

    def __init__(self, folder: Path, configured: list[str]) -> None:
        self._file = folder / DIRECTORY_FILE
        self._watched = WatchedVersion()
        self._stored = _read(self._file) or _StoredAddresses(configured)
        if self._stored.configured != configured:  # this may be a copy of the cluster, elsewhere
            former = [address for address in self._stored.former if address not in configured]
            self._stored = replace(self._stored, configured=configured, announced={}, former=former)

    def current(self) -> AddressList:
        listed = _listed(self._stored)[:MAX_ADDRESSES]
        return AddressList(self._watched.version, listed, tuple(self._stored.former))

    def for_configs(self) -> list[str]:
        """The masters for a newcomer's config. It learns of the others when it starts."""
        stored = self._stored
        in_use = [address for address in stored.configured if address not in stored.former]
        return in_use or self.current().of(Role.MASTER) or stored.configured

    async def watch(self, request: WatchAddresses, _: Connection) -> AddressList:
        await self._watched.wait_past(request.version)
        return self.current()

    def announce(self, master: Peer, request: AnnounceMaster) -> str:
        stored, known = self._stored, self.current().of(Role.MASTER)
        if not (address := self._announced_address(master, request)):
            return ""
        is_stranger = stored.announced and master.name not in stored.announced
        has_own_database = request.database and stored.database not in ("", request.database)
        if is_stranger and has_own_database and address not in known:
            raise SectorError(
                errno.EEXIST,
                f"the master {quoted(master.name)} serves another database than "
                f"{', '.join(stored.announced)}: correct `database` in its config. If it is to "
                f"replace them, run `sector address add {address} --role master`",
            )
        others = {name: at for name, at in stored.announced.items() if at != address}
        earlier = others.get(master.name)
        changed = replace(
            _without(stored, [earlier] if earlier else []),
            announced=others | {master.name: address},
            database=request.database or stored.database,
        )
        self._store(_in_use_again(changed, [address]))
        if earlier:
            return f"moved from {earlier} to {address}"
        return "" if address in known else f"announced its address, {address}"

    def add(self, entries: list[ListedAddress]) -> str:
        entries = [replace(entry, name="") for entry in entries]
        roles = {entry.address: entry.role for entry in _listed(self._stored)}
        for entry in entries:
            split_address(entry.address)
            if entry.role not in (Role.MASTER, Role.SECURITY):
                raise SectorError(errno.EINVAL, "an address is a master's or the security server's")
            if (role := roles.setdefault(entry.address, entry.role)) is not entry.role:
                raise SectorError(
                    errno.EEXIST, f"{entry.address} is the {role.noun}'s: give another port"
                )
        changed = replace(self._stored, added=list(dict.fromkeys(self._stored.added + entries)))
        self._store(_in_use_again(changed, [entry.address for entry in entries]))
        added = (f"{entry.address} for the {entry.role.noun}" for entry in entries)
        return f"added the address {', and '.join(added)}"

    def remove(self, addresses: list[str], running: Collection[str]) -> str:
        """`running` has the names of the masters that are connected."""
        for name, address in self._stored.announced.items():
            if address in addresses and name in running:
                raise SectorError(
                    errno.EBUSY, f"the master {quoted(name)} is running at {address}: stop it first"
                )
        changed = _without(self._stored, addresses)
        if not any(entry.role is Role.MASTER for entry in _listed(changed)):
            raise SectorError(
                errno.EBUSY, "that would leave no master's address: add the new one first"
            )
        self._store(changed)
        return f"removed the address {', '.join(addresses)}"

    def keep_only(self, masters: Collection[str]) -> None:
        """Drops what was announced by masters with other names, which have been revoked."""
        gone = [at for name, at in self._stored.announced.items() if name not in masters]
        self._store(_without(self._stored, gone))

    def _announced_address(self, master: Peer, request: AnnounceMaster) -> str:
        """Empty if it would be of no use to other hosts."""
        try:
            host = parse_host(request.host)
        except ValueError as error:
            raise SectorError(errno.EINVAL, str(error)) from None
        if not 0 < request.port < 65536:
            raise SectorError(errno.EINVAL, f"{request.port} is not a port")
        if host.is_unspecified:
            host = parse_host(master.host)
        if host.is_loopback and not all(map(_is_loopback, self._stored.configured)):
            return ""
        return join_address(str(host), request.port)

    def _store(self, changed: _StoredAddresses) -> None:
        if changed == self._stored:
            return
        if len(_listed(changed)) > max(MAX_ADDRESSES, len(_listed(self._stored))):
            raise SectorError(
                errno.E2BIG,
                f"over the limit of {MAX_ADDRESSES} addresses: run `sector address remove` first",
            )
        try:
            write_for_owner(self._file, msgspec.json.encode(changed), 0o600)
        except OSError as error:
            raise SectorError(errno.EIO, f"cannot write {self._file}: {error.strerror}") from error
        self._stored = changed
        self._watched.advance()


def _listed(stored: _StoredAddresses) -> tuple[ListedAddress, ...]:
    """Each address once, with its master's name if that is known."""
    entries = [
        *(ListedAddress(Role.MASTER, address) for address in stored.configured),
        *stored.added,
        *(ListedAddress(Role.MASTER, at, name) for name, at in stored.announced.items()),
    ]
    distinct = {entry.address: entry for entry in entries if entry.address not in stored.former}
    return tuple(distinct.values())


def _without(stored: _StoredAddresses, addresses: list[str]) -> _StoredAddresses:
    return replace(
        stored,
        announced={name: at for name, at in stored.announced.items() if at not in addresses},
        added=[entry for entry in stored.added if entry.address not in addresses],
        former=list(dict.fromkeys(stored.former + addresses))[-MAX_ADDRESSES:],
    )


def _in_use_again(stored: _StoredAddresses, addresses: list[str]) -> _StoredAddresses:
    return replace(stored, former=[at for at in stored.former if at not in addresses])


def _is_loopback(address: str) -> bool:
    host = split_address(address)[0]
    try:
        return parse_host(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _read(file: Path) -> _StoredAddresses | None:
    try:
        return msgspec.json.decode(file.read_bytes(), type=_StoredAddresses)
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        log.warning("ignoring %s, so check `sector address list`: %s", file, error)
        return None
