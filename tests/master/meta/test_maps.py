from contextlib import closing

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sectorfs.master.meta.changes import SlicesDropped
from sectorfs.master.meta.maps import FileMaps
from sectorfs.master.meta.store.store import Store
from sectorfs.protocol.extents import Slice
from tests.support.master import on_both_stores, open_database

SIZE = 40
ranges = st.tuples(st.integers(0, SIZE), st.integers(0, SIZE)).map(sorted)
commits = st.tuples(st.lists(ranges, max_size=2), st.lists(ranges, max_size=3))


def bytes_of(pieces):
    return {p.position + at: (p.extent, p.offset + at) for p in pieces for at in range(p.length)}


@on_both_stores
def test_a_map_agrees_with_an_array_of_bytes(database):
    @settings(max_examples=60, suppress_health_check=[HealthCheck.differing_executors])
    @given(st.lists(commits, max_size=6), ranges, st.integers(1, 4))
    def check(history, window, limit):
        ino, model, size, allocated = store.next_id("inode"), {}, 0, 0
        for turn, (holes, spans) in enumerate(history):
            pieces = [
                Slice(start, end - start, bytes([turn, number]), 7)
                for number, (start, end) in enumerate(spans)
                if start < end
            ]
            before = {extent for extent, _ in model.values()} | {piece.extent for piece in pieces}
            released.clear()
            allocated += maps.overlay(ino, size, holes, pieces)
            model = {at: v for at, v in model.items() if not any(a <= at < b for a, b in holes)}
            model |= bytes_of(pieces)
            size = max([size, *(piece.end for piece in pieces)])
            stored = maps.read(ino, 0, SIZE)
            assert bytes_of(stored) == model
            assert sum(piece.length for piece in stored) == allocated == len(model)
            assert before - {piece.extent for piece in stored} <= set(released)
        start, end = window
        overlapping = [p for p in maps.read(ino, 0, SIZE) if p.within(start, end).length]
        assert maps.read(ino, start, end, limit) == overlapping[:limit]

    with closing(open_database(database)) as opened:
        store, released = Store(opened), []
        store.changes.subscribe(SlicesDropped, lambda change: released.extend(change.extents))
        maps = FileMaps(store)
        check()


def test_a_write_costs_the_same_in_a_large_file_as_in_a_small_one(database):
    def steps_to_append_and_overwrite(ino, count):
        maps.overlay(ino, 0, [], [Slice(10 * at, 10, b"old", 0) for at in range(count)])
        steps = []
        opened._connection.set_progress_handler(lambda: steps.append(1), 1)
        maps.overlay(ino, 10 * count, [], [Slice(10 * count, 5, b"a", 0)])
        maps.overlay(ino, 10 * count + 5, [], [Slice(5 * count + 3, 20, b"b", 0)])
        opened._connection.set_progress_handler(None, 1)
        return len(steps)

    with closing(open_database(database)) as opened:
        maps = FileMaps(Store(opened))
        assert steps_to_append_and_overwrite(5, 3000) <= steps_to_append_and_overwrite(6, 10) * 1.2
