import contextlib
import ctypes
import errno
import mmap
import os
import random
import time
from pathlib import Path

import pytest
import trio
from msgspec.structs import replace

from sectorfs.base.linux import address_of
from sectorfs.dataplane import link as extents_link
from sectorfs.dataplane import staging as extents_staging
from sectorfs.dataplane.extents import FileRanges
from sectorfs.errors import SectorError, Unreachable
from sectorfs.protocol.blocks import BLOCK, CHUNK
from sectorfs.protocol.cluster import SMALL_EXTENT
from sectorfs.protocol.extents import MAX_EXTENT, Layout, Placement, Slice
from sectorfs.slave.config import SlaveConfig
from tests.support.slaves import open_rig, until

both_ways = pytest.mark.parametrize("local", [True, False], ids=["unix", "tls"])


@both_ways
async def test_any_range_of_any_layout_reads_back(tmp_path, local):
    chance = random.Random(1)
    sizes = [1, BLOCK - 1, BLOCK, SMALL_EXTENT, SMALL_EXTENT + 1, CHUNK + 1, (9 << 20) + 7]
    async with open_rig(tmp_path, 2, local=local) as rig:
        stored = [(data, await rig.write(data)) for data in map(chance.randbytes, sizes)]
        for _, extent in stored:
            rig.signer.check_receipts(extent)
            assert {receipt.slave for receipt in extent.receipts} == {1, 2}
        model, slices = bytearray(), []
        for data, extent in stored + chance.choices(stored[:-1], k=30):
            model += bytes(chance.choice([0, 0, 5, 70_000]))
            offset = chance.choice([0, chance.randrange(len(data))])
            ticket = rig.ticket(extent, offset)
            holders = tuple(chance.sample([1, 2], 2))
            slices.append(Slice(len(model), len(data) - offset, extent.id, offset, holders, ticket))
            model += data[offset:]
        model += bytes(100)
        layout = Layout(0, len(model), slices, [slave.info for slave in rig.slaves])

        assert bytes(await rig.io.read(layout, 0, len(model))) == model
        for _ in range(60):
            start = chance.randrange(len(model))
            size = min(len(model) - start, chance.choice([1, 4096, 100_000, 2 << 20]))
            with mmap.mmap(-1, size) as buffer:
                buffer.write(b"\xff" * size)
                await rig.io.read_into(layout, start, buffer)
                assert buffer[:] == model[start : start + size]


@both_ways
async def test_content_may_come_from_buffers_or_a_file_and_has_one_checksum(tmp_path, local):
    data = os.urandom(CHUNK + 100_000)
    (tmp_path / "source").write_bytes(b"ab" + data[70_001:] + data[:70_001])
    async with open_rig(tmp_path, local=local) as rig:
        with open(tmp_path / "source", "rb") as file:
            ranges = FileRanges(
                file.fileno(), [(len(data) - 69_999, 70_001), (2, len(data) - 70_001)]
            )
            forms = [data, [data[:5], b"", bytearray(data[5:])], ranges]
            extents = [await rig.write(form) for form in forms]
            with pytest.raises(SectorError, match="ends"):
                await rig.write(FileRanges(file.fileno(), [(10, len(data))]))
        assert len({extent.checksum for extent in extents}) == 1
        assert await rig.read(*extents) == 3 * data
        for wrong in (b"", bytes(MAX_EXTENT + 1)):
            with pytest.raises(SectorError, match="an extent is 1 to"):
                await rig.write(wrong)


@both_ways
@pytest.mark.parametrize("size", [5000, 1 << 20], ids=["packed", "large"])
async def test_a_damaged_copy_is_passed_over_and_reported(tmp_path, local, size):
    data = os.urandom(size)
    async with open_rig(tmp_path, 2, local=local) as rig:
        first, _ = rig.slaves
        extent = await rig.write(data)
        first.flip(data[-100:])
        with mmap.mmap(-1, size) as buffer:
            await rig.io.read_into(rig.layout([extent]), 0, buffer)
            assert buffer[:] == data
        await until(lambda: extent.id in first.lost)
        with pytest.raises(SectorError, match=r"slave-1.*damaged") as failure:
            await rig.read(extent, slaves=[first])
        assert failure.value.errno == errno.EIO


async def test_a_missing_copy_fails_no_other_slice_of_the_same_read(tmp_path):
    async with open_rig(tmp_path, 2) as rig:
        contents = [os.urandom(SMALL_EXTENT + 1) for _ in rig.slaves]
        extents = [await rig.write(c, [s]) for c, s in zip(contents, rig.slaves, strict=True)]
        assert await rig.read(*extents) == b"".join(contents)
        await until(lambda: rig.slaves[0].lost == {extents[1].id})


async def test_readers_and_writers_move_on_from_a_dead_slave_and_come_back(tmp_path):
    async with open_rig(tmp_path, 3) as rig:
        first, second, _ = rig.slaves
        extent = await rig.write(b"kept")
        first.kill()
        assert await rig.read(extent) == b"kept"
        assert {r.slave for r in (await rig.write(b"more", copies=2)).receipts} == {2, 3}
        with pytest.raises(Unreachable, match="could write 1 of 2 copies"):
            await rig.write(b"more", [first, second])
        await first.start()
        assert await rig.read(extent, slaves=[first]) == b"kept"


@both_ways
async def test_a_frozen_slave_is_given_up_and_then_tried_last(tmp_path, local, monkeypatch):
    monkeypatch.setattr(extents_link, "PROBE_SECONDS", 0.5)
    monkeypatch.setattr(extents_link, "STALL_SECONDS", 1000)
    data = os.urandom(12 << 20)
    async with open_rig(tmp_path, 2, local=local) as rig:
        first, _ = rig.slaves
        extent = await rig.write(b"kept")
        first.freeze()
        with trio.fail_after(60):
            assert [r.slave for r in (await rig.write(data, copies=1)).receipts] == [2]
        assert rig.io.links.to(first.info).suspect
        first.thaw()
        assert [r.slave for r in (await rig.write(b"x", copies=1)).receipts] == [2]
        assert await rig.read(extent, slaves=[first]) == b"kept"
        assert not rig.io.links.to(first.info).suspect


@both_ways
@pytest.mark.parametrize("frozen", [0, 1])
async def test_a_small_write_passes_over_a_frozen_slave(tmp_path, local, frozen):
    async with open_rig(tmp_path, 3, local=local) as rig:
        await rig.write(b"opens the connections")
        rig.slaves[frozen].freeze()
        extent = await rig.write(b"small", copies=2)
        others = [slave for slave in rig.slaves if slave is not rig.slaves[frozen]]
        assert sorted(receipt.slave for receipt in extent.receipts) == [s.id for s in others]
        for slave in others:
            assert await rig.read(extent, slaves=[slave]) == b"small"


async def test_a_cancelled_small_write_leaves_no_answer_for_the_next_request(tmp_path):
    async with open_rig(tmp_path, 2) as rig:
        await rig.write(b"opens the connections")
        rig.slaves[0].freeze()
        with trio.move_on_after(0.1) as scope:
            await rig.write(b"given up")
        assert scope.cancelled_caught
        rig.slaves[0].thaw()
        extent = await rig.write(b"wanted")
        rig.signer.check_receipts(extent)
        assert await rig.read(extent) == b"wanted"


async def test_a_slave_that_was_given_up_never_stores_a_later_writes_bytes(tmp_path):
    earlier, later = os.urandom(4 << 20), os.urandom(4 << 20)
    async with open_rig(tmp_path, 2) as rig:
        first, second = rig.slaves
        await rig.write(b"opens the connections")
        first.freeze()
        extent = await rig.write(earlier, copies=1)
        assert await rig.read(await rig.write(later, [second]), slaves=[second]) == later
        first.thaw()
        await until(lambda: list(first.data.glob(f"extents/*/{extent.id.hex()}")))
        assert await rig.read(extent, slaves=[first]) == earlier


async def test_large_writes_on_one_host_share_their_memory_and_give_it_back(tmp_path, monkeypatch):
    def buffers():
        found = set()
        for link in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(OSError):
                if "memfd:extent" in os.readlink(link):
                    found.add(link.stat().st_ino)
        return found

    others = buffers()  # of clients that earlier tests have left in this process
    monkeypatch.setattr(extents_staging, "IDLE_SECONDS", 0.1)
    contents = [os.urandom((2 << 20) + size) for size in range(30)]
    async with open_rig(tmp_path, 2) as rig:

        async def write(content):
            extent = await rig.write([content[:5], content[5:]])
            for slave in rig.slaves:
                assert await rig.read(extent, slaves=[slave]) == content

        async with trio.open_nursery() as nursery:
            for content in contents:
                nursery.start_soon(write, content)
            await trio.lowlevel.checkpoint()
            await trio.lowlevel.checkpoint()
            assert 0 < len(buffers() - others) <= extents_staging.MOST_BUFFERS
        await until(lambda: buffers() <= others)


async def test_a_slave_does_not_hold_on_to_the_memory_of_a_write_that_it_refused(tmp_path):
    def is_held():
        for link in Path(f"/proc/{slave.process.pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if "memfd:extent" in os.readlink(link):
                    return True
        return False

    async with open_rig(tmp_path, capacity="1M") as rig:
        (slave,) = rig.slaves
        with pytest.raises(SectorError) as refusal:
            await rig.write(bytes(4 << 20))
        assert refusal.value.errno == errno.ENOSPC
        await until(lambda: not is_held())


def is_cached(path):
    """Whether the file's first page is in the page cache."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) as mapped:
        address, found = ctypes.c_void_p(address_of(mapped)), ctypes.create_string_buffer(1)
        assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(1), found) == 0
        return bool(found.raw[0] & 1)


@both_ways
async def test_only_a_synced_extent_from_another_host_leaves_the_page_cache(tmp_path, local):
    with (tmp_path / "probe").open("wb", buffering=0) as probe:
        probe.write(b"probe")
        os.fsync(probe.fileno())
        os.posix_fadvise(probe.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if is_cached(tmp_path / "probe"):
        pytest.skip("the temporary folder is in memory")
    async with open_rig(tmp_path, local=local) as rig:
        for sync in (True, False):
            extent = await rig.write(data := os.urandom(2 * CHUNK), sync=sync)
            (path,) = rig.slaves[0].data.glob(f"extents/*/{extent.id.hex()}")
            assert is_cached(path) == (local or not sync)
            assert await rig.read(extent) == data


@both_ways
async def test_an_extent_that_is_not_to_be_cached_reads_back_at_any_size(tmp_path, local):
    async with open_rig(tmp_path, local=local) as rig:
        for size in (1, SMALL_EXTENT + 1, CHUNK, CHUNK + 512, 5 * CHUNK + 1, 5 * CHUNK + 4096):
            data = os.urandom(size)
            assert await rig.read(await rig.write(data, cache=False)) == data


async def test_a_cancelled_transfer_leaves_nothing_behind(tmp_path):
    async with open_rig(tmp_path) as rig:
        (slave,) = rig.slaves
        extent = await rig.write(b"kept")
        slave.freeze()
        with trio.move_on_after(0.2) as scope:
            await rig.write(bytes(32 << 20))
        assert scope.cancelled_caught
        slave.thaw()
        assert await rig.read(extent) == b"kept"
        await until(lambda: not os.listdir(slave.data / "incoming"))
        assert await slave.extents() == [extent.id]


async def test_connections_are_reused_and_bounded(tmp_path):
    async with open_rig(tmp_path, local=False) as rig:
        extent = await rig.write(b"x")
        before = len(os.listdir("/proc/self/fd"))
        for _ in range(20):
            await rig.read(extent)
        assert len(os.listdir("/proc/self/fd")) == before
        async with trio.open_nursery() as nursery:
            for _ in range(200):
                nursery.start_soon(rig.read, extent)
        await until(
            lambda: len(os.listdir("/proc/self/fd")) < before + extents_link.CHANNELS_PER_SLAVE
        )


async def test_expiry_is_told_apart_so_that_the_caller_can_renew(tmp_path):
    async with open_rig(tmp_path) as rig:
        extent, long_ago = await rig.write(b"x"), time.time() - 3600
        layout = rig.layout([extent])
        stale = replace(layout.slices[0], ticket=rig.signer.ticket(extent.id, 0, 1, long_ago))
        with pytest.raises(SectorError) as reading:
            await rig.io.read(replace(layout, slices=[stale]), 0, 1)
        with pytest.raises(SectorError) as writing:
            grant = rig.signer.grant(bytes(8), long_ago)
            await rig.io.write(bytes(2 << 20), Placement(layout.slaves, 1), grant)
        assert reading.value.errno == writing.value.errno == errno.EKEYEXPIRED


async def test_two_copies_go_to_two_hosts_also_when_slaves_fail(tmp_path):
    async def holders():
        return {receipt.slave for receipt in (await rig.write(b"data", copies=2)).receipts}

    async with open_rig(tmp_path, 4) as rig:
        for slave, host in zip(rig.slaves, "aabb", strict=True):
            slave.info = replace(slave.info, failure_domain=host)
        assert await holders() == {1, 3}
        rig.slaves[2].kill()
        assert await holders() == {1, 4}
        rig.slaves[3].kill()
        with pytest.raises(Unreachable, match="1 of 2 copies"):
            await holders()


async def test_two_copies_share_a_host_only_if_every_slave_of_the_other_is_full(tmp_path):
    async def holders(size):
        return {receipt.slave for receipt in (await rig.write(bytes(size), copies=2)).receipts}

    async with open_rig(tmp_path, 4) as rig:
        for slave, capacity in zip(rig.slaves[2:], ("1M", "4M"), strict=True):
            slave.kill()
            replace(SlaveConfig.load(slave.config), capacity=capacity).save(slave.config)
            await slave.start()
        for slave, host in zip(rig.slaves, "aabb", strict=True):
            slave.info = replace(slave.info, failure_domain=host)
        assert await holders(2 << 20) == {1, 4}
        assert await holders(5 << 20) == {1, 2}
