import contextlib
import errno
import fcntl
import os
import random
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

from sectorfs.errors import SectorError
from sectorfs.protocol.cluster import SMALL_EXTENT
from sectorfs.slave.server import maintenance
from sectorfs.slave.volume import packs
from sectorfs.slave.volume.store import ExtentStore

SALT = 7


def put(store, content, extent=None, sync=False):
    extent = extent or os.urandom(16)
    return store.write(extent, memoryview(content), sync=sync).id


def get(store, extent):
    entry, file = store.open(extent)
    content = bytearray(entry.length)
    file.read_into(0, memoryview(content))
    return content


def everything(store):
    return {extent: get(store, extent) for extent in store.list_after(b"", b"", 1 << 30)}


def stored_bytes(folder):
    return sum(
        path.stat().st_size for path in [*folder.glob("packs/*"), *folder.glob("extents/*/*")]
    )


def after_a_kill(folder, name):
    """A store on the files as they are now, with nothing that the process had yet to write."""
    shutil.copytree(folder, folder.with_name(name))
    return folder.with_name(name), ExtentStore(folder.with_name(name), SALT)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "store").mkdir()
    return tmp_path / "store"


@pytest.mark.parametrize("seed", range(3))
def test_the_store_follows_a_model_through_deletions_rewrites_and_kills(folder, seed, monkeypatch):
    monkeypatch.setattr(packs, "PACK_BYTES", 300_000)
    chance, model, store = random.Random(seed), {}, ExtentStore(folder, SALT)
    for step in range(300):
        roll = chance.random()
        if roll < 0.7:
            content = chance.randbytes(chance.choice([1, 5000, 70_000, SMALL_EXTENT + 1]))
            model[put(store, content, chance.randbytes(16))] = content
        elif roll < 0.9:
            doomed = chance.sample(sorted(model), min(3, len(model)))
            store.delete(doomed)
            model = {extent: content for extent, content in model.items() if extent not in doomed}
        elif roll < 0.97:
            store.tidy()
        else:
            folder, store = after_a_kill(folder, f"after-{step}")
            assert everything(store) == model
        assert store.index.used == stored_bytes(folder)
    assert everything(store) == model
    assert not store.lost


def test_dead_space_in_packs_comes_back_while_readers_carry_on(folder):
    store = ExtentStore(folder, SALT)
    model = {put(store, content): content for content in map(os.urandom, [4096] * 2000)}
    kept = dict(list(model.items())[::10])
    store.delete([extent for extent in model if extent not in kept])
    with ThreadPoolExecutor() as threads:
        tidying = threads.submit(store.tidy)
        while not tidying.done():
            assert everything(store) == kept
    tidying.result()
    assert stored_bytes(folder) < 1.5 * 4096 * len(kept)
    assert everything(store) == kept
    assert not store.lost


@pytest.mark.parametrize("harm", ["remove", "garble"])
def test_a_lost_catalog_is_rebuilt_from_the_sound_records(folder, harm):
    store = ExtentStore(folder, SALT)
    model = {
        put(store, content): content
        for content in map(os.urandom, [10, 20, 30, 1 << 20, (1 << 20) + 1])
    }
    store.index.close()
    (pack,) = folder.glob("packs/*")
    pack.write_bytes(b"?" + pack.read_bytes()[1:])
    del model[next(iter(model))]
    if harm == "remove":
        (folder / "catalog.db").unlink()
    else:
        (folder / "catalog.db").write_bytes(os.urandom(20_000))
    assert everything(ExtentStore(folder, SALT)) == model


def test_no_flipped_byte_in_the_catalog_costs_an_extent(folder):
    chance, store = random.Random(1), ExtentStore(folder, SALT)
    model = {put(store, content): content for content in map(chance.randbytes, range(1, 200))}
    store.index.close()
    sound = (folder / "catalog.db").read_bytes()
    for at in chance.sample([at for at, byte in enumerate(sound) if byte], 40):
        (folder / "catalog.db").write_bytes(sound[:at] + bytes([sound[at] ^ 16]) + sound[at + 1 :])
        store = ExtentStore(folder, SALT)
        with contextlib.suppress(OSError):
            while maintenance.scrub_step(store):
                pass
        store.index.recover_if_failed()
        assert everything(store) == model, at
        store.index.close()


def test_a_record_inside_a_users_file_is_not_taken_for_one(folder, tmp_path):
    (tmp_path / "other").mkdir()
    put(ExtentStore(tmp_path / "other", SALT + 1), b"planted")
    (planted,) = tmp_path.glob("other/packs/*")
    put(ExtentStore(folder, SALT), planted.read_bytes()[:1000])
    (pack,) = folder.glob("packs/*")
    pack.write_bytes(b"?" + pack.read_bytes()[1:])
    assert everything(after_a_kill(folder, "after")[1]) == {}


def test_starting_reads_no_record_that_the_catalog_has(folder, monkeypatch):
    store = ExtentStore(folder, SALT)
    model = {put(store, content): content for content in (b"small", bytes(1 << 20))}
    store.index.close()
    for reader in ("find_records", "read_header"):
        monkeypatch.setattr(f"sectorfs.slave.volume.index.{reader}", None)
    assert everything(ExtentStore(folder, SALT)) == model


def test_writers_who_wait_together_share_a_flush(folder, monkeypatch):
    store, flushes, appended = ExtentStore(folder, SALT), [], threading.Barrier(8)
    sync = packs.OpenPack.sync
    monkeypatch.setattr(os, "fdatasync", flushes.append)
    monkeypatch.setattr(packs.OpenPack, "sync", lambda *args: (appended.wait(60), sync(*args)))
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda _: put(store, b"x", sync=True), range(8)))
    assert len(flushes) == 1


def test_a_write_is_not_acknowledged_if_its_flush_fails_or_its_pack_is_gone(folder, monkeypatch):
    store = ExtentStore(folder, SALT)
    kept = put(store, b"kept", sync=True)
    with monkeypatch.context() as patch, pytest.raises(SectorError, match="failed a write"):
        patch.setattr(os, "fdatasync", lambda _: os.close(-1))
        put(store, b"never flushed", sync=True)
    assert everything(store) == {kept: b"kept"}
    assert store.disk.fault
    store.disk.probe()
    gone = put(store, b"in a new pack", sync=True)
    max(folder.glob("packs/*")).unlink()
    with pytest.raises(SectorError, match="has been removed"):
        put(store, b"into the void", sync=True)
    assert store.check(gone, verify=False) is None
    assert list(store.lost) == [gone]


def test_the_inventory_pages_in_order_within_a_prefix(folder):
    store = ExtentStore(folder, SALT)
    ids = [put(store, b"x", bytes([a] * 8 + [b] * 8)) for a in (0, 1, 255) for b in (0, 7, 255)]
    assert store.list_after(b"", b"", 4) + store.list_after(ids[3], b"", 99) == ids
    assert store.list_after(b"", bytes([255] * 8), 99) == ids[6:]
    assert store.list_after(ids[3], bytes([1] * 8), 99) == ids[4:6]


async def test_the_scrub_finds_damage_that_nobody_reads_and_keeps_its_rate(folder, autojump_clock):
    autojump_clock.autojump_threshold = 0.05
    store = ExtentStore(folder, SALT)
    extents = [put(store, bytes(1 << 20), bytes([number] * 16)) for number in range(9)]
    with open(store.index.path_of(store.index.get(extents[-1])), "r+b") as file:
        file.seek(500_000)
        file.write(b"!")
    # With no deadline, since the clock would jump to it while a slow disk is being read.
    with trio.CancelScope() as scope:
        token = trio.lowlevel.current_trio_token()
        store.disk.on_trouble = lambda: token.run_sync_soon(scope.cancel)
        await maintenance.scrub(store, rate=1024)
    assert list(store.lost) == extents[-1:]
    assert trio.current_time() > maintenance.LEAST_REST + 8 * 1024


def test_a_disk_that_refuses_direct_reads_is_verified_all_the_same(folder, monkeypatch):
    def refuse_direct(descriptor, *rest):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return preadv(descriptor, *rest)

    store, preadv = ExtentStore(folder, SALT), os.preadv
    extents = [put(store, os.urandom(size)) for size in (1000, 70_000, 1 << 20)]
    monkeypatch.setattr(os, "preadv", refuse_direct)
    assert not any(store.check(extent, verify=True).bad for extent in extents)
    with open(store.index.path_of(store.index.get(extents[-1])), "r+b") as file:
        file.write(bytes(8))
    assert store.check(extents[-1], verify=True).bad


@pytest.mark.parametrize("call", ["open", "pread", "preadv"])
@pytest.mark.parametrize("code", [errno.ENOMEM, errno.EINVAL, errno.EIO])
def test_only_an_error_of_the_disk_marks_a_copy_as_damaged(folder, monkeypatch, call, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    store = ExtentStore(folder, SALT)
    extent = put(store, b"sound")
    with monkeypatch.context() as patch:
        patch.setattr(os, call, fail)
        with pytest.raises(SectorError):
            get(store, extent)
        with contextlib.suppress(SectorError):
            store.check(extent, verify=True)
    assert bool(store.corrupt_count) == (code == errno.EIO)


def test_an_extent_that_was_read_is_not_served_once_it_is_deleted(folder):
    store = ExtentStore(folder, SALT)
    extent = put(store, bytes(SMALL_EXTENT + 1))
    assert store.open(extent)[1] is store.open(extent)[1]
    store.delete([extent])
    with pytest.raises(SectorError, match="holds no copy"):
        get(store, extent)


def test_a_repaired_copy_is_read_in_place_of_the_damaged_one_that_was_open(folder):
    store, content = ExtentStore(folder, SALT), os.urandom(SMALL_EXTENT + 1)
    entry, _ = store.open(put(store, content))
    with open(store.index.path_of(entry), "r+b") as file:
        file.write(bytes(100))
    with pytest.raises(SectorError, match="damaged"):
        get(store, entry.id)
    store.keep_copies([(entry, memoryview(content))])
    assert get(store, entry.id) == content


def test_a_file_that_vanished_while_it_was_open_is_reported_once_files_are_closed(folder):
    store = ExtentStore(folder, SALT)
    entry, _ = store.open(put(store, bytes(SMALL_EXTENT + 1)))
    os.unlink(store.index.path_of(entry))
    store.close_files()
    with pytest.raises(SectorError, match="holds no copy"):
        get(store, entry.id)
    assert entry.id in store.lost


@pytest.mark.needs_root
@pytest.mark.parametrize("size", [1000, 200_000])
def test_deleting_from_packs_makes_room_on_a_disk_that_others_have_filled(folder, size):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=20M", "none", folder], check=True)
    try:
        store = ExtentStore(folder, SALT)
        model = {put(store, part): part for part in map(os.urandom, [size] * (12_000_000 // size))}
        store.tidy()
        with pytest.raises(OSError, match="No space"):
            (folder / ".other").write_bytes(bytes(20 << 20))
        kept = dict(list(model.items())[::2])
        store.delete([extent for extent in model if extent not in kept])
        store.tidy()
        store.tidy()
        assert store.disk.raw_free() > 4_000_000
        assert (folder / "spare-room").exists()
        assert store.index.used == stored_bytes(folder)
        assert not store.lost
        store.index.close()
        assert everything(ExtentStore(folder, SALT)) == kept
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
