import pytest
import trio

from sectorfs.errors import SectorError
from sectorfs.master.replicas import files, overview
from sectorfs.protocol.cluster import Health
from sectorfs.protocol.namespace import ROOT_INO
from tests.master.replicas.simulation import MIB


def folder_health(world, folder):
    return trio.run(files.folder_health, world.state, folder)


def troubled(world, state, may_see=lambda ino: True):
    pages = [trio.run(files.list_troubled, world.state, state, b"", may_see)]
    while pages[-1].cursor:
        pages.append(trio.run(files.list_troubled, world.state, state, pages[-1].cursor, may_see))
    return [[file.path for file in page.files] for page in pages]


def test_a_folder_is_as_healthy_as_the_worst_below_it(make_world):
    world = make_world()
    fragile, sturdy, empty = (world.make(folder=True) for _ in range(3))
    only = world.write(parent=world.make(parent=fragile, folder=True), replication=1)
    for parent in (fragile, sturdy) * 10:
        world.write(parent=parent)
    world.settle()
    assert folder_health(world, ROOT_INO) == "healthy"
    world.stop(*world.names(only))
    states = [folder_health(world, folder) for folder in (ROOT_INO, fragile, sturdy, empty)]
    assert states == ["lost", "lost", "under-replicated", "healthy"]


def test_health_shows_a_new_policy_before_it_has_reached_the_extents(make_world):
    world = make_world(racks=4)
    folder = world.make(folder=True)
    ino = world.write(parent=folder)
    world.settle()
    world.set_policy(folder, 4, walk=False)
    assert world.health(ino) == folder_health(world, ROOT_INO) == "under-replicated"


def test_a_replica_shows_100_percent_only_if_it_is_whole(make_world):
    world = make_world()
    ino = world.write(length=60 * MIB)
    world.settle()
    world.commit(ino, world.upload(ino, length=1))
    assert sorted(replica.percent for replica in files.replicas_of(world.state, ino)) == [
        99,
        100,
        100,
    ]


def test_the_lists_come_in_pages_and_leave_out_what_the_caller_may_not_see(make_world, monkeypatch):
    monkeypatch.setattr(files, "LISTED_BYTES", 200)
    world = make_world()
    folder = world.make(b"data", folder=True)
    hidden = world.write(b"hidden")
    for number in range(50):
        world.clone(world.write(b"%d" % number, folder), folder, scratch=1)
    world.settle()
    only = world.write(b"only", replication=1)
    world.stop(*world.names(only))
    pages = troubled(world, Health.UNDER_REPLICATED, lambda ino: ino != hidden)
    assert len(pages) > 3
    assert sorted(path for page in pages for path in page) == sorted(
        b"data/%d" % n for n in range(50)
    )
    assert troubled(world, Health.LOST) == [[b"only"]]


def test_an_outage_is_foreseen_by_site_rack_or_slave(make_world):
    world = make_world(sites=2, racks=2)
    world.write(b"two", replication=2)
    world.write(b"four", replication=4)
    (holder,) = world.holders(world.write(b"one", replication=1))
    world.settle()

    def without(*places):
        outage = trio.run(overview.foresee_outage, world.state, list(places), True)
        return outage.lost_files, outage.single_files

    assert without("/site-2") == ([], [b"/two"])
    assert without(str(holder.location))[0] == without(holder.name)[0] == [b"/one"]
    assert without("site-1", "slave-3")[1][0] == b"/four"
    with pytest.raises(SectorError, match="/site-1/rack-1"):
        without("/site-1/rack")


def test_status_says_why_some_policies_cannot_be_met(make_world):
    world = make_world(sites=2, racks=2)
    world.set_policy(world.write(), 3, b"site-2")
    for name in world.names_at(2):
        world.registry.forget(world.registry.named(name))
    assert trio.run(overview.status, world.state).warnings == [
        "some files want 3 copies, and only 2 slaves have joined",
        "some files want a copy in site-2, which has no slave",
    ]


def test_status_warns_of_absent_slaves_failing_writes_and_a_policy_not_yet_applied(make_world):
    def warnings():
        return "\n".join(trio.run(overview.status, world.state).warnings)

    world = make_world()
    world.set_policy(world.write(replication=1), 3, walk=False)
    assert "still being applied" in warnings()
    list(world.state.policies.walk())
    assert not warnings()
    world.stop("slave-1")
    assert "not connected: slave-1." in warnings() and "writes fail" not in warnings()
    world.stop("slave-2")
    assert "writes fail" in warnings()


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        ("UPDATE inodes SET nlink = 2 WHERE size = 2097152", "'/top/file' counts 2 links"),
        ("UPDATE inodes SET allocated = 1 WHERE size = 2097152", "counts 1 bytes"),
        ("UPDATE inodes SET size = 5 WHERE size = 2097152", "past the end"),
        ("UPDATE inodes SET parent = 1 WHERE size = 2097152", "whose policy"),
        ("DELETE FROM inodes WHERE size = 2097152", "leads nowhere"),
        ("DELETE FROM entries WHERE parent > 3", "has no name"),
        ("DELETE FROM extents", "not recorded"),
        ("DELETE FROM slices WHERE position = 0", "no file uses it"),
        ("UPDATE slices SET position = 7 WHERE position > 0", "overlap"),
        ("UPDATE slices SET extent_offset = 1", "outside their extent"),
        ("UPDATE extents SET cohort = '1:0:'", "are counted as"),
    ],
)
def test_fsck_finds_damage_to_the_metadata(make_world, damage, complaint):
    world = make_world()
    world.write(b"file", world.make(b"top", folder=True), extents=2)
    assert not world.complaints()
    world.store.write(damage)
    assert complaint in "\n".join(world.complaints())
