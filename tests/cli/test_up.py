import os
import signal
import subprocess

import pytest

from sectorfs.cli import ports
from sectorfs.cli.local_cluster import LocalCluster
from sectorfs.errors import SectorError
from sectorfs.master.replicas.topology import Topology
from tests.support.cluster import PROGRAMS, Cluster
from tests.support.waiting import wait_for

SERVICES = {"security", "master", "sphered", "mount"} | {
    f"{kind}-{number}" for kind in ("slave", "spe") for number in (1, 2, 3)
}


@pytest.fixture
def unstarted():
    cluster = Cluster()
    yield cluster
    cluster.remove()


def up(cluster, *options, **how):
    return cluster.sector("up", "--dir", cluster.folder, "--mount", cluster.mount, *options, **how)


def running(cluster):
    return {name for name in SERVICES if cluster.is_running(name)}


def test_everything_written_survives_down_and_kill_9(unstarted):
    cluster = unstarted
    welcome = up(cluster, "--detach").stdout
    assert running(cluster) == SERVICES
    first_job = "\n".join(line for line in welcome.splitlines() if line.startswith("  "))
    assert "8233" in cluster.shell(first_job).stdout
    content = os.urandom(3 << 20)
    (cluster.mount / "first").write_bytes(content)

    cluster.sector("down", "--dir", cluster.folder)
    assert not running(cluster)
    assert not os.path.ismount(cluster.mount)
    cluster.sector("up", "--dir", cluster.folder, "--detach")
    (cluster.mount / "second").write_bytes(content[::-1])

    cluster.kill(*SERVICES)
    up(cluster, "--detach")
    assert (cluster.mount / "first").read_bytes() == content
    assert (cluster.mount / "second").read_bytes() == content[::-1]
    cluster.run_job("after", {"input": "numbers", "output": "after", "command": "wc -l"})

    master = cluster.pid("master")
    cluster.kill("slave-2")
    assert up(cluster, "--detach").stdout.startswith("Started slave-2.")
    assert cluster.pid("master") == master
    assert "may hold data" in up(cluster, "--slaves", "2", check=False).stderr

    cluster.kill("mount")
    cluster.sector("down", "--dir", cluster.folder)
    assert os.listdir(cluster.mount) == []
    cluster.check()


def test_in_the_foreground_an_interrupt_stops_everything(unstarted):
    cluster = unstarted
    command = [PROGRAMS / "sector", "up", "--dir", cluster.folder, "--slaves", "1", "--no-mount"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as foreground:
        assert any("Ctrl-C" in line for line in foreground.stdout)
        assert running(cluster) == {"security", "master", "slave-1", "spe-1", "sphered"}
        foreground.send_signal(signal.SIGINT)
        assert foreground.wait(60) == 0
    assert not running(cluster)


def test_a_service_that_cannot_start_is_named_and_nothing_stays_running(unstarted):
    cluster = unstarted
    cluster.config_file("master").parent.mkdir(parents=True)
    cluster.config_file("master").write_text("\ufeffrepair_grase = 5\r\n")
    refused = up(cluster, "--slaves", "1", "--detach", check=False)
    assert refused.returncode == 1
    assert "master.toml: unknown key 'repair_grase': did you mean 'repair_grace'?" in refused.stderr
    wait_for(lambda: not running(cluster))


def test_a_stale_pid_file_is_not_taken_for_a_service(tmp_path):
    cluster = LocalCluster(tmp_path)
    cluster.pid_file("master").parent.mkdir()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        cluster.pid_file("master").write_text(str(bystander.pid))
        cluster.stop()
        assert bystander.poll() is None


def test_an_edited_topology_gains_a_line_only_for_a_new_slave(tmp_path):
    cluster = LocalCluster(tmp_path)
    cluster.configure(slaves=2)
    edited = b'\xef\xbb\xbfSLAVE-1 /a/1\r\n"slave-2",/a/2\r\n# Z\xfcrich gets slave-3 soon\r\n'
    (tmp_path / "topology").write_bytes(edited)
    cluster.configure(slaves=3)
    topology = Topology((tmp_path / "topology").read_text("utf-8-sig", "replace"))
    assert list(map(str, topology.locations.values())) == ["/a/1", "/a/2", "/site-1/rack-3"]


def test_two_clusters_that_start_together_do_not_choose_the_same_port(monkeypatch):
    first = ports.Ports()
    chosen = first.choose(0, 0)
    monkeypatch.setattr(ports, "PORTS", chosen)
    with pytest.raises(SectorError, match="no port"):
        ports.Ports().choose(0)
    assert first.choose(*chosen) == chosen
