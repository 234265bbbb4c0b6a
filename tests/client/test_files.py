import errno
import os
import random

import pytest
import trio

from sectorfs.base.config import ClientConfig
from sectorfs.client.files.budget import MemoryBudget
from sectorfs.client.files.files import open_files
from sectorfs.client.files.writer import BATCH_BYTES, FileWriter
from sectorfs.client.paths import local_caller
from sectorfs.errors import SectorError
from sectorfs.protocol.files import MAX_SLICES, Create, Open
from sectorfs.protocol.namespace import GetAttr

ME = local_caller()
MIB = 1 << 20


@pytest.fixture
async def files(cluster):
    async with open_files(ClientConfig.load(cluster.client_config)) as opened:
        yield opened


async def create(files, folder, name=b"file"):
    return await files.open(Create(ME, folder.stat().st_ino, name, 0o644, read=True))


async def test_reads_see_buffered_and_committed_writes_alike(files, folder):
    chance = random.Random(1)
    model = bytearray()
    async with await create(files, folder) as file:
        for _ in range(300):
            position, size = chance.randrange(50_000), chance.randrange(1, 5000)
            if chance.random() < 0.5:
                data = chance.randbytes(size)
                await file.write(position, data)
                model = model.ljust(position, b"\0")
                model[position : position + size] = data
            elif chance.random() < 0.1:
                await file.flush()
            assert await file.read(position // 2, size) == model[position // 2 :][:size]
            assert file.attr.size == len(model)
    assert (folder / "file").read_bytes() == model


async def test_a_file_of_more_slices_than_a_message_holds_reads_in_any_order(files, folder):
    count = MAX_SLICES + 500
    async with await create(files, folder) as file:
        for number in range(count):
            await file.write(100 * number, b"%05d" % number)
    async with await files.open(Open(ME, file.ino)) as file:
        for number in [count - 1, 0, *random.Random(2).sample(range(count), 50)]:
            assert await file.read(100 * number, 5) == b"%05d" % number
        assert await file.seek(100 * (count - 2) + 5, hole=False) == 100 * (count - 1)


async def test_many_files_share_one_bound_on_memory(files, folder):
    files.budget = MemoryBudget(4 * MIB)
    data = random.Random(3).randbytes(MIB)
    peak = 0

    async def copy_in_and_out(name):
        nonlocal peak
        async with await create(files, folder, name) as file:
            for _ in range(3):
                await file.write(None, data)
                peak = max(peak, files.budget.used)
            await file.flush()
            for position in range(0, 3 * MIB, MIB // 4):
                assert await file.read(position, MIB // 4) == data[position % MIB :][: MIB // 4]
                peak = max(peak, files.budget.used)

    async with trio.open_nursery() as nursery:
        for number in range(4):
            nursery.start_soon(copy_in_and_out, b"%d" % number)
    assert MIB < peak <= 4 * MIB
    with trio.fail_after(60):
        while files.budget.used:
            await trio.sleep(0.01)


async def test_what_was_read_ahead_is_dropped_by_a_write(files, folder):
    async with await create(files, folder) as file:
        await file.write(0, bytes(2 * MIB))
        await file.flush()
        for position in range(0, MIB, MIB // 8):
            await file.read(position, MIB // 8)
        await file.write(MIB, b"new")
        await file.flush()
        assert await file.read(MIB, 4) == b"new\0"


async def test_a_file_open_for_reading_refuses_writes(files, folder):
    (folder / "file").touch()
    async with await files.open(Open(ME, (folder / "file").stat().st_ino)) as file:
        with pytest.raises(SectorError) as refusal:
            await file.write(0, b"x")
    assert refusal.value.errno == errno.EBADF


async def test_an_open_that_is_given_up_leaves_no_handle(files, folder, monkeypatch):
    (folder / "file").write_text("text")
    ino = (folder / "file").stat().st_ino
    connection = files.client.session.connection
    call = connection.call

    async def give_up_once_it_is_open(request):
        reply = await call(request)
        if isinstance(request, Open):
            scope.cancel()
            await trio.sleep_forever()
        return reply

    monkeypatch.setattr(connection, "call", give_up_once_it_is_open)
    with trio.CancelScope() as scope:
        await files.open(Open(ME, ino))
    assert scope.cancelled_caught
    with trio.fail_after(60):
        (folder / "file").unlink()
        with pytest.raises(SectorError, match="removed"):
            while True:
                await files.client.call(GetAttr(ME, ino))
                await trio.sleep(0.05)


async def test_the_batches_that_fit_a_quota_are_kept_though_the_first_is_stored_last(
    files, folder, monkeypatch
):
    upload, stored = FileWriter._try_upload, []

    async def first_is_slowest(writer, attempt, batch):
        while batch.buffer.start == 0 and len(stored) < 2:
            await trio.sleep(0.01)
        stored.append(extent := await upload(writer, attempt, batch))
        return extent

    monkeypatch.setattr(FileWriter, "_try_upload", first_is_slowest)
    os.setxattr(folder, "user.sector.quota", b"%d" % (2 * BATCH_BYTES + MIB))
    content = random.Random(4).randbytes(3 * BATCH_BYTES)
    with pytest.raises(SectorError) as refusal:
        async with await create(files, folder) as file:
            await file.write(0, content)
    assert refusal.value.errno == errno.EDQUOT
    assert (folder / "file").stat().st_size == 2 * BATCH_BYTES
    assert content.startswith((folder / "file").read_bytes())
