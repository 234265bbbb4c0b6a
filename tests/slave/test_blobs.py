import shutil

from sectorfs.slave.volume.blobs import BlobStore


def test_a_folder_of_blobs_that_was_removed_is_empty_and_takes_new_ones(tmp_path):
    shelf = BlobStore(tmp_path / "blobs")
    shelf.put("old", b"1")
    shutil.rmtree(tmp_path / "blobs")
    assert shelf.names() == []
    shelf.put("new", b"2")
    assert (shelf.names(), shelf.get("new")) == (["new"], b"2")
