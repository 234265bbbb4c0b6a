import errno
import shutil

import msgspec
import pytest

from sectorfs.errors import SectorError
from sectorfs.master.replicas.grants import Unrecorded
from sectorfs.master.replicas.reconciler import SlaveScan
from sectorfs.protocol.cluster import CheckResult
from sectorfs.protocol.extents import GRANT_ID_BYTES, Slice
from sectorfs.protocol.namespace import ROOT_INO, WORK_INO
from tests.master.replicas.simulation import MIB, SESSION


def refusal(action, *arguments, **options):
    with pytest.raises(SectorError) as raised:
        action(*arguments, **options)
    return raised.value.errno


def test_a_commit_needs_the_durable_count_of_true_receipts(make_world):
    world = make_world()
    ino = world.make()
    good = world.upload(ino)
    one_twice = msgspec.structs.replace(good, receipts=good.receipts[:1] * 2)
    assert refusal(world.commit, ino, one_twice) == errno.EIO
    assert refusal(world.commit, ino, world.upload(ino, synced=False)) == errno.EIO
    assert refusal(world.commit, ino, msgspec.structs.replace(good, length=5)) == errno.EACCES
    assert refusal(world.commit, ino, msgspec.structs.replace(good, receipts=[])) == errno.EACCES
    assert refusal(world.commit, ino, good, session=b"another") == errno.ENOLINK
    assert refusal(world.lay, ino, [Slice(0, MIB, good.id, 1)], [good]) == errno.EINVAL
    assert not world.catalog.counts
    world.commit(ino, good)
    assert world.catalog.find(good.id).checksum == good.checksum


def test_a_write_under_way_commits_though_more_copies_are_wanted_since(make_world):
    world = make_world()
    ino = world.make(replication=1)
    extent = world.upload(ino)
    world.set_policy(ino, 3)
    world.commit(ino, extent)
    world.settle()
    assert len(world.names(ino)) == 3


def test_scratch_data_is_not_repaired_or_reported_and_cannot_become_a_file(make_world):
    world = make_world()
    ino = world.make(scratch=1)
    world.commit(ino, world.upload(ino, synced=False, copies=1))
    world.settle()
    (holder,) = world.names(ino)
    assert refusal(world.clone, ino) == errno.EIO
    world.stop(holder)
    assert world.states() == {"healthy"}
    assert world.layout(ino).slices[0].slaves == ()


def test_a_clone_needs_a_ticket_for_its_range_and_data_that_is_still_there(make_world):
    world = make_world()
    ino, copy = world.write(), world.make()
    (piece,) = world.layout(ino).slices
    narrow = world.state.signer.ticket(piece.extent, 0, 10, world.now)
    for ticket in (None, narrow):
        assert (
            refusal(world.lay, copy, [msgspec.structs.replace(piece, ticket=ticket)])
            == errno.EACCES
        )
    world.remove(ino)
    assert refusal(world.lay, copy, [piece]) == errno.ESTALE


def test_a_layout_is_clipped_and_its_tickets_cover_only_the_files_own_bytes(make_world):
    world = make_world()
    ino = world.make()
    extent = world.upload(ino)
    pieces = [Slice(at, 10, extent.id, offset) for at, offset in ((0, 0), (10, 10), (20, 50))]
    world.lay(ino, pieces, [extent])
    slices = world.layout(ino, start=5, end=22).slices
    assert [(s.position, s.length, s.offset) for s in slices] == [
        (5, 5, 5),
        (10, 10, 10),
        (20, 2, 50),
    ]
    assert [(s.ticket.start, s.ticket.end) for s in slices] == [(0, 20), (0, 20), (50, 60)]


def test_a_released_extent_cannot_be_committed_again_with_its_old_receipts(make_world):
    world = make_world()
    first, second = world.make(), world.make()
    world.commit(first, extent := world.upload(first))
    world.remove(first)
    assert refusal(world.commit, second, extent) == errno.ESTALE


def test_shared_data_gets_the_most_that_any_file_wants_and_goes_with_the_last(make_world):
    world = make_world(racks=5)
    modest = world.write(replication=1)
    demanding = world.clone(modest, replication=4)
    world.settle()
    assert len(world.names(modest)) == 4
    world.remove(demanding)
    world.settle()
    assert len(world.names(modest)) == 1
    world.remove(modest)
    world.settle()
    assert not any(world.disks.values())


@pytest.mark.parametrize("replication", [1, 4])
@pytest.mark.parametrize("scratch", [0, 1])
def test_a_jobs_pin_keeps_the_data_and_changes_no_count(make_world, replication, scratch):
    world = make_world(racks=5)
    ino = world.write(replication=replication)
    pin = world.clone(ino, WORK_INO, scratch=scratch)
    world.remove(ino)
    world.settle()
    assert len(world.names(pin)) == replication


def test_a_transaction_that_fails_releases_nothing(make_world):
    world = make_world()
    ino = world.write()
    with pytest.raises(ZeroDivisionError), world.store.transaction():
        world.remove(ino)
        raise ZeroDivisionError
    world.settle()
    assert len(world.names(ino)) == 3
    assert not world.complaints()


def test_uncommitted_extents_go_when_their_grant_closes_and_not_before(make_world):
    world = make_world()
    ino = world.write()
    abandoned = world.upload(ino)
    world.scrub()
    world.state.extent_manager.close_grant(world.grant, b"another")
    world.settle()
    assert len(world.disks_with(abandoned.id)) == 2
    world.state.extent_manager.close_grant(world.grant, SESSION)
    world.settle()
    assert not world.disks_with(abandoned.id)
    assert len(world.names(ino)) == 3
    assert refusal(world.commit, ino, abandoned) == errno.ENOLINK


@pytest.mark.parametrize("grant_closed", [False, True])
def test_a_slave_that_missed_a_deletion_catches_up_after_a_master_restart(make_world, grant_closed):
    world = make_world()
    ino = world.write()
    world.settle()
    world.stop("slave-2")
    world.remove(ino)
    if grant_closed:
        world.state.extent_manager.close_grant(world.grant, SESSION)
    world.stop_master()
    world.start_master()
    world.settle()
    assert not any(world.disks.values())


def rows(world, table):
    return world.store.value(f"SELECT COUNT(*) FROM {table}")


def test_a_closed_grant_leaves_no_row_and_its_receipts_stay_void(make_world):
    world = make_world()
    world.commit(ino := world.make(), extent := world.upload(ino))
    world.remove(ino)
    assert (rows(world, "grants"), rows(world, "tombstones")) == (1, 1)
    world.state.extent_manager.close_grant(world.grant, SESSION)
    assert (rows(world, "grants"), rows(world, "tombstones")) == (0, 0)
    for _ in range(2):
        assert world.state.grants.open(SESSION) != extent.id[:GRANT_ID_BYTES]
        assert refusal(world.commit, world.make(), extent) == errno.ENOLINK
        world.stop_master()
        world.start_master()


def test_a_grant_that_the_database_has_not_issued_yet_is_not_closed(make_world):
    world = make_world()
    later = (int.from_bytes(world.grant) + 1).to_bytes(GRANT_ID_BYTES)
    assert world.state.grants.classify(later + bytes(8)) is Unrecorded.UNKNOWN


def test_a_grant_from_before_there_were_series_closes_like_any_other(make_world):
    world = make_world()
    world.grant = b"8 random"
    world.store.write("INSERT INTO grants VALUES (?, ?, ?)", world.grant, SESSION, b"term")
    abandoned = world.upload(world.make())
    world.state.extent_manager.close_grant(world.grant, SESSION)
    world.settle()
    assert not world.disks_with(abandoned.id)


def test_tombstones_of_restored_data_go_once_every_slave_has_deleted_it(make_world):
    world = make_world()
    ino = world.write()
    world.settle()
    world.store.set_setting("restored", b"yes")
    world.stop_master()
    world.start_master()
    world.stop("slave-2")
    world.remove(ino)
    world.settle()
    world.state.extent_manager.tidy()
    world.start("slave-2")
    world.state.extent_manager.tidy()
    assert rows(world, "tombstones") == 1
    world.settle()
    world.state.extent_manager.tidy()
    assert rows(world, "tombstones") == 0 and not any(world.disks.values())


@pytest.mark.parametrize("kind", ["empty", "foreign", "stale"])
def test_a_master_on_the_wrong_database_deletes_nothing(make_world, kind, tmp_path):
    other = make_world(seed=1)
    other.write()
    other.stop_master()
    shutil.copy(other.database, tmp_path / "foreign.db")
    other.start_master()
    world = make_world()
    world.write()
    world.settle()
    grant = world.grant
    world.stop_master()
    shutil.copy(world.database, tmp_path / "stale.db")
    world.start_master()
    world.grant = grant  # its session goes on, so the old copy knows the grant and not the file
    late = world.write()
    world.settle()
    world.stop_master()

    right, world.database = world.database, tmp_path / f"{kind}.db"
    world.start_master(slaves=[])
    world.state.extent_manager.close_grant(grant, SESSION)  # the session times out
    for name in world.hosts:
        world.start(name)
    world.pass_grace()
    assert not world.deleted
    assert {slave.quarantined for slave in world.registry.live()} == {1 if kind == "stale" else 2}

    world.stop_master()
    world.database = right
    world.start_master()
    world.settle()
    assert len(world.names(late)) == 3
    assert not world.deleted


def test_an_old_database_deletes_no_earlier_data_until_it_is_accepted(make_world, tmp_path):
    world = make_world()
    removed, thinned = world.write(), world.write()
    world.settle()
    world.stop_master()
    shutil.copy(world.database, tmp_path / "stale.db")
    world.start_master()
    world.stop_master()
    world.database = tmp_path / "stale.db"
    world.start_master()
    world.remove(removed)
    world.set_policy(thinned, 1)
    world.remove(world.write())
    for _ in range(2):
        world.settle()
        assert [len(disk) for disk in world.disks.values()] == [2, 2, 2]
        world.stop_master()
        world.start_master()

    world.state.grants.accept_database()
    world.settle()
    assert sum(map(len, world.disks.values())) == len(world.names(thinned)) == 1


def test_a_copy_on_a_drained_slave_that_has_stopped_does_not_count(make_world):
    world = make_world()
    extent = world.upload(ino := world.make(replication=1))
    (name,) = world.disks_with(extent.id)
    world.stop(name)
    world.registry.drain(world.registry.named(name), True)
    assert refusal(world.commit, ino, extent) == errno.EHOSTUNREACH


def test_a_damaged_copy_is_offered_last_unless_it_was_stored_with_other_content(make_world):
    world = make_world()
    ino = world.write()
    world.settle()
    before = world.catalog.find_all(ids := world.extents_of(ino))
    damaged, unlike, sound = world.registry.live()
    world.state.reconciler.checked(damaged, before, CheckResult(bad=ids), SlaveScan())
    world.state.reconciler.checked(unlike, before, CheckResult(bad=ids, unlike=ids), SlaveScan())
    assert world.layout(ino).slices[0].slaves == (sound.id, damaged.id)


def test_a_slave_with_another_store_is_refused_until_it_is_forgotten(make_world):
    world = make_world()
    assert refusal(world.registry.check_store, "slave-1", b"a new disk") == errno.ESTALE
    world.registry.forget(world.registry.named("slave-1"))
    assert world.start("slave-1").id == 4


@pytest.mark.parametrize("value", [b"", b"0", b"-1", b"33", b"two", b"2.5", b"9" * 5000, b"\xff"])
def test_a_bad_count_is_refused(make_world, value):
    assert refusal(make_world().state.policies.parse_replication, value) == errno.EINVAL


def test_sites_are_taken_as_people_type_them_and_unknown_ones_refused(make_world):
    world = make_world(sites=3)
    for value in (b"site-1,site-3", b"/site-3 /site-1\n", b"Site-1; SITE-3, site-1"):
        world.set_policy(ROOT_INO, sites=value)
        assert world.state.policies.of(world.make()).sites == ("site-1", "site-3")
    for value in (b"", b"site-4", b"/site-1/rack-1", b"site-1,\xff"):
        assert refusal(world.state.policies.parse_sites, value) == errno.EINVAL
