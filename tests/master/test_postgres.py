"""A cluster on real PostgreSQL servers, which gain a standby, fail over and are lost."""

import json
import os
import shutil

import pytest
import trio

from tests.support.cluster import Cluster
from tests.support.postgres import PostgresServer
from tests.support.trash import turn_trash_off_without_a_mount
from tests.support.waiting import wait_for

OLD, NEW = os.urandom(300_000), os.urandom(300_000)


@pytest.fixture
def cluster():
    with Cluster(compute=False, mounted=False, slaves=1) as started:
        trio.run(turn_trash_off_without_a_mount, started)
        yield started


def put(cluster, content, name="/file", **options):
    (source := cluster.home / "source").write_bytes(content)
    return cluster.sector("put", source, name, **options)


def get(cluster, name="/file"):
    cluster.sector("get", name, target := cluster.home / os.urandom(4).hex())
    return target.read_bytes()


def status(cluster):
    done = cluster.sector("status", "--json", check=False)
    return json.loads(done.stdout or "{}")


def wait_for_warning(cluster, words):
    wait_for(lambda: words in str(status(cluster).get("warnings")), f"the warning {words!r}")


def wait_for_deletions(cluster):
    wait_for(lambda: status(cluster).get("deleting") == 0, "the deletions")


def test_a_failover_to_an_asynchronous_standby_finds_the_old_version_and_names_the_new(cluster):
    config = cluster.config_file("master")
    put(cluster, OLD)
    cluster.stop(["master"])
    with PostgresServer() as primary, PostgresServer(primary) as standby:
        url = f"postgresql://sector@/postgres?host={primary.host},{standby.host}"
        cluster.sector("move-metadata", config, url)
        cluster.up()
        assert "'standby' is asynchronous" in put(cluster, NEW, check=False).stderr
        assert get(cluster) == OLD

        cluster.stop(["master"])
        config.write_text(f"{config.read_text()}accept_asynchronous_standbys = true\n")
        cluster.up()
        standby.admin("SELECT pg_wal_replay_pause()")
        put(cluster, OLD)
        wait_for(lambda: status(cluster)["deleting"], "a deletion to wait")
        standby.admin("SELECT pg_wal_replay_resume()")
        wait_for_deletions(cluster)

        standby.stop()
        put(cluster, NEW)
        wait_for_warning(cluster, "'standby' is not connected")
        assert status(cluster)["deleting"]
        primary.stop()
        standby.start()
        standby.admin("SELECT pg_promote()")
        wait_for_warning(cluster, "has changes that the database lacks")
        assert get(cluster) == OLD

        # The first host is lost too. The slaves have what the standby never got.
        backup = str(status(cluster)["warnings"]).partition("--backup ")[2][:12]
        cluster.kill("master", "security")
        shutil.rmtree(cluster.folder / "security")
        restore = ["restore", "--dir", cluster.folder, "--backup", backup]
        config.write_text(config.read_text().replace(url, "metadata.db"))
        assert "in PostgreSQL" in cluster.sector(*restore, check=False).stderr
        cluster.sector(*restore, "--database", standby.new_database())
        cluster.up()
        assert get(cluster) == NEW
        cluster.stop(["master"])


def test_standbys_come_and_go_under_a_master(cluster):
    cluster.stop(["master"])
    with PostgresServer() as primary:
        cluster.sector("move-metadata", cluster.config_file("master"), primary.url)
        cluster.up()
        put(cluster, OLD)
        # The base backup takes a while, and its two connections bear the standby's name.
        with PostgresServer(primary, backup_options=["--max-rate=15M"]):
            wait_for_warning(cluster, "refuses all changes")
            primary.set("synchronous_standby_names", "standby")
            put(cluster, NEW)
        primary.set("synchronous_standby_names", "")
        put(cluster, OLD)
        wait_for_warning(cluster, "forget-standbys")
        wait_for(lambda: status(cluster)["deleting"], "a deletion to wait")
        assert cluster.sector("forget-standbys").stdout == "Forgot 'standby'.\n"
        wait_for_deletions(cluster)
        cluster.stop(["master"])
