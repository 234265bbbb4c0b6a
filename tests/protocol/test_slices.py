from hypothesis import given
from hypothesis import strategies as st

from sectorfs.protocol.extents import Slice
from sectorfs.protocol.slices import clip, overlay, shifted

writes = st.lists(st.tuples(st.integers(0, 60), st.integers(1, 20)))


def bytes_of(slices):
    return {s.position + at: (s.extent, s.offset + at) for s in slices for at in range(s.length)}


@given(writes, st.integers(0, 80), st.integers(0, 80), st.integers(0, 9))
def test_slices_agree_with_an_array_of_bytes(spans, start, end, distance):
    written = [Slice(at, length, bytes([n]), 7) for n, (at, length) in enumerate(spans)]
    slices = []
    for new in written:
        overlay(slices, new)
    model = bytes_of(written)
    assert list(bytes_of(slices).items()) == sorted(model.items())
    assert sum(each.length for each in slices) == len(model)
    window = shifted(clip(slices, start, end), distance)
    assert all(each.length for each in window)
    assert bytes_of(window) == {at + distance: v for at, v in model.items() if start <= at < end}
