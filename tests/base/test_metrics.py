"""Scrapes of the real daemons, held against the example alerts and docs/monitoring.md."""

import re
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

from tests.support.cluster import Cluster
from tests.support.metrics import address_of, text_of, value, wait_until_whole
from tests.support.waiting import wait_for

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "contrib/systemd/alerts.yml"
KINDS = ("security", "master", "slave-1", "spe-1", "sphered", "mount")


@pytest.fixture(scope="module")
def taken():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


@pytest.fixture(scope="module")
def cluster(taken):
    settings = {"security": {"metrics": f"127.0.0.1:{taken}"}, "spe-2": {"metrics": ""}}
    with Cluster(slaves=2, settings=settings) as started:
        wait_until_whole(started)
        yield started


@pytest.fixture(scope="module")
def names(cluster):
    text = "".join(text_of(cluster, service) for service in KINDS)
    return set(re.findall(r"^# TYPE (sector_\w+)", text, re.MULTILINE))


def test_the_docs_list_exactly_the_metrics_that_daemons_give(names):
    page = (ROOT / "docs/monitoring.md").read_text()
    assert set(re.findall(r"`(sector_\w+)", page)) == names


def test_the_alerts_use_only_real_metrics_and_are_all_in_the_docs(names):
    used = set(re.findall(r"\bsector_\w+", ALERTS.read_text()))
    assert used and used <= names
    page = (ROOT / "docs/monitoring.md").read_text()
    listed = set(re.findall(r"`(S(?:ector|phere)[A-Z]\w+)`", page))
    assert listed == set(re.findall(r"alert: (\w+)", ALERTS.read_text()))


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus's promtool")
def test_promtool_accepts_the_metrics_and_sees_the_alerts_fire(cluster):
    subprocess.run(["promtool", "test", "rules", ROOT / "tests/alerts.yml"], check=True)
    for service in KINDS:
        text = text_of(cluster, service)
        subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)


def test_every_daemon_listens_on_loopback_and_knows_when_its_certificate_ends(cluster):
    for service in KINDS:
        assert address_of(cluster, service)[0] == "127.0.0.1"
        days = (
            value(cluster, service, "certificate_expiry_timestamp_seconds") - time.time()
        ) / 86400
        assert 179 < days < 181


def test_a_port_that_is_taken_stops_no_daemon_and_an_empty_key_opens_none(cluster, taken):
    assert address_of(cluster, "security")[1] != taken
    assert "check the key 'metrics'" in cluster.log_file("security").read_text()
    assert "metrics at" not in cluster.log_file("spe-2").read_text()


def test_a_silent_or_garbled_scraper_holds_up_no_other(cluster):
    address = address_of(cluster, "master")
    with socket.create_connection(address), socket.create_connection(address) as garbled:
        garbled.sendall(b"\x16\x03\x01 not http\r\n\r\n")
        assert value(cluster, "master", "master_serving") == 1


def test_files_jobs_and_errors_are_counted(cluster):
    (cluster.mount / "in").write_bytes(b"x" * 100_000)
    with pytest.raises(OSError, match="not empty"):
        (cluster.mount / "full/inner").mkdir(parents=True)
        (cluster.mount / "full").rmdir()
    cluster.run_job("good", {"input": "in", "output": "out", "command": "wc -c"})
    assert not cluster.submit("bad", "nonsense").wait()

    assert value(cluster, "mount", "requests_total", request="mkdir") == 2
    assert value(cluster, "mount", "request_errors_total", request="rmdir", error="ENOTEMPTY") == 1
    assert value(cluster, "master", "request_errors_total", error="ENOTEMPTY") == 1
    assert value(cluster, "master", "data_bytes") >= 100_000
    assert value(cluster, "slave-1", "transferred_bytes_total", direction="in") >= 100_000
    assert value(cluster, "sphered", "scheduler_hosts") == 2
    assert value(cluster, "spe-1", "spe_usable") == 1
    for state in ("done", "failed"):
        wait_for(lambda s=state: value(cluster, "sphered", "jobs_ended_total", state=s) == 1)
    wait_for(lambda: value(cluster, "master", "backup_lag_commits") == 0, "the backup")


def test_a_dead_slave_and_a_dead_master_show(cluster):
    (cluster.mount / "kept").write_text("on both slaves")
    wait_for(lambda: not cluster.sector("status", "--check", check=False).returncode)
    assert value(cluster, "master", "warnings") == 0
    cluster.kill("slave-2")
    wait_for(lambda: value(cluster, "master", "slaves", state="down") == 1)
    assert value(cluster, "master", "slave_connected") == 1
    assert value(cluster, "master", "extents", health="under-replicated") > 0
    checked = cluster.sector("status", "--check", check=False)
    assert checked.returncode == 1
    assert checked.stdout.count("Warning: ") == value(cluster, "master", "warnings") > 0
    cluster.kill("master")
    others = ("slave-1", "spe-1", "sphered", "mount")
    wait_for(lambda: not any(value(cluster, each, "master_connected") for each in others))
    cluster.up()
    wait_for(lambda: all(value(cluster, each, "master_connected") for each in others))
    wait_for(lambda: value(cluster, "master", "extents", health="under-replicated") == 0)
