"""The commands for metadata on PostgreSQL: `move-metadata` and `forget-standbys`."""

import contextlib
import errno
import json
import os
import re
import stat
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path

import click

from sectorfs.base.atomic import sync_folder
from sectorfs.cli.common import config_option, run_with_client
from sectorfs.errors import SectorError, quoted
from sectorfs.master.config import MasterConfig
from sectorfs.master.meta.store.urls import is_postgres
from sectorfs.protocol.cluster import ForgetStandbys


@click.command("move-metadata")
@click.argument("master_config", type=click.Path(path_type=Path, dir_okay=False, resolve_path=True))
@click.argument("url")
def move_metadata(master_config: Path, url: str) -> None:
    """Move a stopped master's metadata from SQLite to an empty PostgreSQL database.

    Sets `database` in MASTER_CONFIG. Keep the password in ~/.pgpass, not in the URL. If it is
    interrupted, run it again.

    \b
    sector move-metadata /etc/sector/master.toml postgresql://sector@db1/sector
    """
    from tqdm import tqdm

    from sectorfs.master.meta.store.move import finish_move, move_to_postgres

    def progress(done: int, total: int) -> None:
        bar.total = total
        bar.update(done - bar.n)

    source = MasterConfig.load(master_config).database
    if is_postgres(source):
        if source != url:
            raise click.ClickException(f"{master_config} already names a PostgreSQL database")
        finish_move(url)
        click.echo("The metadata is there already. Start the master.")
        return
    with (
        setting_database(master_config, url) as switch,
        tqdm(unit=" rows", unit_scale=True, disable=None, leave=False) as bar,
    ):
        move_to_postgres(Path(source), url, switch, progress)
    click.echo(f"Moved. Start the master; {source} is no longer used.")


@click.command("forget-standbys")
@config_option
def forget_standbys(config: Path | None) -> None:
    """Stop keeping deleted data for PostgreSQL standbys that are not connected.

    Never promote one of them afterwards, unless it has caught up again.

    \b
    sector forget-standbys
    """
    names = run_with_client(config, lambda client: client.call(ForgetStandbys()))
    click.echo(f"Forgot {', '.join(map(quoted, names))}." if names else "No standby is missing.")


@contextlib.contextmanager
def setting_database(config: Path, database: str) -> Iterator[Callable[[], None]]:
    """Writes the changed config to a temporary file, and yields the step that puts it in place.

    Only that one line changes, so the admin's comments stay, as does the file's owner.
    """

    def switch() -> None:
        temporary.replace(config)
        sync_folder(config.parent)

    old, status = config.read_text(encoding="utf-8-sig"), config.stat()
    line = f"database = {json.dumps(database, ensure_ascii=False)}"
    new = re.sub(r"""(?m)^[ \t]*["']?database["']?[ \t]*=.*$""", lambda _: line, old)
    try:
        is_right = tomllib.loads(new) == tomllib.loads(old) | {"database": database}
    except tomllib.TOMLDecodeError:
        is_right = False
    if not is_right:
        raise SectorError(errno.EINVAL, f'write `database = "..."` on one line in {config}')
    temporary = config.with_name(f".{config.name}.new")
    try:
        temporary.unlink(missing_ok=True)
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(new.encode())
            file.flush()
            os.fchown(file.fileno(), status.st_uid, status.st_gid)
            os.fchmod(file.fileno(), stat.S_IMODE(status.st_mode) & 0o660)  # for a password
            os.fsync(file.fileno())
    except OSError as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise SectorError(
            error.errno or errno.EIO,
            f"cannot change {config}: {error.strerror}. Run this as root, with PGPASSFILE set to "
            "the master's .pgpass if PostgreSQL asks for a password",
        ) from error
    try:
        yield switch
    finally:
        temporary.unlink(missing_ok=True)
