"""Whatever bytes arrive, the parser gives frames or ProtocolError, in bounded memory."""

import contextlib
import tracemalloc
from typing import Any

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sectorfs.errors import ProtocolError
from sectorfs.protocol import files, namespace, security
from sectorfs.wire.framing import (
    HEADER,
    MAX_BODY,
    PROTOCOL_VERSION,
    FrameKind,
    FrameParser,
    encode_frame,
    pack,
    unpack,
)

REQUESTS = [files.Assemble, files.SetLock, namespace.Resolve, security.AddAccount, security.Join]
FIELD_NAMES = sorted({name for request in REQUESTS for name in request.__struct_fields__})

numbers = st.integers(-(1 << 63), (1 << 64) - 1)
values = st.recursive(
    st.none() | st.booleans() | numbers | st.binary(max_size=20) | st.text(max_size=20),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(st.sampled_from(FIELD_NAMES) | numbers, inner, max_size=4)
    ),
    max_leaves=12,
)
# The bytes that open a list, map, string or extension of a claimed length, and some lengths.
openers = st.sampled_from(
    [b"\x91", b"\x81", b"\xdc", b"\xdd", b"\xde", b"\xdf", b"\xc6", b"\xdb", b"\xc9", b"\xd6\xff"]
)
lengths = st.sampled_from([b"\0\0\0\1", b"\0\0\xff\xff", b"\x7f\xff\xff\xff", b"\xff" * 4])
bodies = st.lists(openers | lengths | st.binary(max_size=8), max_size=12).map(b"".join)


def peak_memory_of_unpacking(body, expected=Any):
    tracemalloc.start()
    try:
        with contextlib.suppress(ProtocolError):
            unpack(body, expected)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@given(
    st.lists(
        st.tuples(st.sampled_from(FrameKind), st.integers(0, (1 << 64) - 1), values), max_size=4
    ),
    st.integers(1, 50),
)
def test_frames_come_out_the_same_however_the_stream_is_cut(sent, step):
    stream, parser = b"".join(encode_frame(*frame) for frame in sent), FrameParser()
    pieces = [stream[start : start + step] for start in range(0, len(stream), step)]
    frames = [frame for piece in pieces for frame in parser.feed(piece)]
    assert [(frame.kind, frame.call, unpack(frame.body, Any)) for frame in frames] == sent


@given(
    st.lists(
        st.binary(max_size=30)
        | st.builds(
            HEADER.pack,
            st.integers(0, 2),
            st.integers(0, 8),
            st.just(1),
            st.integers(0, 70) | st.just((1 << 32) - 1),
        )
    )
)
def test_any_stream_gives_frames_within_the_limit_or_a_protocol_error(pieces):
    parser, held = FrameParser(max_body=64), 0
    with contextlib.suppress(ProtocolError):
        for piece in pieces:
            frames = list(parser.feed(piece))
            held += len(piece) - sum(HEADER.size + len(frame.body) for frame in frames)
            assert held < HEADER.size + 64
            assert all(len(frame.body) <= 64 for frame in frames)


@given(bodies, st.integers(1, 200))
def test_claimed_lengths_cost_no_memory(body, repeats):
    assert peak_memory_of_unpacking(body * repeats) < (1 << 20) + 100 * len(body) * repeats


@given(st.sampled_from(REQUESTS), values, st.integers(0, 200), st.binary(max_size=2))
def test_a_body_of_any_shape_gives_the_request_or_a_protocol_error(request_type, value, at, junk):
    whole = pack(value)
    for body in (whole, whole[:at] + junk + whole[at + len(junk) :]):
        with contextlib.suppress(ProtocolError):
            assert isinstance(unpack(body, request_type), request_type)


def test_an_oversized_frame_is_refused_on_its_header_alone():
    with pytest.raises(ProtocolError, match=f"over the limit of {MAX_BODY}"):
        list(FrameParser().feed(HEADER.pack(PROTOCOL_VERSION, FrameKind.REQUEST, 1, MAX_BODY + 1)))


@pytest.mark.parametrize("opener", [b"\x91", b"\x81\x00"])
def test_deep_nesting_is_refused(opener):
    with pytest.raises(ProtocolError, match="malformed"):
        unpack(opener * 1025 + b"\x00", Any)


def test_a_body_of_empty_lists_takes_memory_in_proportion_to_its_size():
    body = msgpack.packb([[]] * 100_000)
    assert peak_memory_of_unpacking(body) < 100 * len(body)
