import fcntl
import os
from pathlib import Path
from unittest.mock import Mock

import pytest

from sectorfs.base import linux
from sectorfs.errors import ProtocolError
from sphered.runner.objects import SEALS, Objects, mapped
from sphered.spe.objects import ObjectName, ObjectStore

UNIT = 1 << 20


def memory_file(units=1, seals=SEALS):
    descriptor = linux.memfd_create("test")
    os.ftruncate(descriptor, units * UNIT)
    fcntl.fcntl(descriptor, linux.F_ADD_SEALS, seals)
    return descriptor


def name(letter, uid=1, job=""):
    return ObjectName(uid, job, letter.encode())


def test_the_largest_holder_gives_up_its_least_lately_used():
    store = ObjectStore(4 * UNIT)
    names = [name("z", uid=2), name("a"), name("b"), name("c")]
    assert all(store.keep(each, memory_file()) for each in names)
    store.recall(name("a"))
    assert store.keep(name("y", uid=2), memory_file())
    assert [each for each in names if store.recall(each) is None] == [name("b")]


def test_an_object_over_the_whole_budget_drops_nothing():
    store = ObjectStore(2 * UNIT)
    store.keep(name("a"), memory_file())
    assert not store.keep(name("b"), memory_file(3))
    assert store.recall(name("a")) is not None


def test_objects_are_private_to_their_user_and_end_with_their_job():
    store = ObjectStore(2 * UNIT)
    store.keep(name("a"), memory_file())
    store.keep(name("a", job="j"), memory_file())
    store.end_job("j")
    held = [store.recall(each) for each in (name("a"), name("a", uid=2), name("a", job="j"))]
    assert [each is not None for each in held] == [True, False, False]


def test_a_file_that_could_still_grow_is_refused():
    with pytest.raises(ProtocolError, match="not a sealed"):
        ObjectStore(UNIT).keep(name("a"), memory_file(seals=linux.F_SEAL_WRITE))


def test_an_object_is_mapped_read_only_and_privately_as_older_kernels_demand():
    view = mapped(descriptor := memory_file())
    inode = str(os.fstat(descriptor).st_ino)
    mappings = map(str.split, Path("/proc/self/maps").read_text().splitlines())
    assert [each[1] for each in mappings if each[4:6] == [inode, "/memfd:test"]] == ["r--p"]
    assert view.readonly and view == bytes(UNIT)


def test_a_worker_asks_for_an_object_once_and_reports_each_further_use():
    host = Mock(recall=Mock(side_effect=lambda *_: memory_file()))
    objects = Objects(host)
    assert [len(objects.buffer("a", list)) for _ in range(3)] == [UNIT] * 3
    assert host.note_use.call_args_list == host.recall.call_args_list * 2
    objects.forget()
    objects.buffer("a", list)
    assert host.recall.call_count == 2
