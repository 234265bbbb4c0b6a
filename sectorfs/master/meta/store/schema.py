"""Makes the tables, and brings older ones up to date.

Each part of the master keeps a `schema.sql`, in which a line `-- version N` starts the statements
that lead from version N - 1 to N.
"""

import errno
import re
from collections.abc import Mapping
from pathlib import Path

from sectorfs.errors import SectorError
from sectorfs.master.meta.store.database import Database

# Databases store each part's name, so it must stay the same when its file moves.
_FILES = {
    "backup": "backup/schema.sql",
    "history": "meta/history/schema.sql",
    "jobs": "jobs/schema.sql",
    "replicas": "replicas/schema.sql",
    "store": "meta/store/schema.sql",
    "trash": "fs/trash/schema.sql",
    "usage": "meta/usage/schema.sql",
}


def installed_schemas() -> dict[str, str]:
    master = Path(__file__).parents[2]
    return {part: (master / file).read_text() for part, file in _FILES.items()}


def migrate(database: Database, schemas: Mapping[str, str]) -> None:
    """All of it happens, or none."""
    tables = database.tables()
    if tables and "versions" not in tables:
        raise SectorError(
            errno.EINVAL, "the database holds another program's tables: use a new one"
        )
    database.execute("BEGIN")
    if not tables:
        database.define("CREATE TABLE versions (part TEXT PRIMARY KEY, version INTEGER NOT NULL)")
    stored: dict[str, int] = dict(database.query("SELECT part, version FROM versions"))
    steps = {part: _steps(text) for part, text in schemas.items()}
    for part, version in stored.items():
        if version > (known := len(steps.get(part, ()))):
            database.execute("ROLLBACK")
            raise SectorError(
                errno.EINVAL,
                f"the database is from a newer release ({part} schema {version}, and this one "
                f"knows {known}): upgrade Sector on this host",
            )
    for part, versions in steps.items():
        for version in range(stored.get(part, 0), len(versions)):
            for statement in versions[version]:
                database.define(statement)
            database.execute("DELETE FROM versions WHERE part = ?", (part,))
            database.execute("INSERT INTO versions VALUES (?, ?)", (part, version + 1))
    database.commit()


def _steps(schema: str) -> list[list[str]]:
    versions = re.split(r"^-- version \d+$", schema, flags=re.MULTILINE)[1:]
    return [
        [statement for statement in re.sub(r"--.*", "", text).split(";") if statement.strip()]
        for text in versions
    ]
