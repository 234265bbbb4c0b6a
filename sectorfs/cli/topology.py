"""`sector topology`: which site and rack the master takes each host to be in."""

from pathlib import Path

import click
import msgspec

from sectorfs.cli.common import config_option, json_option, run_with_client
from sectorfs.protocol.topology import GetTopology


@click.command()
@json_option
@config_option
def topology(as_json: bool, config: Path | None) -> None:
    """Print the topology in force, in the form of the topology file.

    Comments at the end say where that puts each slave.

    \b
    sector topology | ssh head2 'cat >/etc/sector/topology'
    """
    in_force = run_with_client(
        config,
        lambda client: client.call(GetTopology()),
        "Any user can read .cluster/topology in the mount",
    )
    if as_json:
        click.echo(msgspec.json.encode(in_force))
    else:
        click.echo(in_force.as_file().encode(), nl=False)
    if in_force.warning:
        click.echo(f"Warning: {in_force.warning}", err=True)
