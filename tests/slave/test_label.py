"""The small files that say whose a store is, and how far the master had come."""

import fcntl
import os

import pytest

from sectorfs.errors import SectorError
from sectorfs.slave.volume import label
from sectorfs.slave.volume.mark import read_mark, write_mark
from sectorfs.slave.volume.store import Store
from sectorfs.slave.volume.witness import Witness


def flips(content):
    for at, byte in enumerate(content):
        for bit in range(8):
            yield content[:at] + bytes([byte ^ 1 << bit]) + content[at + 1 :]


@pytest.fixture
def claim(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)  # one process claims it again and again

    def claim():
        claimed = label.Claim(tmp_path / "store", Witness(tmp_path), "c0ffee", "slave-1")
        os.close(claimed._descriptor)
        return claimed.label

    return claim


@pytest.mark.parametrize("name", label.LABEL_FILES)
@pytest.mark.parametrize("size", [10, 1 << 20])
def test_no_flipped_bit_in_a_copy_of_the_label_changes_the_store(tmp_path, claim, name, size):
    right, path = claim(), tmp_path / "store" / name
    Store(path.parent, right.salt).write(bytes(16), memoryview(bytes(size)), sync=False)
    sound = path.read_bytes()
    for damaged in flips(sound):
        path.write_bytes(damaged)
        assert claim() == right, damaged
        assert {(path.parent / each).read_bytes() for each in label.LABEL_FILES} == {sound}


def test_copies_that_nothing_can_settle_are_left_as_they_are(tmp_path, claim):
    right, path = claim(), tmp_path / "store" / "store.json"
    path.write_bytes(damaged := path.read_bytes().replace(b'"id":"', b'"id":"AAAA'))
    (tmp_path / "store-id").unlink()
    with pytest.raises(SectorError, match="nothing shows which is sound"):
        claim()
    assert path.read_bytes() == damaged
    path.unlink()
    assert claim() == right


def test_a_damaged_mark_counts_as_none_and_a_released_one_is_read(tmp_path):
    path, mark = tmp_path / "mark", os.urandom(16)
    write_mark(path, mark)
    assert read_mark(path) == mark
    for damaged in [*flips(path.read_bytes()), b"", bytes(24)]:
        path.write_bytes(damaged)
        assert read_mark(path) == b""
    path.write_bytes(mark)
    assert read_mark(path) == mark
