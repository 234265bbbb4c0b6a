import shutil

from sectorfs.slave.volume.store import ExtentStore


def test_a_folder_of_blobs_that_was_removed_is_empty_and_takes_new_ones(tmp_path):
    store = ExtentStore(tmp_path, salt=1)
    store.put_blob("old", b"1")
    shutil.rmtree(tmp_path / "blobs")
    assert store.blobs.names() == []
    store.put_blob("new", b"2")
    store.index.close()
    assert (store.blobs.names(), store.blobs.get("new")) == (["new"], b"2")
