import bz2
import gzip
import lzma

import pytest
import zstandard

from sphered.records.formats import BadRecords

PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstandard.compress}
TEXT = b"".join(b"line %d\n" % number for number in range(3000))

pytestmark = pytest.mark.parametrize("suffix", PACKERS)


def read(bench, packed, suffix, records="lines"):
    (segment,) = bench.segments(packed, records, 10, name=f"/in.{suffix}".encode())
    return b"".join(segment.records())


def test_joined_streams_are_one_segment_with_every_line(bench, suffix):
    packed = PACKERS[suffix](TEXT) + PACKERS[suffix](b"last")
    assert read(bench, packed, suffix) == TEXT + b"last\n"


def test_a_small_file_may_hold_a_great_deal(bench, suffix):
    padding = bytes(0 if suffix == "zst" else 4)  # which that format does not allow
    assert read(bench, PACKERS[suffix](b"a" * 3_000_000) + padding, suffix).count(b"a") == 3_000_000


def test_a_file_cut_anywhere_fails_by_name(bench, suffix):
    packed = PACKERS[suffix](TEXT)
    for length in (0, 1, 5, len(packed) // 2, len(packed) - 4, len(packed) - 1):
        with pytest.raises(BadRecords, match=f"'/in.{suffix}'"):
            read(bench, packed[:length], suffix)


def test_damage_to_a_later_stream_is_not_taken_for_the_end(bench, suffix):
    packed = PACKERS[suffix](TEXT)
    with pytest.raises(BadRecords, match=f"'/in.{suffix}'"):
        read(bench, packed + b"?" + packed[1:], suffix)


def test_a_table_keeps_its_header_and_quotes(bench, suffix):
    packed = PACKERS[suffix](b'\xef\xbb\xbfa,b\n1,"x\ny"\n')
    (segment,) = bench.segments(packed, "csv", 1, name=f"/t.{suffix}".encode())
    assert (segment.header, list(segment.rows())) == (b"a,b\n", [b'1,"x\ny"\n'])


def test_a_whole_file_is_left_compressed(bench, suffix):
    packed = PACKERS[suffix](TEXT)
    assert read(bench, packed, suffix, "file") == packed
