"""`sector restore` and `sector move-metadata`: rebuilding and moving the master's database."""

import errno
import json
import os
import re
import socket
import tempfile
import time
import tomllib
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sectorfs.cli.install import checked_address, layout_options, make_layout
from sectorfs.cli.local_cluster import LocalCluster, kind_of
from sectorfs.cli.security import read_secret, secret_option
from sectorfs.errors import SectorError
from sectorfs.master.config import MasterConfig
from sectorfs.master.store.urls import connect_postgres, is_postgres
from sectorfs.wire.identity import Role

if TYPE_CHECKING:
    from sectorfs.security.recovery import RecoveryKey


@click.command()
@click.argument("address", required=False)
@click.option(
    "--slave",
    "slaves",
    multiple=True,
    metavar="HOST[:PORT]",
    help="Any slave, which names the others; or the data folder of one on this host.",
)
@click.option(
    "--dir",
    "folder",
    type=click.Path(path_type=Path, file_okay=False),
    help="Instead of ADDRESS and --slave, for a cluster of `sector up`.",
)
@click.option("--database", metavar="URL", help="Of a cluster whose metadata is in PostgreSQL.")
@click.option("--backup", metavar="ID", help="Which one, if the slaves hold several.")
@click.option("--allow-gap", is_flag=True, help="Stop at a missing part of the backup.")
@click.option("--name", help="Of this host's certificates. Default: its host name.")
@secret_option("key")
@layout_options
def restore(
    address: str | None,
    slaves: Sequence[str],
    folder: Path | None,
    database: str | None,
    backup: str | None,
    allow_gap: bool,
    name: str | None,
    key_file: Path | None,
    **options: Any,
) -> None:
    """Rebuild a lost first host, which others reach at ADDRESS, with the recovery key.

    The metadata comes from the slaves. The accounts, the CA and the configs are made again unless
    they are there. Then start the services as usual.

    \b
    sudo sector restore head.example.org --slave node1
    sector restore --dir ~/cluster && sector up --dir ~/cluster
    """
    from sectorfs.security.members import check_name
    from sectorfs.security.recovery import RecoveryKey

    if folder:
        cluster = LocalCluster(folder)
        if not cluster.exists():
            raise click.ClickException(f"there is no cluster in {cluster.folder}: check --dir")
        if key_file is None and cluster.recovery_key.exists():
            key_file = cluster.recovery_key
        slaves = [
            str(cluster.folder / one) for one in cluster.services() if kind_of(one) == "slave"
        ]
        config, data = cluster.config_file("master"), cluster.folder
    elif address and (slaves or database):
        address = checked_address(address)
        check_name(name := name or socket.gethostname().partition(".")[0])
        layout = make_layout(**options)
        layout.prepare()
        config, data = layout.config(Role.MASTER), layout.data
    else:
        raise click.UsageError(
            "give this host's ADDRESS and a --slave, or the --dir of `sector up`"
        )
    if not database and config.exists():
        database = MasterConfig.load(config).database
    database = database or str(data / Role.MASTER / "metadata.db")

    key = RecoveryKey.parse(read_secret("Recovery key", key_file))
    if is_postgres(database):
        sealed_state = _sealed_state_from_postgres(database)
    else:
        sealed_state = _restore_database(key, Path(database), slaves, backup, allow_gap)
    if not any((data / Role.SECURITY).glob("*")):
        key.rebuild(sealed_state, data / Role.SECURITY)
        click.echo("Restored the accounts and the CA.")
    if address and name and not folder:
        had_config = config.exists()
        layout.write_first_host(name, address)
        if not had_config:
            _set_database(config, database)
    click.echo("Start the services, then run `sector fsck`.")


def _restore_database(
    key: "RecoveryKey", path: Path, slaves: Sequence[str], backup: str | None, allow_gap: bool
) -> bytes:
    import trio
    from tqdm import tqdm

    from sectorfs.client.blobs import Blobs
    from sectorfs.client.extents import open_extent_io
    from sectorfs.master.backup import restore as backups
    from sectorfs.master.store.database import lock_beside
    from sectorfs.security.layout import PORTS
    from sectorfs.wire.control import join_address, split_address
    from sectorfs.wire.tls import Credentials

    async def fetch(credentials: Path) -> backups.Restored:
        def source_at(place: str) -> backups.Source:
            if "/" in place:
                return backups.SlaveFolder(Path(place))
            has_port = re.fullmatch(r"([^:]+|\[.*\]):\d+", place)
            whole = place if has_port else join_address(place.strip("[]"), PORTS[Role.SLAVE])
            return Blobs(io, *split_address(whole))

        async with open_extent_io(Credentials(credentials)) as io:
            pool = backups.Pool(key, source_at)
            await pool.ask(slaves, spread=not all("/" in place for place in slaves))
            series = await backups.choose_series(pool, backup)
            for place, why in sorted(pool.silent.items()):
                click.echo(f"{place} was not asked, and may have a later backup: {why}", err=True)
            with tqdm(unit="B", unit_scale=True, disable=None, leave=False) as bar:
                return await backups.restore(
                    pool, series, path, allow_gap=allow_gap, progress=bar.update
                )

    with open(lock_beside(path), "rb"), tempfile.TemporaryDirectory() as credentials:
        for leftover in (path, Path(f"{path}-wal")):
            if os.path.lexists(leftover):
                raise SectorError(
                    errno.EEXIST, f"{leftover} exists, and a restore replaces nothing: move it away"
                )
        key.issue_credentials(Role.MASTER, "restore", Path(credentials))
        restored = trio.run(fetch, Path(credentials))
    click.echo(f"Restored {restored.inodes} files and folders as of {time.ctime(restored.time)}.")
    return restored.sealed_state


def _sealed_state_from_postgres(url: str) -> bytes:
    from sectorfs.master.backup.restore import sealed_state_in

    with closing(connect_postgres(url)) as database:
        return sealed_state_in(database)


@click.command("move-metadata")
@click.argument("master_config", type=click.Path(path_type=Path, dir_okay=False, resolve_path=True))
@click.argument("url")
def move_metadata(master_config: Path, url: str) -> None:
    """Move a stopped master's metadata from SQLite to an empty PostgreSQL database.

    Sets `database` in MASTER_CONFIG. Keep the password in ~/.pgpass, not in the URL.

    \b
    sector move-metadata /etc/sector/master.toml postgresql://sector@db1/sector
    """
    from tqdm import tqdm

    from sectorfs.master.store.move import move_to_postgres

    source = MasterConfig.load(master_config).database
    if is_postgres(source):
        raise click.ClickException(f"{master_config} already names a PostgreSQL database")
    with tqdm(unit=" rows", unit_scale=True, disable=None, leave=False) as bar:

        def progress(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        move_to_postgres(Path(source), url, progress)
    _set_database(master_config, url)
    click.echo(f"Moved. Start the master; {source} is no longer used.")


def _set_database(config: Path, database: str) -> None:
    """Changes that one line, so that the admin's comments stay."""
    from sectorfs.security.credentials import write_for_owner

    old = config.read_text(encoding="utf-8-sig")
    line = f"database = {json.dumps(database, ensure_ascii=False)}"
    new = re.sub(r"""(?m)^[ \t]*["']?database["']?[ \t]*=.*$""", lambda _: line, old)
    if tomllib.loads(new) != tomllib.loads(old) | {"database": database}:
        raise SectorError(errno.EINVAL, f"now set `database` in {config} by hand")
    write_for_owner(config, new.encode(), 0o600)
