"""The warning about hosts that lack the kernel's settings for long links."""

import socket
from types import SimpleNamespace

import pytest

from sectorfs.master.replicas.topology import Topology
from sectorfs.master.replicas.transports import Transports
from sectorfs.master.replicas.tuning import UntunedHosts
from sectorfs.protocol.cluster import Vitals
from sectorfs.protocol.links import LinkUse, ReportLinks, Transport
from sectorfs.wire import tuning
from sectorfs.wire.identity import Peer, Role
from sectorfs.wire.tuning import Sysctl

STOCK = tuple(Sysctl)


def report(world, name, untuned=STOCK):
    world.registry.report(world.registry.named(name), Vitals(1 << 40, 1 << 40, untuned=untuned))


def test_slaves_that_span_sites_are_named_until_they_are_tuned(make_world):
    world = make_world(sites=2)
    watch = UntunedHosts(world.registry, 600)
    report(world, "slave-2", (Sysctl.BBR,))
    (warning,) = watch.warnings(0)
    assert "by net.ipv4.tcp_allowed_congestion_control on the hosts of slave-2." in warning
    assert "`sector install`" in warning
    report(world, "slave-2", ())
    assert not watch.warnings(0)


def test_sites_on_loopback_need_no_tuning(make_world):
    world = make_world(sites=2)
    for name in list(world.hosts):
        world.stop(name)
        world.start(name, "127.0.0.1")
        report(world, name)
    places = [f"{name} /site-{n % 2}/rack-1\n" for n, name in enumerate(world.hosts)]
    world.registry.relocate(Topology("".join(places)))
    assert len({slave.location.site for slave in world.registry.live()}) == 2
    assert not UntunedHosts(world.registry, 600).warnings(0)


def test_one_site_needs_no_tuning_until_a_distant_host_uses_it(make_world):
    world = make_world()
    watch = UntunedHosts(world.registry, 600)
    for name in world.hosts:
        report(world, name)
    assert not watch.warnings(0)

    slave = world.registry.named("slave-1").id
    watch.note_long_link(Peer(Role.HOST, "far"), STOCK, slave, now=0)
    watch.note_long_link(Peer(Role.HOST, "tuned"), (), slave, now=0)
    watch.note_long_link(Peer(Role.ACCOUNT, "laptop"), STOCK, slave, now=0)
    assert "on the hosts of far, slave-1." in watch.warnings(599)[0]
    assert not watch.warnings(601)


@pytest.mark.parametrize("beyond", [0, 4096])
def test_a_buffer_counts_as_lacking_only_if_the_kernel_cuts_it(monkeypatch, beyond):
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 29)
        most = probe.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) // 2
    monkeypatch.setattr(tuning, "SOCKET_BUFFER", most + beyond)
    assert (Sysctl.RECEIVE_BUFFER in tuning._untuned_in.__wrapped__(0)) == bool(beyond)


@pytest.mark.parametrize(
    ("address", "round_trip", "is_named"),
    [("10.2.255.1", 0.08, True), ("10.2.255.1", 0.0005, False), ("10.1.255.1", 0.08, False)],
)
async def test_a_mount_is_named_for_a_long_link_between_sites(
    make_world, address, round_trip, is_named
):
    world = make_world(sites=2)
    config = SimpleNamespace(wan_transport="auto", wan_rate=0, wan_ports=(1, 2))
    transports = Transports(config, world.registry, None)
    use = LinkUse(world.registry.named("slave-1").id, Transport.SRT, round_trip, 0.0)
    connection = SimpleNamespace(peer=Peer(Role.HOST, "desk", host=address))
    await transports._report(ReportLinks([use], STOCK), connection)
    assert ("on the hosts of desk." in "".join(transports.warnings())) == is_named
