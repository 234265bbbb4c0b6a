from hypothesis import given
from hypothesis import strategies as st

from sphered.scheduler.batches import (
    BATCH_BYTES,
    BATCH_SECONDS,
    TINY_SEGMENT,
    Backlog,
    TinySegment,
)
from sphered.scheduler.work import Home

HOMES = [Home(f"slave-{n}", "/site/rack") for n in range(3)]


def backlog_of(count, seconds=None):
    backlog = Backlog()
    for number in range(count):
        backlog.add(TinySegment(number, 10), tuple(HOMES))
    if seconds:
        backlog.note_time(1, seconds)
    return backlog


def test_segments_run_alone_until_they_are_known_to_be_quick():
    sizes = [len(backlog_of(9000, s).take(4).segments) for s in (None, 60, BATCH_SECONDS / 64)]
    assert sizes == [1, 1, 64]


def test_the_last_segments_are_shared_among_the_nodes_and_their_spes():
    backlog = backlog_of(60, BATCH_SECONDS / 25)
    batches = [backlog.take(6) for _ in HOMES]
    assert {batch.home for batch in batches} == set(HOMES)
    assert max(len(batch.segments) for batch in batches) == 10


def test_batches_shrink_after_one_is_cut_short_and_then_grow_again():
    backlog, sizes = backlog_of(9000, 0.001), []
    backlog.put_back(batch := backlog.take(1), 2)
    for _ in range(3):
        backlog.give_back(batch)
        sizes.append(len((batch := backlog.take(1)).segments))
    assert sizes == [4, 8, 16]


@given(
    st.lists(st.tuples(st.integers(0, TINY_SEGMENT), st.sets(st.sampled_from(HOMES)))), st.data()
)
def test_each_segment_is_begun_once_on_a_node_that_holds_it(segments, data):
    backlog, begun = Backlog(), []
    for number, (size, homes) in enumerate(segments):
        backlog.add(TinySegment(number, size), tuple(homes))
    backlog.note_time(1, 0.001)
    while backlog:
        batch = backlog.take(2)
        assert sum(each.size for each in batch.segments) <= BATCH_BYTES
        assert all(batch.home in (segments[n][1] or [batch.home]) for n, _ in batch.segments)
        count = data.draw(st.integers(1, len(batch.segments)))
        begun += [each.number for each in batch.segments[:count]]
        backlog.put_back(batch, count)
        backlog.give_back(batch)
    assert sorted(begun) == list(range(len(segments))) and not backlog.offered
