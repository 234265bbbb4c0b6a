"""The slaves HOST and HOST:DISK, which share one certificate."""

from types import SimpleNamespace

import pytest
import trio

from sectorfs.errors import SectorError
from sectorfs.master.replicas import overview, retirement
from sectorfs.master.replicas.registry import hosts_of
from sectorfs.master.replicas.topology import Topology
from sectorfs.master.replicas.transports import Transports
from sectorfs.protocol.cluster import Register, Vitals
from sectorfs.protocol.disks import MAX_DISKS
from sectorfs.protocol.links import LinkUse, ListLinks, ReportLinks, Transport
from sectorfs.protocol.namespace import ROOT_INO
from sectorfs.wire.identity import Peer, Role

BIG = "10.1.1.1"
DISKS = ["big", "big:b", "big:c"]


@pytest.fixture
def world(make_world):
    made = make_world(racks=0)
    for name in DISKS:
        made.start(name, BIG)
    made.start("bigger", "10.1.1.2")
    made.start("small", "10.1.1.3")
    return made


def names(slaves):
    return [slave.name for slave in slaves]


@pytest.mark.parametrize(
    ("given", "meant"),
    [("big", DISKS), (BIG, DISKS), ("big:b", ["big:b"]), ("big:first", ["big"])],
)
def test_commands_take_a_host_or_one_of_its_disks(world, given, meant):
    assert names(world.registry.meant_by(given)) == meant
    assert trio.run(overview.foresee_outage, world.state, [given], True).slaves == meant


def test_a_misspelt_disk_is_not_taken_for_its_host(world):
    with pytest.raises(SectorError, match="did you mean big:"):
        world.registry.meant_by("big:bb")


def test_a_name_in_other_letter_case_is_offered(world):
    with pytest.raises(SectorError, match=r"did you mean big\?"):
        world.registry.meant_by("BIG")
    with pytest.raises(SectorError, match=r"did you mean big:b\?"):
        trio.run(overview.foresee_outage, world.state, ["Big:B"], True)


def test_a_drain_names_the_disks_that_stay_in_one_note(world):
    world.registry.drain(leaving := world.registry.named("big:b"), True)
    assert retirement.joint_progress(world.state, [leaving]).notes == [
        f"big:c, big:first on the same host, {BIG}, stay in use"
    ]


async def test_the_links_of_a_replaced_disk_are_listed_once(world):
    config = SimpleNamespace(wan_transport="auto", wan_rate=0, wan_ports=(1, 2))
    transports = Transports(config, world.registry, None)
    connection = SimpleNamespace(peer=Peer(Role.HOST, "desk", host="10.1.9.9"))
    for _ in range(2):
        world.stop("big:b")
        world.registry.forget(world.registry.named("big:b"))
        world.start("big:b", BIG)
        use = LinkUse(world.registry.named("big:b").id, Transport.TCP, 0.001, 0.0)
        await transports._report(ReportLinks([use]), connection)
    assert [link.slave for link in await transports._list(ListLinks(), connection)] == ["big:b"]


def test_advice_about_the_first_disk_names_it_alone(world):
    world.stop("big")
    world.stop("small")
    assert "not connected: big:first, small." in trio.run(overview.status, world.state).warnings[0]
    with pytest.raises(SectorError, match="`sector forget big:first`"):
        world.registry.check_store("big", b"another")
    with pytest.raises(SectorError, match="big:first only the first"):
        retirement.check_forgettable(world.state, world.registry.named("big:b"))


def test_a_lost_disks_copies_are_replaced_on_its_own_host_and_no_others_move(world):
    written = [world.write() for _ in range(40)]
    world.settle()
    lost, sent = set(world.disks["big:b"]), len(world.sent)
    world.stop("big:b")
    world.registry.forget(world.registry.named("big:b"))
    world.settle()
    assert lost and sorted(extent for _, extent, *_ in world.sent[sent:]) == sorted(lost)
    assert {len(hosts_of(world.holders(ino))) for ino in written} == {3}


def test_a_jobs_writes_are_offered_every_working_disk_of_its_host(world):
    def offered(near):
        placement = world.state.extent_manager.place(ROOT_INO, "10.9.9.9", near, 1, b"")
        return placement.slaves[0].name, [disk.name for disk, _ in placement.near_disks]

    assert (offered("big"), offered("small")) == (("big", DISKS), ("small", []))
    world.stop("big")
    assert offered("big") == ("big:b", ["big:b", "big:c"])


def test_the_topology_places_a_host_by_name_without_its_first_disk(world):
    world.registry.forget(world.registry.named("big"))
    world.registry.relocate(Topology("10.0.0.0/8 /chicago/1\nbig /delft/1"))
    assert [slave.location.site for slave in world.registry.meant_by("big")] == ["delft"] * 2
    assert world.registry.locate(BIG).site == "delft"


def test_a_hosts_disks_stay_one_failure_domain_when_it_is_renamed(world):
    world.registry.join("big:b", BIG, Register(b"big:b", 1, Vitals(1, 1), failure_domain="new"))
    assert hosts_of(world.registry.meant_by("big")) == {"new"}
    world.stop_master()
    world.start_master([])
    assert hosts_of(world.registry.meant_by("big")) == {"new"}


def test_a_host_has_a_limit_of_disks(world):
    for number in range(MAX_DISKS + 1 - len(DISKS)):
        world.start(f"big:{number}", BIG)
    world.start("big:b")
    with pytest.raises(SectorError, match="its limit of 101 disks"):
        world.start("big:more", BIG)
