"""Clusters that span network namespaces. Slaves 1 and 3 are at site 1, and 2 and 4 at site 2."""

import json
import os
import shutil
import time

import pytest

from contrib.testbed import Link, Testbed
from sectorfs.wire.tuning import untuned
from tests.support.cluster import Cluster
from tests.support.waiting import wait_for

pytestmark = pytest.mark.needs_root

MEGABYTE = 1 << 20
distant = pytest.mark.skipif(not shutil.which("wirefilter"), reason="needs wirefilter")


def transports(cluster):
    """Of the links between sites."""
    links = json.loads(cluster.sector("status", "--json").stdout)["links"]
    return {link["transport"] for link in links if link["far"]}


def is_healthy(path):
    return os.getxattr(path, "user.sector.health") == b"healthy"


def round_trip(cluster, size=MEGABYTE):
    """Writes a file, and reads it back from the copy at the other site."""
    content, name = os.urandom(size), os.urandom(4).hex()
    (cluster.mount / name).write_bytes(content)
    assert (cluster.mount / ".replicas" / name / "slave-2").read_bytes() == content
    return True


@distant
def test_srt_is_chosen_between_sites_and_tcp_takes_over_while_udp_is_blocked():
    with (
        Testbed(2, Link(10, 0.1)) as sites,
        Cluster(compute=False, slaves=2, testbed=sites) as cluster,
    ):
        wait_for(lambda: round_trip(cluster) and transports(cluster) == {"srt"}, "SRT")
        ports = cluster.run("ss", "-Huan").stdout.split()[3::5]
        assert ports
        assert all(7600 <= int(port.rpartition(":")[2]) <= 7855 for port in ports)

        sites.block_udp()
        round_trip(cluster, 8 * MEGABYTE)
        wait_for(lambda: round_trip(cluster) and transports(cluster) == {"parallel-tcp"}, "TCP")
        assert "bbr" in cluster.run("ss", "-Hti", "dst", sites.address(2)).stdout

        sites.heal()
        wait_for(lambda: round_trip(cluster) and transports(cluster) == {"srt"}, "SRT again")


def test_a_rendezvous_reaches_a_slave_that_no_connection_may_enter():
    with Testbed(2) as sites, Cluster(compute=False, slaves=2, testbed=sites) as cluster:
        firewall = (
            "add table inet wall; add chain inet wall in { type filter hook input priority 0; };"
            'add rule inet wall in iifname "to-1" tcp flags syn / syn,ack reject with tcp reset'
        )
        cluster.run(*sites.prefix(2), "nft", firewall)
        round_trip(cluster, 100)
        round_trip(cluster)
        wait_for(lambda: transports(cluster) == {"srt"}, "SRT")
        status = cluster.sector("status").stdout
        assert ("Run `sector install`" in status) == bool(untuned()), status


def test_a_site_that_is_cut_off_and_joined_again_loses_nothing_and_heals():
    settings = {"master": {"wan_transport": "srt", "repair_grace": 1}}
    with (
        Testbed(2) as sites,
        Cluster(compute=False, slaves=4, testbed=sites, settings=settings) as cluster,
    ):
        far = cluster.add_mount(site=2)
        files = {name: os.urandom(2 * MEGABYTE) for name in ("near", "far", "doomed", "during")}
        (cluster.mount / "near").write_bytes(files["near"])
        for name in ("far", "doomed"):
            (far / name).write_bytes(files[name])
        wait_for(lambda: is_healthy(cluster.mount), "copies at both sites")
        wait_for(lambda: transports(cluster) == {"srt"}, "the forced transport")

        sites.cut(2)
        (cluster.mount / "during").write_bytes(files["during"])
        (cluster.mount / "doomed").unlink()
        del files["doomed"]
        assert (cluster.mount / "far").read_bytes() == files["far"]
        wait_for(lambda: not is_healthy(cluster.mount / "near"), "the site to be missed")

        sites.heal()
        wait_for(lambda: is_healthy(cluster.mount), "repair")
        assert set(os.listdir(far)) - {".jobs"} == files.keys()
        for name, content in files.items():
            assert (far / name).read_bytes() == content
            assert b"/site-2/" in os.getxattr(far / name, "user.sector.replicas")


def test_data_crosses_to_a_site_once_and_no_faster_than_the_cap():
    size, cap = 6 * MEGABYTE, 4 * MEGABYTE
    placed = {"slave-1": 1, "slave-2": 1, "slave-3": 1}
    settings = {"master": {"wan_rate": cap}}
    with (
        Testbed(2) as sites,
        Cluster(compute=False, testbed=sites, sites=1, placed=placed, settings=settings) as cluster,
    ):
        far, content = cluster.add_mount(site=2), os.urandom(size)
        began = time.monotonic()
        (far / "sent").write_bytes(content)
        assert time.monotonic() - began > 0.8 * size / cap
        wait_for(lambda: is_healthy(far / "sent"), "the third copy")
        assert size < sites.bytes_sent(2, 1) < 1.3 * size

        (cluster.mount / "fetched").write_bytes(content)
        began = time.monotonic()
        assert (far / "fetched").read_bytes() == content
        assert time.monotonic() - began > 0.8 * size / cap
