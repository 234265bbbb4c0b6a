from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from sectorfs.protocol.extents import MAX_EXTENT
from sphered.spe.runner.port import Chunk, Lane
from sphered.spe.transfer import draft_extents

ROUTES = [0, 1, 0, 2]


@given(st.lists(st.tuples(st.sampled_from(Lane), st.integers(0, 3), st.integers(1, MAX_EXTENT))))
def test_each_destination_gets_the_fewest_extents_with_lanes_in_order(writes):
    chunks, offset, sent = [], 0, Counter()
    for lane, number, length in writes:
        chunks.append(Chunk(lane, number, offset, length))
        offset += length
        sent[0 if lane is Lane.FILE else ROUTES[number]] += length
    drafts = draft_extents(chunks, ROUTES)
    for destination, length in sent.items():
        lengths = [draft.length for draft in drafts if draft.destination == destination]
        assert (sum(lengths), len(lengths)) == (length, -(-length // MAX_EXTENT))
    for lane in {(chunk.lane, chunk.number) for chunk in chunks}:
        offsets = [c.offset for d in drafts for c in d.chunks if (c.lane, c.number) == lane]
        assert offsets == sorted(offsets)
