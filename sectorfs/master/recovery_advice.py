"""What a master with a damaged database tells the admin to run."""

import shlex
from pathlib import Path

from sectorfs.master.config import MasterConfig
from sectorfs.master.meta.store.urls import is_postgres


def recovery_advice(config: MasterConfig, config_file: Path) -> str:
    folder = config_file.parent.parent
    is_local = (folder / "cluster.toml").exists()  # a cluster of `sector up`
    where = shlex.quote(str(folder if is_local else config_file))
    restore = f"sector restore {'--dir' if is_local else '--master'} {where}"
    if is_postgres(config.database):
        slave = "" if is_local else " --slave HOST"
        return (
            "Stop the masters, make an empty PostgreSQL database, and rebuild the metadata there "
            f"from the slaves with `{restore}{slave} --database URL`"
        )
    if is_local:
        return f"To rebuild it from the slaves' backup, run `{restore} && sector up --dir {where}`"
    return (
        f"To rebuild it from the slaves' backup, run `{restore}` as root on the master's host, "
        "with the recovery key at hand. The master then serves again by itself"
    )
