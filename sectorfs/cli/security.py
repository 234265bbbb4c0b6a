"""What the commands that talk to the security server share."""

import contextlib
import errno
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from sectorfs.base.config import ClientConfig
from sectorfs.cli.common import load_client_config, require_credentials
from sectorfs.errors import SectorError
from sectorfs.protocol.security import Applied
from sectorfs.wire.messages import Reply, Request

Command = TypeVar("Command", bound=Callable[..., Any])

MAX_SECRET_BYTES = 8192


def secret_option(name: str) -> Callable[[Command], Command]:
    return click.option(
        f"--{name}-file",
        type=click.Path(path_type=Path, dir_okay=False),
        metavar="FILE",
        help=f"Read the {name} from here. Default: a prompt, or standard input.",
    )


def read_secret(what: str, file: Path | None, *, new: bool = False) -> str:
    """A secret is never an argument, where other users and the shell's history would see it."""
    if file is None and sys.stdin.isatty():
        return str(click.prompt(what, hide_input=True, confirmation_prompt=new, err=True))
    with click.open_file(file or "-", "rb") as source:
        line: bytes = b"\n"
        while line.isspace():
            line = source.readline(MAX_SECRET_BYTES)
    origin = file or "standard input"
    try:
        secret = line.decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError:
        raise SectorError(errno.EINVAL, f"{origin} is not UTF-8 text: save it as that") from None
    if not secret:
        raise SectorError(errno.EINVAL, f"expected the {what.lower()} as a line of {origin}")
    return secret


def ask_security(given: Path | None, request: Request[Reply]) -> Reply:
    """One call, with the credentials that `--config`, or its default, names."""
    import trio

    from sectorfs.auth.address_book import AddressBook
    from sectorfs.auth.renewal import renew_if_due
    from sectorfs.protocol.addresses import WatchAddresses
    from sectorfs.wire.tls import Credentials

    require_credentials(config := load_client_config(given))
    if not config.security:
        raise SectorError(errno.EINVAL, 'add the key security = "HOST:PORT" to the client config')

    async def ask() -> Reply:
        credentials, addresses = Credentials(config.credentials), AddressBook.of(config)
        with contextlib.suppress(OSError):  # the call itself will say if anything is wrong
            await renew_if_due(credentials, addresses)
        async with addresses.connect_security(credentials) as (server, address):
            reply = await server.call(request)
            with contextlib.suppress(SectorError):  # the request may have revoked us
                addresses.learn_from_security(await server.call(WatchAddresses()), address)
            return reply

    return trio.run(ask)


def security_address(config: ClientConfig) -> str:
    """Where the security server answers now, to be passed on or called without a certificate."""
    import trio

    from sectorfs.auth.address_book import AddressBook
    from sectorfs.auth.credentials import read_ca
    from sectorfs.auth.enrolment import Anonymous

    async def find() -> str:
        addresses = AddressBook.of(config)
        if len(addresses.security()) < 2:
            return config.security
        async with addresses.connect_security(Anonymous(read_ca(config.credentials))) as (_, found):
            return found

    return trio.run(find)


def apply(given: Path | None, request: Request[Applied], done: str) -> None:
    in_force = ask_security(given, request).in_force
    click.echo(done)
    if not in_force:
        click.echo("No master has confirmed this: it applies as soon as one connects.", err=True)
