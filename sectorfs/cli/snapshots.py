"""The admin's list of snapshots."""

import json
import os
import time
from pathlib import Path

import click
import msgspec

from sectorfs.base.sizes import format_size
from sectorfs.cli.common import config_option, json_option, run_with_client, table
from sectorfs.errors import quoted
from sectorfs.protocol.snapshots import ListSnapshots


@click.command()
@config_option
@json_option
def snapshots(config: Path | None, as_json: bool) -> None:
    """List all snapshots, with the space that each alone holds.

    That is what dropping it would free, counted for one copy. `mkdir DIR/.snapshots/NAME` takes a
    snapshot, and `rmdir` drops it.

    \b
    sector snapshots
    """
    listed = run_with_client(config, lambda client: client.call(ListSnapshots()))
    if as_json:
        rows = [msgspec.structs.asdict(each) | {"path": os.fsdecode(each.path)} for each in listed]
        click.echo(json.dumps(rows, indent=2))
        return
    lines = [
        (
            time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(each.taken // 10**9)),
            each.uid,
            each.period or "by hand",
            format_size(each.held_alone),
            quoted(each.path),
        )
        for each in listed
    ]
    header = "TAKEN (UTC)", "UID", "SCHEDULE", "HOLDS ALONE", "PATH"
    click.echo(table([header, *lines]) if lines else "There are no snapshots.")
