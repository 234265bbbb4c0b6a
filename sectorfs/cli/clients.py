"""`sector clients` and `sector evict`, which do what `.cluster/clients` does, without a mount."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from sectorfs.cli.common import config_option, load_client_config, run_with_client, table
from sectorfs.cli.status_source import lacks_credentials, no_credentials
from sectorfs.protocol.client_texts import describe_client, describe_state, one_line
from sectorfs.protocol.clients import ClientSummary, DescribeClient, EvictClient, ListClients
from sectorfs.protocol.sessions import Caller, client_id

if TYPE_CHECKING:
    from sectorfs.client.session.client import Client


@click.command()
@config_option
@click.argument("id", required=False)
def clients(config: Path | None, id: str | None) -> None:
    """List the mounts and other clients, or show what one of them holds.

    \b
    sector clients
    sector clients 3f9a1c20b7e4
    """
    if lacks_credentials(settings := load_client_config(config)):
        raise no_credentials(settings, "without them only the mount's .cluster/clients shows this")
    if id is not None:
        request = DescribeClient(_caller(), _normal(id))
        details = run_with_client(config, lambda client: client.call(request))
        click.echo(describe_client(details), nl=False)
    elif others := run_with_client(config, _others):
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

    if lacks_credentials(settings := load_client_config(config)):
        raise no_credentials(settings, "only an admin may evict a client")
    evicted = run_with_client(config, work)
    click.echo(f"Evicted {evicted.id} on {one_line(evicted.process.host or evicted.address)}.")


async def _others(client: "Client") -> list[ClientSummary]:
    found = await client.call(ListClients(_caller()))
    return [each for each in found if each.id != client_id(client.welcome.session)]


def _row(client: ClientSummary) -> list[str]:
    process = client.process
    words = process.host, process.user, process.program, process.version, client.mount_point
    return [client.id, describe_state(client), *(one_line(word) or "-" for word in words)]


def _normal(id: str) -> str:
    return id.strip().lower()


def _caller() -> Caller:
    from sectorfs.client.paths import local_caller  # slow to import, for `--help`

    return local_caller()
