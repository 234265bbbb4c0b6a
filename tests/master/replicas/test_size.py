"""Losing slaves never lowers what counts as safe. Only an admin does."""

import pytest
import trio

from sectorfs.errors import Unreachable
from sectorfs.master.replicas import overview


def lose(world, name):
    world.stop(name)
    world.registry.forget(world.registry.named(name))
    del world.hosts[name]
    world.settle()


def restart(world):
    world.stop_master()
    world.start_master()


def warnings(world):
    return "\n".join(trio.run(overview.status, world.state).warnings)


def test_forgetting_slaves_leaves_data_under_replicated_and_never_allows_one_disk(make_world):
    world = make_world()
    ino = world.write()
    world.settle()
    for name in ("slave-3", "slave-2"):
        lose(world, name)
        restart(world)
        assert world.health(ino) == "under-replicated" and "sector shrink" in warnings(world)
    with pytest.raises(Unreachable, match="needs 2"):
        world.write()


def test_an_admin_accepts_a_smaller_cluster_which_wants_more_again_as_it_grows(make_world):
    world = make_world()
    lose(world, "slave-3")
    lose(world, "slave-2")
    world.registry.shrink()
    restart(world)
    ino = world.write()
    assert world.health(ino) == "healthy" and not warnings(world)
    world.start("slave-4", "10.1.4.1")
    assert world.health(ino) == "under-replicated"
    lose(world, "slave-4")
    assert world.health(ino) == "under-replicated"


def test_a_slave_that_replaces_another_does_not_count_as_growth(make_world):
    world = make_world(racks=2)
    ino = world.write()
    lose(world, "slave-2")
    world.start("slave-3", "10.1.3.1")
    world.settle()
    restart(world)
    assert world.health(ino) == "healthy" and not warnings(world)


def test_slaves_that_a_released_master_forgot_still_count(make_world):
    world = make_world()
    ino = world.write()
    world.settle()
    world.store.write("UPDATE slaves SET forgotten = 1 WHERE id > 1")
    world.stop_master()
    world.start_master(["slave-1"])
    assert world.health(ino) == "under-replicated"
