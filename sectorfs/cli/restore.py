"""`sector restore`: rebuilding the master's database, and the rest of a lost first host."""

import errno
import os
import re
import socket
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sectorfs.base.atomic import sync_folder, write_atomically
from sectorfs.cli.bootstrap import checked_address, layout_options, make_layout
from sectorfs.cli.local_cluster import LocalCluster, kind_of
from sectorfs.cli.metadata import setting_database
from sectorfs.cli.security import read_secret, secret_option
from sectorfs.errors import SectorError
from sectorfs.master.config import MasterConfig
from sectorfs.master.meta.store.urls import connect_postgres
from sectorfs.wire.identity import Role

if TYPE_CHECKING:
    from sectorfs.auth.recovery import RecoveryKey
    from sectorfs.master.backup.restore import HostState, Restored
    from sectorfs.master.backup.salvage import SalvagedDatabase


@dataclass(frozen=True)
class _BackupChoice:
    """Which backup, and where to look for it."""

    key: "RecoveryKey"
    slaves: Sequence[str]
    backup: str | None
    allow_gap: bool
    of_postgres: bool  # whether the backup of a cluster on PostgreSQL is acceptable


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
@click.option(
    "--master",
    "master_config",
    type=click.Path(path_type=Path, dir_okay=False, exists=True, resolve_path=True),
    metavar="CONFIG",
    help="Instead of ADDRESS: rebuild only the database of the master with this config.",
)
@click.option(
    "--database",
    metavar="URL",
    help="A PostgreSQL database, filled from the backup if it is empty; or a new SQLite file.",
)
@click.option("--backup", metavar="ID", help="Which one, if the slaves hold several.")
@click.option("--allow-gap", is_flag=True, help="Stop at a missing part of the backup.")
@click.option("--name", help="Of this host's certificates. Default: its host name.")
@secret_option("key")
@layout_options
def restore(
    address: str | None,
    slaves: Sequence[str],
    folder: Path | None,
    master_config: Path | None,
    database: str | None,
    backup: str | None,
    allow_gap: bool,
    name: str | None,
    key_file: Path | None,
    **options: Any,
) -> None:
    """Rebuild a damaged database, or a lost first host that others reach at ADDRESS.

    It needs the recovery key. The metadata comes from the slaves. The accounts, the CA and the
    configs are made again unless they are there. Then start the services as usual.

    \b
    sudo sector restore head.example.org --slave node1
    sudo sector restore --master /etc/sector/master.toml
    sector restore --dir ~/cluster && sector up --dir ~/cluster
    """
    from sectorfs.auth.recovery import RecoveryKey
    from sectorfs.securityd.ca import rebuild_state
    from sectorfs.securityd.members import check_name
    from sectorfs.securityd.state import StateFile

    if sum(map(bool, (address, folder, master_config))) != 1 or (
        address and not (slaves or database)
    ):
        raise click.UsageError(
            "give this host's ADDRESS and a --slave, a --master, or the --dir of `sector up`"
        )
    data = None
    if master_config:
        config = master_config
    elif folder:
        cluster = LocalCluster(folder)
        if not cluster.exists():
            raise click.ClickException(f"there is no cluster in {cluster.folder}: check --dir")
        if key_file is None and cluster.recovery_key.exists():
            key_file = cluster.recovery_key
        slaves = [
            str(cluster.folder / one) for one in cluster.services() if kind_of(one) == "slave"
        ]
        config, data = cluster.config_file("master"), cluster.folder
    else:
        address = checked_address(str(address))
        check_name(name := name or socket.gethostname().partition(".")[0])
        layout = make_layout(**options)
        layout.prepare()
        config, data = layout.config(Role.MASTER), layout.data
    configured = MasterConfig.load(config).database if config.exists() else None
    if database and "://" not in database:
        database = os.path.abspath(os.path.expanduser(database))
    target = database or configured or str(Path(str(data), Role.MASTER, "metadata.db"))

    key = RecoveryKey.parse(read_secret("Recovery key", key_file))
    lacks_accounts = data is not None and StateFile(data / Role.SECURITY).is_lost()
    if "://" in target:
        choice = _BackupChoice(key, slaves, backup, allow_gap, of_postgres=True)
        host = _restore_postgres(choice, target, data or config.parent)
    elif lacks_accounts and _is_sound(Path(target)):
        host = _host_state_of_sqlite(Path(target))
    else:
        choice = _BackupChoice(key, slaves, backup, allow_gap, of_postgres=bool(database))
        host = _restore_sqlite(choice, Path(target))
    if data and lacks_accounts:
        rebuild_state(key, host.sealed_state, data / Role.SECURITY)
        click.echo("Restored the accounts and the CA.")
    if address and name:
        if host.topology and not (topology := layout.configs / "topology").exists():
            write_atomically(topology, host.topology)
        layout.write_first_host(name, address)
    if target != MasterConfig.load(config).database:
        with setting_database(config, target) as switch:
            switch()
    click.echo("Start whatever is not running, then run `sector fsck`.")


def _restore_sqlite(choice: _BackupChoice, path: Path) -> "HostState":
    from sectorfs.master.backup.salvage import SlaveList
    from sectorfs.master.meta.store.damage import DamageReport
    from sectorfs.master.meta.store.database import lock_beside, remove_database

    temporary = Path(f"{path}.restoring")
    with open(lock_beside(path), "rb"):
        salvaged = _salvage_at(path)
        if not choice.slaves:
            known = {*SlaveList(path).read(), *(salvaged.slaves() if salvaged else ())}
            choice = replace(choice, slaves=sorted(known))
        try:
            restored = _fetch(choice, temporary, salvaged)
            if os.geteuid() == 0:  # the master may run as the folder's owner
                os.chown(temporary, path.parent.stat().st_uid, path.parent.stat().st_gid)
            if salvaged:
                click.echo(f"The damaged database is now {salvaged.set_aside()}.")
            temporary.replace(path)
            DamageReport(path).clear()
            sync_folder(path.parent)
        finally:
            remove_database(temporary)
    _announce(restored)
    return restored.host


def _is_sound(path: Path) -> bool:
    import trio

    from sectorfs.master.meta.store.damage import verify
    from sectorfs.master.meta.store.database import DatabaseDamaged

    if not path.exists():
        return False
    try:
        trio.run(verify, path)
    except DatabaseDamaged:
        return False
    return True


def _host_state_of_sqlite(path: Path) -> "HostState":
    """Reads the host's state from a sound database, whose master may be running."""
    from sectorfs.master.backup.restore import host_state_in
    from sectorfs.master.meta.store.database import open_reader
    from sectorfs.master.meta.store.move import MOVED_SETTING

    with open_reader(path, lambda: None) as cursor:
        if cursor.execute("SELECT 1 FROM settings WHERE name = ?", [MOVED_SETTING]).fetchall():
            raise SectorError(
                errno.EINVAL,
                f"the metadata has moved from {path} to PostgreSQL: name it with --database URL",
            )
        click.echo(f"{path} is sound, and is left as it is.")
        return host_state_in(lambda sql, values: cursor.execute(sql, values).fetchall())


def _salvage_at(path: Path) -> "SalvagedDatabase | None":
    """Salvages what it can of a damaged database. Raises if the database is sound."""
    from sectorfs.master.backup.salvage import SalvagedDatabase

    if path.exists() and not _is_sound(path):
        return SalvagedDatabase(path)
    for leftover in (path, Path(f"{path}-wal")):
        if os.path.lexists(leftover):
            raise SectorError(
                errno.EEXIST,
                f"{leftover} exists, and a restore replaces nothing that is sound: move it away",
            )
    return None


def _restore_postgres(choice: _BackupChoice, url: str, scratch: Path) -> "HostState":
    from sectorfs.master.backup.restore import host_state_in
    from sectorfs.master.meta.store.database import Sqlite
    from sectorfs.master.meta.store.move import copy_tables, holds_metadata, open_target

    with closing(connect_postgres(url)) as database:
        if holds_metadata(database):
            click.echo(
                "The PostgreSQL database holds metadata, and is left as it is. To rebuild it from "
                "the slaves, name an empty one with --database."
            )
            return host_state_in(database.query)
    with open_target(url) as target, tempfile.TemporaryDirectory(dir=scratch) as folder:
        restored = _fetch(choice, temporary := Path(folder, "metadata.db"))
        with closing(Sqlite(temporary)) as source:
            copy_tables(source, target)
    _announce(restored)
    return restored.host


def _announce(restored: "Restored") -> None:
    click.echo(f"Restored {restored.inodes} files and folders as of {time.ctime(restored.time)}.")
    if restored.lacks:
        click.echo(f"Warning: changes may be missing: {restored.lacks}.", err=True)


def _fetch(
    choice: _BackupChoice, temporary: Path, salvaged: "SalvagedDatabase | None" = None
) -> "Restored":
    import trio
    from tqdm import tqdm

    from sectorfs.base.addresses import join_address, split_address
    from sectorfs.cli.host_layout import PORTS
    from sectorfs.dataplane.blobs import Blobs
    from sectorfs.dataplane.extents import open_extent_io
    from sectorfs.master.backup import restore as backups
    from sectorfs.slave.volume.blobs import OfflineBlobs
    from sectorfs.wire.tls import Credentials

    async def fetch(credentials: Path) -> backups.Restored:
        def source_at(place: str) -> backups.BlobSource:
            if "/" in place:
                return OfflineBlobs(Path(place))
            has_port = re.fullmatch(r"([^:]+|\[.*\]):\d+", place)
            whole = place if has_port else join_address(place.strip("[]"), PORTS[Role.SLAVE])
            return Blobs(io, *split_address(whole))

        async with open_extent_io(Credentials(credentials)) as io:
            pool = backups.BlobPool(choice.key, source_at)
            await pool.ask(slaves, spread=not all("/" in place for place in slaves))
            own = salvaged.series() if salvaged else None
            series = await backups.choose_series(pool, choice.backup, own)
            if not choice.of_postgres:
                await backups.check_not_of_postgres(pool, series)
            for place, why in sorted(pool.silent.items()):
                click.echo(f"{place} was not asked, and may have a later backup: {why}", err=True)
            with tqdm(unit="B", unit_scale=True, disable=None, leave=False) as bar:
                return await backups.restore(
                    pool,
                    series,
                    temporary,
                    allow_gap=choice.allow_gap,
                    progress=bar.update,
                    salvaged=salvaged,
                )

    if not (slaves := choice.slaves):
        raise click.UsageError("the backup is on the slaves: name one of them with --slave HOST")
    with tempfile.TemporaryDirectory() as credentials:
        choice.key.issue_credentials(Role.MASTER, "restore", Path(credentials))
        return trio.run(fetch, Path(credentials))
