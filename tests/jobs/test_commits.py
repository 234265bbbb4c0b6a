import errno

import trio

from sectorfs.errors import SectorError
from sectorfs.protocol.files import MAX_FILES_ASSEMBLED
from sphered.jobs.commits import GROUP_SECONDS, LARGEST_GROUPED_NOTE, CommitStore
from sphered.jobs.segment_result import SegmentResult
from sphered.jobs.streams import WorkFile


class Master:
    """Stands in for a workspace. A segment's file has its number as its inode."""

    def __init__(self, refused=()):
        self.transactions = []
        self._refused = set(refused)

    async def save_together(self, files, *, durable):
        numbers = [int(name.rpartition(".")[2]) for name, *_ in files]
        await trio.sleep(GROUP_SECONDS / 100)
        if self._refused & set(numbers):
            raise SectorError(errno.ESTALE, "the data was removed")
        self.transactions.append(numbers)
        return [WorkFile(number, 0) for number in numbers]

    async def save_extents(self, name, note, extents, *, durable):
        return (await self.save_together([(name,)], durable=durable))[0]


async def commit_at(master, times, value=b""):
    """What each segment's commit gave, and when. Times are in units of GROUP_SECONDS."""
    store, outcomes, began = CommitStore(master, "key", durable=False), {}, trio.current_time()
    note = SegmentResult(value=value)

    async def commit(number):
        await trio.sleep(times[number] * GROUP_SECONDS)
        try:
            is_last = number == len(times) - 1
            outcome = (await store.save_in_group(number, note, [], is_last=is_last)).ino
        except SectorError:
            outcome = "refused"
        outcomes[number] = outcome, round((trio.current_time() - began) / GROUP_SECONDS, 1)

    async with trio.open_nursery() as nursery:
        for number in range(len(times)):
            nursery.start_soon(commit, number)
    return [outcomes[number] for number in range(len(times))]


async def test_segments_that_end_together_share_a_commit(autojump_clock):
    master = Master()
    outcomes = await commit_at(master, [0, 0.5, 5, 5.1, 5.2])
    assert master.transactions == [[0, 1], [2, 3, 4]]
    assert outcomes == [(0, 1), (1, 1), (2, 5.2), (3, 5.2), (4, 5.2)]


async def test_a_refused_commit_does_not_fail_the_others_of_its_group(autojump_clock):
    outcomes = await commit_at(Master(refused=[1]), [0, 0.1, 0.2])
    assert [outcome for outcome, _ in outcomes] == [0, "refused", 2]


async def test_a_group_fits_in_one_request(autojump_clock):
    await commit_at(many := Master(), [n / 1000 for n in range(MAX_FILES_ASSEMBLED + 2)])
    assert list(map(len, many.transactions)) == [MAX_FILES_ASSEMBLED, 2]
    await commit_at(large := Master(), [0, 0.1], bytes(LARGEST_GROUPED_NOTE))
    assert large.transactions == [[0], [1]]
