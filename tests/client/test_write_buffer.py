from hypothesis import given
from hypothesis import strategies as st

from sectorfs.client.files.write_buffer import WriteBuffer

writes = st.lists(st.tuples(st.integers(0, 60), st.binary(min_size=1, max_size=20)), min_size=1)


def laid_out(pairs):
    return {position + i: byte for position, data in pairs for i, byte in enumerate(data)}


def buffer_of(pairs):
    buffer = WriteBuffer()
    for position, data in pairs:
        buffer.add(position, memoryview(data))
    return buffer


@given(writes)
def test_the_extent_holds_the_latest_write_of_each_byte_once(pairs):
    buffer = buffer_of(pairs)
    extent = b"".join(buffer.content())
    stored = [(s.position, extent[s.offset : s.offset + s.length]) for s in buffer.slices(b"id")]
    assert laid_out(stored) == laid_out(pairs)
    assert len(extent) == len(laid_out(pairs))


@given(writes, st.integers(0, 80), st.integers(1, 40))
def test_a_range_gives_exactly_the_bytes_buffered_in_it(pairs, start, size):
    found = buffer_of(pairs).within(start, start + size)
    expected = {at: byte for at, byte in laid_out(pairs).items() if start <= at < start + size}
    assert laid_out((write.position, write.data) for write in found) == expected


def test_writes_that_touch_become_one_slice():
    (only,) = buffer_of([(3, b"def"), (0, b"abc"), (6, b"g")]).slices(b"id")
    assert (only.position, only.length) == (0, 7)
