"""The planner against a model, in which an extent is its bytes and a file a list of slices."""

import random

import pytest

from sectorfs.master.compaction import plan as plan
from sectorfs.master.meta.maps import ALL
from sectorfs.protocol.extents import Slice


class Model:
    def __init__(self):
        self.extents, self.files = {}, {1: []}
        self.written = self.copied = 0

    def add_extent(self, content):
        self.extents[id := len(self.extents).to_bytes(16)] = content
        return id

    def lay(self, ino, new):
        old = self.files[ino]
        parts = [p.within(0, new.position) for p in old] + [p.within(new.end, ALL) for p in old]
        self.files[ino] = sorted((p for p in [*parts, new] if p.length), key=lambda p: p.position)

    def write(self, position, content):
        self.lay(1, Slice(position, len(content), self.add_extent(content), 0))
        self.written += len(content)

    def bytes_of(self, pieces):
        return b"".join(self.extents[p.extent][p.offset : p.offset + p.length] for p in pieces)

    def content(self):
        return {
            ino: [(run[0].position, self.bytes_of(run)) for run in plan.runs(pieces)]
            for ino, pieces in self.files.items()
        }

    def slices(self):
        found = {}
        for ino, pieces in self.files.items():
            for piece in pieces:
                found.setdefault(piece.extent, []).append((ino, piece))
        return found

    def stored(self):
        return sum(len(self.extents[id]) for id in self.slices())

    def compact(self, meanwhile=lambda: None):
        """One review. Returns whether it found work."""
        lengths = {id: len(self.extents[id]) for id in self.slices()}
        rewrites = plan.merges(1, self.files[1], lengths) or plan.evacuations(
            (lengths[id], slices) for id, slices in self.slices().items()
        )
        for rewrite in rewrites:
            extent = self.add_extent(self.bytes_of(rewrite.sources))
            self.copied += rewrite.length
            meanwhile()
            before = self.content()
            for move in rewrite.moves:
                for old, offset in plan.still_in_place(move, self.files[move.ino]):
                    length = old[-1].end - old[0].position
                    self.lay(move.ino, Slice(old[0].position, length, extent, offset))
            assert self.content() == before
        return bool(rewrites)

    def settle(self):
        for _ in range(20):
            if not self.compact():
                return
        raise AssertionError("compaction does not come to rest")


@pytest.mark.parametrize("seed", range(20))
def test_content_and_holes_never_change_whatever_is_written_meanwhile(seed):
    chance, model = random.Random(seed), Model()

    def write():
        model.write(chance.randrange(3000), chance.randbytes(chance.choice([1, 20, 100, 900])))

    for step in range(150):
        write()
        if step == 70:
            model.files[2] = list(model.files[1])
        if chance.random() < 0.2:
            model.compact(meanwhile=write)
    model.settle()
    assert model.copied


def test_a_log_stays_in_few_slices_and_each_byte_is_copied_a_few_times():
    model = Model()
    for line in range(3000):
        model.write(line * 100, bytes(100))
        model.compact()
        assert len(model.files[1]) < 40
    assert model.copied < 7 * model.written


def test_a_database_stays_compact_at_a_bounded_cost_for_each_write():
    chance, model, size, writes = random.Random(1), Model(), 8 << 20, 1500
    model.write(0, bytes(size))
    for write in range(writes):
        model.write(chance.randrange(size // 4096) * 4096, bytes(4096))
        if write % 50 == 49:
            model.compact()
    model.settle()
    assert len(model.files[1]) < 2 * size / plan.BYTES_PER_SLICE
    assert model.stored() < 1.5 * size
    assert model.copied < writes * 2 * plan.BYTES_PER_SLICE


def test_a_few_writes_do_not_rewrite_a_large_file():
    model = Model()
    model.write(0, bytes(16 << 20))
    for megabyte in range(16):
        model.write(megabyte << 20, bytes(4096))
    assert not model.compact()


def test_what_clones_share_stays_shared_when_the_rest_has_died():
    model = Model()
    extent = model.add_extent(random.randbytes(1000))
    model.files = {1: [Slice(0, 200, extent, 100)], 2: [Slice(50, 200, extent, 200)]}
    model.settle()
    assert model.stored() == 300
