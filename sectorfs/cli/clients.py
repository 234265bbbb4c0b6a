"""`sector clients` and `sector evict`, which do what `.cluster/clients` does, without a mount."""

import enum
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from sectorfs.cli.common import config_option, json_option, run_with_client, table
from sectorfs.protocol.client_texts import describe_client, describe_state, one_line
from sectorfs.protocol.clients import ClientSummary, DescribeClient, EvictClient, ListClients
from sectorfs.protocol.sessions import Caller, client_id

if TYPE_CHECKING:
    from sectorfs.client.session.client import Client


THROUGH_THE_MOUNT = "Any user can read .cluster/clients in the mount"


@click.command()
@config_option
@json_option
@click.argument("id", required=False)
def clients(config: Path | None, as_json: bool, id: str | None) -> None:
    """List the mounts and other clients, or show what one of them holds.

    It asks each client, so one that is frozen shows as `not answering`, after 2 s.

    \b
    sector clients
    sector clients 3f9a1c20b7e4
    """
    if id is not None:
        request = DescribeClient(_caller(), _normal(id))
        details = run_with_client(config, lambda client: client.call(request), THROUGH_THE_MOUNT)
        click.echo(_json_of(details) if as_json else describe_client(details), nl=as_json)
        return
    others = run_with_client(config, _others, THROUGH_THE_MOUNT)
    if as_json:
        click.echo(_json_of(others))
    elif others:
        header = "ID", "STATE", "HOST", "USER", "PROGRAM", "VERSION", "MOUNT"
        click.echo(table([header, *map(_row, others)]))
    else:
        click.echo("No other client has a session.")


@click.command()
@config_option
@click.argument("id")
def evict(config: Path | None, id: str) -> None:
    """End a client's session, which frees its locks and leases at once.

    What it has not yet committed is lost. A mount that is alive carries on in a new session.

    \b
    sector evict 3f9a1c20b7e4
    """

    async def work(client: "Client") -> ClientSummary:
        details = await client.call(DescribeClient(_caller(), _normal(id)))
        await client.call(EvictClient(_caller(), details.summary.id))
        return details.summary

    evicted = run_with_client(config, work, "Only an admin may evict a client")
    click.echo(f"Evicted {evicted.id} on {one_line(evicted.process.host or evicted.address)}.")


async def _others(client: "Client") -> list[ClientSummary]:
    found = await client.call(ListClients(_caller(), probe=True))
    return [each for each in found if each.id != client_id(client.welcome.session)]


def _row(client: ClientSummary) -> list[str]:
    process = client.process
    words = process.host, process.user, process.program, process.version, client.mount_point
    return [client.id, describe_state(client), *(one_line(word) or "-" for word in words)]


def _json_of(reply: object) -> str:
    return json.dumps(_plain(reply), indent=2)


def _plain(value: object) -> object:
    """With each field under its name, which msgspec would not do for rows, and paths as text."""
    match value:
        case msgspec.Struct():
            return {name: _plain(each) for name, each in msgspec.structs.asdict(value).items()}
        case list():
            return [_plain(each) for each in value]
        case bytes():
            return os.fsdecode(value)
        case enum.IntEnum():
            return value.name.lower()
    return value


def _normal(id: str) -> str:
    """It may be the path of the client's file, as `grep -l` prints it."""
    return os.path.basename(id.strip()).lower()


def _caller() -> Caller:
    from sectorfs.client.paths import local_caller  # slow to import, for `--help`

    return local_caller()
