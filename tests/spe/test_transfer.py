import errno
import mmap
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sectorfs.base import linux
from sectorfs.errors import SectorError
from sectorfs.protocol.extents import MAX_EXTENT, Placement
from sphered.model.protocol import (
    Command,
    Input,
    InputSource,
    Locate,
    RunTask,
    Targets,
    Task,
    Trouble,
)
from sphered.runner.task_io import Chunk, Lane
from sphered.spe.fetching import Fetcher
from sphered.spe.pushing import ExtentWriter, Pusher, plan_extents
from tests.support.slaves import open_rig

ROUTES = [0, 1, 0, 2]


@given(st.lists(st.tuples(st.sampled_from(Lane), st.integers(0, 3), st.integers(1, MAX_EXTENT))))
def test_each_destination_gets_the_fewest_extents_with_lanes_in_order(writes):
    chunks, offset, sent = [], 0, Counter()
    for lane, number, length in writes:
        chunks.append(Chunk(lane, number, offset, length))
        offset += length
        sent[0 if lane is Lane.FILE else ROUTES[number]] += length
    drafts = plan_extents(chunks, ROUTES)
    for destination, length in sent.items():
        lengths = [draft.length for draft in drafts if draft.destination == destination]
        assert (sum(lengths), len(lengths)) == (length, -(-length // MAX_EXTENT))
    for lane in {(chunk.lane, chunk.number) for chunk in chunks}:
        offsets = [c.offset for d in drafts for c in d.chunks if (c.lane, c.number) == lane]
        assert offsets == sorted(offsets)


class Sphered:
    """Answers with whichever slaves are set."""

    def __init__(self, rig):
        self.rig = rig
        self.slaves = rig.slaves
        self.extents = []
        self.troubles = []

    def targets(self):
        return Targets(self.rig.grant(), [Placement([self.slaves[0].info], 1)])

    async def call(self, request):
        self.troubles.append(request.trouble)
        is_locate = isinstance(request, Locate)
        return self.rig.layout(self.extents, self.slaves) if is_locate else self.targets()


async def test_transfers_go_round_a_lost_slave_and_the_checksum_stays(tmp_path):
    async def push(chunks, targets, is_batch=False):
        task = RunTask(1, "job", 0, 0, Task(Command("cat"), buckets=2), targets=targets)
        writer = ExtentWriter(rig.io, sphered, task, is_batch=is_batch)
        pusher = Pusher(writer, 2, [])
        await pusher.push(chunks, memoryview(mmap.mmap(outbox.fileno(), 0)), outbox.fileno())
        await writer.flush()
        return pusher.checksum([])

    async with open_rig(tmp_path, 2) as rig:
        with open(linux.memfd_create("outbox"), "wb", buffering=0) as outbox:
            outbox.write(b"abcd")
            sphered = Sphered(rig)
            sphered.extents = [await rig.write(b"input")]
            source = InputSource(0, b"/in", 5, rig.layout(sphered.extents, rig.slaves[:1]))
            stale, ab = sphered.targets(), [Chunk(Lane.DATA, 0, 0, 2)]
            before = await push(ab, stale)
            assert await push(ab, stale, is_batch=True) == before
            assert await push([Chunk(Lane.DATA, 1, 0, 2)], stale) != before
            assert await push([Chunk(Lane.DATA, 0, 2, 2)], stale) != before

            rig.slaves[0].kill()
            sphered.slaves = rig.slaves[1:]
            assert await push(ab, stale) == before
        task = RunTask(1, "job", 0, 0, Task(Command("cat"), inputs=[Input(source)]))
        fetcher, buffer = Fetcher(rig.io, sphered, task, "slave-2"), memoryview(bytearray(4))
        await fetcher.read(0, 1, buffer)
        assert (buffer, fetcher.bytes_local) == (b"nput", 4)
        assert sphered.troubles == [Trouble.FAILED] * 2

        rig.slaves[1].kill()
        with pytest.raises(SectorError, match="cannot read '/in'") as failure:
            await fetcher.read(0, 1, buffer)
        assert failure.value.errno == errno.ENODATA
