"""A cluster moves from SQLite to PostgreSQL, and then loses one master after another."""

import json
import os
import shutil
import subprocess

import pytest

from sectorfs.auth.address_book import BOOK_FILE
from tests.support.standby import TwoMasters
from tests.support.waiting import wait_for


@pytest.fixture
def moved(postgres):
    with TwoMasters() as cluster:
        (cluster.mount / "before").write_text("from SQLite")
        url, config = postgres.new_database(), cluster.config_file("master")
        assert "stop it first" in cluster.sector("move-metadata", config, url, check=False).stderr
        cluster.stop(["master"])
        left_behind = shutil.copy(config, config.with_name("old.toml"))
        cluster.sector("move-metadata", config, url)
        old = cluster.run("python", "-m", "sectorfs.master", left_behind, check=False)
        assert "was moved to PostgreSQL" in old.stderr
        cluster.add_standby(url)
        yield cluster


def wait_for_masters(cluster, states):
    def shown():
        masters = json.loads(cluster.sector("status", "--json").stdout)["masters"]
        return {master["name"]: master["state"] for master in masters}

    wait_for(lambda: shown() == states, f"the masters to be {states}")


def test_a_running_cp_sees_no_error_as_masters_and_the_database_fail(moved, postgres):
    def send_more():
        sent.append(os.urandom(300_000))
        cp.stdin.write(sent[-1])
        cp.stdin.flush()
        (moved.mount / f"step-{len(sent)}").write_bytes(sent[-1])

    sent = []
    wait_for_masters(moved, {"master": "active", "master-2": "standby"})
    assert (moved.mount / "before").read_text() == "from SQLite"
    with subprocess.Popen(["cp", "/dev/stdin", moved.mount / "copy"], stdin=subprocess.PIPE) as cp:
        send_more()
        moved.kill("master")
        send_more()
        wait_for_masters(moved, {"master": "down", "master-2": "active"})
        assert moved.terms_of("master-2") == 1
        moved.up()
        moved.freeze("master-2")
        send_more()
        assert moved.terms_of("master") == 2
        moved.thaw("master-2")
        wait_for(lambda: moved.log_file("master-2").read_text().count("it is a standby") == 2)
        postgres.stop()
        postgres.start()
        send_more()
    assert cp.returncode == 0
    assert (moved.mount / "copy").read_bytes() == b"".join(sent)
    assert [(moved.mount / f"step-{n}").read_bytes() for n in range(1, 5)] == sent


def test_a_host_that_missed_the_standby_learns_of_it_with_the_first_host_gone(moved):
    moved.stop(["slave-1", "slave-2"])
    (moved.credentials("slave-2") / BOOK_FILE).unlink()
    moved.kill("security", "master")
    moved.start(["slave-1"])  # which remembers
    moved.launch("slave-2")
    standby = moved.settings_of("master-2")["listen"]
    moved.sector("address", "learn", standby, "--config-dir", moved.folder / "config")
    registered = f"registered with the master at {standby}"
    wait_for(lambda: registered in moved.log_file("slave-2").read_text())
    assert (moved.mount / "before").read_text() == "from SQLite"


def test_a_standby_takes_over_from_a_master_that_is_revoked(moved):
    with (moved.mount / "log").open("wb", buffering=0) as log:
        log.write(b"before, ")
        os.fsync(log.fileno())
        moved.sector("cert", "revoke", revoked := moved.serving())
        wait_for(lambda: not moved.is_running(revoked), "the revoked master to stop")
        log.write(b"and after")
    assert (moved.mount / "log").read_bytes() == b"before, and after"
