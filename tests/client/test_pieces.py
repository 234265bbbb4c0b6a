from hypothesis import given
from hypothesis import strategies as st

from sectorfs.client.files.pieces import Pieces

writes = st.lists(st.tuples(st.integers(0, 60), st.binary(min_size=1, max_size=20)), min_size=1)


def laid_out(pairs):
    return {position + i: byte for position, data in pairs for i, byte in enumerate(data)}


def pieces_of(pairs):
    pieces = Pieces()
    for position, data in pairs:
        pieces.add(position, memoryview(data))
    return pieces


@given(writes)
def test_the_extent_holds_the_latest_write_of_each_byte_once(pairs):
    pieces = pieces_of(pairs)
    extent = b"".join(pieces.buffers())
    stored = [(s.position, extent[s.offset : s.offset + s.length]) for s in pieces.slices(b"id")]
    assert laid_out(stored) == laid_out(pairs)
    assert len(extent) == len(laid_out(pairs))


@given(writes, st.integers(0, 80), st.integers(1, 40))
def test_a_range_gives_exactly_the_bytes_buffered_in_it(pairs, start, size):
    found = pieces_of(pairs).within(start, start + size)
    expected = {at: byte for at, byte in laid_out(pairs).items() if start <= at < start + size}
    assert laid_out((piece.position, piece.data) for piece in found) == expected


def test_writes_that_touch_become_one_slice():
    (only,) = pieces_of([(3, b"def"), (0, b"abc"), (6, b"g")]).slices(b"id")
    assert (only.position, only.length) == (0, 7)
