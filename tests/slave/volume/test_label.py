"""The small files that say whose a store is, and how far the master had come."""

import fcntl
import os

import pytest

from sectorfs.errors import SectorError
from sectorfs.slave.volume import label
from sectorfs.slave.volume.store import ExtentStore
from sectorfs.slave.volume.store_id import StoreIdFile
from sectorfs.slave.volume.watermark import read_watermark, write_watermark


def flips(content):
    for at, byte in enumerate(content):
        for bit in range(8):
            yield content[:at] + bytes([byte ^ 1 << bit]) + content[at + 1 :]


@pytest.fixture
def locked(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)  # one process claims it again and again

    def locked():
        claimed = label.LockedFolder(tmp_path / "store", StoreIdFile(tmp_path), "c0ffee", "slave-1")
        os.close(claimed._descriptor)
        return claimed.label

    return locked


@pytest.mark.parametrize("name", label.LABEL_FILES)
@pytest.mark.parametrize("size", [10, 1 << 20])
def test_no_flipped_bit_in_a_copy_of_the_label_changes_the_store(tmp_path, locked, name, size):
    right, path = locked(), tmp_path / "store" / name
    ExtentStore(path.parent, right.salt).write(bytes(16), memoryview(bytes(size)), sync=False)
    sound = path.read_bytes()
    for damaged in flips(sound):
        path.write_bytes(damaged)
        assert locked() == right, damaged
        assert {(path.parent / each).read_bytes() for each in label.LABEL_FILES} == {sound}


def test_copies_that_nothing_can_settle_are_left_as_they_are(tmp_path, locked):
    right, path = locked(), tmp_path / "store" / "store.json"
    path.write_bytes(damaged := path.read_bytes().replace(b'"id":"', b'"id":"AAAA'))
    (tmp_path / "store-id").unlink()
    with pytest.raises(SectorError, match="nothing shows which is sound"):
        locked()
    assert path.read_bytes() == damaged
    path.unlink()
    assert locked() == right


def test_a_damaged_mark_counts_as_none_and_a_released_one_is_read(tmp_path):
    path, mark = tmp_path / "mark", os.urandom(16)
    write_watermark(path, mark)
    assert read_watermark(path) == mark
    for damaged in [*flips(path.read_bytes()), b"", bytes(24)]:
        path.write_bytes(damaged)
        assert read_watermark(path) == b""
    path.write_bytes(mark)
    assert read_watermark(path) == mark
