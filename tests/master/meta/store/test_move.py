import errno
import itertools
from contextlib import closing

import pytest

from sectorfs.cli.metadata import move_metadata
from sectorfs.master.config import MasterConfig
from sectorfs.master.meta.store.database import Sqlite
from sectorfs.master.meta.store.move import check_not_moved
from sectorfs.master.meta.store.postgres import Postgres
from sectorfs.master.meta.store.store import Store
from sectorfs.master.replicas.grants import GrantTable
from tests.support.master import open_database, refused


class Killed(BaseException):
    pass


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "master.toml"
    path.write_text(
        'listen = "127.0.0.1:1"\nsecurity = "127.0.0.1:2"\ncredentials = "keys"\n'
        '# a comment\ndatabase = "metadata.db"\n'
    )
    path.chmod(0o640)
    serve(path)
    return path


def serve(config):
    """As a master would. Returns how many have served before it."""
    with closing(open_database(MasterConfig.load(config).database)) as database:
        store = Store(database)
        check_not_moved(store)
        GrantTable(store)
        earlier = store.value("SELECT COUNT(*) FROM settings WHERE name LIKE 'séance-%'")
        store.set_setting("cluster", b"ours")
        store.set_setting(f"séance-{earlier}", b"")
        store.commit()
        assert "séance-0" in store.column("SELECT name FROM settings")
        return earlier


def move(config, url):
    move_metadata.callback(config, url)


@pytest.mark.parametrize("step", range(9))
def test_a_move_that_is_killed_leaves_a_master_that_works_and_can_be_run_again(
    config, postgres, monkeypatch, step
):
    def dying(commit):
        def commit_between_chances(database):
            if next(chances) == step:
                raise Killed
            commit(database)
            if next(chances) == step:
                raise Killed

        return commit_between_chances

    url, chances = postgres.new_database(), itertools.count(-2)  # the first commit changes nothing
    with monkeypatch.context() as patched, pytest.raises(Killed):
        for kind in (Sqlite, Postgres):
            patched.setattr(kind, "commit", dying(kind.commit))
        move(config, url)
    assert serve(config) == 1
    move(config, url)
    assert (MasterConfig.load(config).database, serve(config)) == (url, 2)
    assert "# a comment" in config.read_text() and config.stat().st_mode & 0o777 == 0o640
    with closing(Sqlite(config.with_name("metadata.db"))) as left, refused(errno.ESTALE):
        check_not_moved(Store(left))


def test_a_copy_that_a_master_has_served_from_is_never_overwritten(config, postgres):
    old = config.with_name("metadata.db")
    before = config.read_text(), old.read_bytes()
    move(config, url := postgres.new_database())
    serve(config)
    config.write_text(before[0])
    move(config, url)  # only the config was left to change
    assert serve(config) == 2
    config.write_text(before[0])
    old.write_bytes(before[1])
    with refused(errno.EEXIST):
        move(config, url)


def test_a_config_that_cannot_be_changed_stops_the_move_before_it_begins(config, postgres):
    config.with_name(".master.toml.new").mkdir()
    with refused(errno.EISDIR, "cannot change"):
        move(config, postgres.new_database())
    assert serve(config) == 1
    assert not postgres.admin("SELECT 1 FROM pg_tables WHERE schemaname = 'public'")


def test_sql_ascii_works_and_an_encoding_that_would_lose_names_is_refused(config, postgres):
    def database_in(encoding):
        name = encoding.lower()
        postgres.admin(f"CREATE DATABASE {name} OWNER sector ENCODING '{name}' TEMPLATE template0")
        return postgres.url.replace("/postgres?", f"/{name}?")

    with refused(errno.EINVAL, "LATIN1.*createdb"):
        move(config, database_in("LATIN1"))
    move(config, database_in("SQL_ASCII"))
    assert serve(config) == 1
