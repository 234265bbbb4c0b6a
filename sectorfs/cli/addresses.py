"""`sector address`: where hosts and clients look for the masters and the security server."""

import errno
import ipaddress
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from sectorfs.auth.credentials import read_identity
from sectorfs.base.addresses import join_address, split_address
from sectorfs.base.config import read_toml
from sectorfs.base.locations import SYSTEM_CONFIG_FOLDER, find_client_config
from sectorfs.cli.common import config_option, json_option, load_client_config, table
from sectorfs.cli.login import LOGGED_OUT_CONFIG
from sectorfs.cli.security import ask_security
from sectorfs.errors import SectorError
from sectorfs.protocol.addresses import (
    AddAddresses,
    ListedAddress,
    RemoveAddresses,
    WatchAddresses,
)
from sectorfs.wire.identity import Role

if TYPE_CHECKING:
    from sectorfs.auth.masters import MasterFinder

_ROLES = (Role.SECURITY, Role.MASTER)
_LABEL = r"[a-z0-9_][a-z0-9_-]{0,62}"


def parse_address(text: str) -> tuple[str, int | None]:
    """Reads HOST or HOST:PORT. A name need not resolve yet, since the move may be still to come."""
    cleaned = text.strip().lower()
    with_port = re.fullmatch(r"([^:]+|\[.+\]):([0-9]{1,5})", cleaned)
    host, port = (with_port[1], int(with_port[2])) if with_port else (cleaned, None)
    host = host.removeprefix("[").removesuffix("]")
    try:
        number = ipaddress.ip_address(host)
        host, is_valid = str(number), not number.is_unspecified
    except ValueError:
        is_name = re.fullmatch(rf"{_LABEL}(\.{_LABEL})*\.?", host) and len(host) < 254
        is_valid = bool(is_name) and not re.fullmatch(r"[0-9.]+", host)
    if not is_valid or (port is not None and not 0 < port < 65536):
        raise click.UsageError(
            f"{text[:80]!r} is not a host's address: write such as 10.2.0.1, head.example.org, "
            "10.2.0.1:7501 or [fd00::1]:7501"
        )
    return host, port


def _known(config: Path | None) -> list[ListedAddress]:
    """The cluster's list, and then those of this host's config that it does not mention."""
    cluster, own = ask_security(config, WatchAddresses()), load_client_config(config)
    mentioned = {*cluster.former, *(entry.address for entry in cluster.listed)}
    configured = _configured(own.masters, own.security)
    return [*cluster.listed, *(entry for entry in configured if entry.address not in mentioned)]


@click.group()
def address() -> None:
    """List and change the addresses of the masters and the security server.

    Services and clients learn them from the cluster and remember them, so their configs need no
    change. A master announces its own address when it starts.
    """


@address.command("list")
@json_option
@config_option
def list_addresses(as_json: bool, config: Path | None) -> None:
    """Show the addresses that are in use.

    \b
    sector address list
    """
    entries = sorted(_known(config), key=lambda entry: entry.role)
    if as_json:
        click.echo(msgspec.json.encode([msgspec.structs.asdict(entry) for entry in entries]))
    else:
        rows = [(entry.role, entry.address, entry.name or "-") for entry in entries]
        click.echo(table([("ROLE", "ADDRESS", "ANNOUNCED BY"), *rows]))


@address.command()
@click.argument("new", metavar="HOST[:PORT]")
@click.option(
    "--role",
    type=click.Choice([Role.MASTER.value, Role.SECURITY.value], False),
    help="Default: both, as on the first host.",
)
@config_option
def add(new: str, role: str | None, config: Path | None) -> None:
    """Tell all hosts of a further address. Do this before the first host moves there.

    Without a port, each service keeps the one that it has.

    \b
    sector address add 10.2.0.1
    sector address add gateway.example.org:17501 --role master
    """
    host, port = parse_address(new)
    if port and not role:
        raise click.UsageError("a port is one service's: add --role master or --role security")
    ports = _ports(_known(config))
    roles = [Role(role)] if role else _ROLES
    entries = [ListedAddress(each, join_address(host, port or ports[each])) for each in roles]
    ask_security(config, AddAddresses(entries))
    for entry in entries:
        click.echo(f"Hosts now also look for the {entry.role.noun} at {entry.address}.")


@address.command()
@click.argument("old", metavar="HOST[:PORT]")
@config_option
def remove(old: str, config: Path | None) -> None:
    """Take an address off the list, or all of a host's. Hosts whose configs name it try it last.

    \b
    sector address remove 10.1.0.1
    """
    host, port = parse_address(old)
    known = {entry.address: split_address(entry.address.lower()) for entry in _known(config)}
    chosen = [at for at, parts in known.items() if parts == (host, port or parts[1])]
    if not chosen and not port:
        raise SectorError(
            errno.ENOENT,
            f"no address of {host} is listed: see `sector address list`. "
            "For one that only other hosts' configs name, give its port too",
        )
    if not chosen and port:
        click.echo("That address was not listed, but other hosts' configs may name it.", err=True)
        chosen = [join_address(host, port)]
    ask_security(config, RemoveAddresses(chosen))
    click.echo(f"Removed {', '.join(chosen)}.")


@address.command()
@click.argument("server", metavar="HOST[:PORT]")
@click.option(
    "--config-dir",
    type=click.Path(path_type=Path, file_okay=False, exists=True),
    help="Default: the folder of the client.toml that other commands use, and /etc/sector.",
)
def learn(server: str, config_dir: Path | None) -> None:
    """On a host that missed a change, learn all addresses from the cluster at HOST.

    HOST runs the security server or the serving master, and must show this cluster's certificate.
    This serves every service and mount of this host, also those that are running. Without a port,
    those of this host's configs are tried.

    \b
    sudo sector address learn 10.2.0.1
    """
    import trio

    host, port = parse_address(server)
    folders = [config_dir] if config_dir else _usual_folders()
    found = {path for at in folders for name in ("*.toml", "*/*.toml") for path in at.glob(name)}
    learned = failed = 0
    for path in sorted(found):
        try:
            if masters := trio.run(_learn_for, path, host, port):
                click.echo(f"{path}: the masters are at {', '.join(masters)}")
                learned += 1
        except OSError as error:
            click.echo(f"{path}: {error.strerror}", err=True)
            failed += 1
    if failed:
        raise click.ClickException(
            f"{failed} of {learned + failed} configs have learned nothing: check the address, "
            "and run this as root for the services"
        )
    if not learned:
        places = " or ".join(map(str, folders))
        raise click.ClickException(f"there is no config in {places}: give --config-dir")


def _usual_folders() -> list[Path]:
    try:
        own = find_client_config().parent
    except SectorError:
        return [SYSTEM_CONFIG_FOLDER]
    is_roots_own = os.geteuid() == 0 and not os.environ.get("SECTOR_CONFIG")
    return list(dict.fromkeys([own, SYSTEM_CONFIG_FOLDER] if is_roots_own else [own]))


async def _learn_for(path: Path, host: str, port: int | None) -> list[str]:
    """Returns the masters' addresses, or none for a file that has no use for them."""
    from sectorfs.auth.address_book import AddressBook
    from sectorfs.auth.masters import MasterFinder
    from sectorfs.wire.control import connect
    from sectorfs.wire.tls import Credentials

    keys = read_toml(path)
    if "credentials" not in keys or path.name == LOGGED_OUT_CONFIG:
        return []
    try:
        config = msgspec.convert(keys, _AddressKeys)
    except msgspec.ValidationError as error:
        raise SectorError(errno.EINVAL, str(error)) from error
    folder = path.absolute().parent / Path(config.credentials).expanduser()
    if read_identity(folder).role is Role.SECURITY:
        return []
    ports = _ports(_configured(config.masters, config.security))
    security, master = (join_address(host, port or ports[role]) for role in _ROLES)
    book, credentials = AddressBook(folder, config.masters, config.security), Credentials(folder)
    try:
        async with connect(security, credentials, Role.SECURITY) as server:
            book.learn_from_security(await server.call(WatchAddresses()), security)
    except SectorError as first:
        try:
            await _ask_master(MasterFinder(credentials, book), master)
        except SectorError as second:
            raise SectorError(first.errno, f"{first}; {second}") from second
    book.save()
    return book.cluster.of(Role.MASTER) or book.masters()


async def _ask_master(finder: "MasterFinder", address: str) -> None:
    from sectorfs.base.tasks import open_background

    async with open_background() as nursery:
        nursery.start_soon(finder.follow)
        async with finder.connect(address) as master:
            finder.addresses.learn_from_master(await master.call(WatchAddresses()))


def _ports(known: list[ListedAddress]) -> dict[Role, int]:
    """Of each role's first address, or else the usual one."""
    from sectorfs.cli.host_layout import PORTS

    return PORTS | {entry.role: split_address(entry.address)[1] for entry in reversed(known)}


def _configured(masters: list[str], security: str) -> list[ListedAddress]:
    entries = [ListedAddress(Role.MASTER, at) for at in masters]
    return [*entries, ListedAddress(Role.SECURITY, security)] if security else entries


class _AddressKeys(msgspec.Struct):
    """What `learn` needs of any config. Some are for programs that this package may not import."""

    credentials: str
    masters: list[str] = []
    security: str = ""
