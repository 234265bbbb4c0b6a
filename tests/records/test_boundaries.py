import csv
import io
import itertools
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sphered.records.formats import BadRecords
from sphered.records.index import index_from

segment_sizes = st.integers(1, 60)
lines = st.text("ab\r\t", max_size=12).map(lambda text: text.encode() + b"\n")
fields = st.text('a,;" \n\r', max_size=6)


def records_of(segments):
    """Also checks that a segment's buffer and its records agree."""
    found = []
    for segment in segments:
        records = list(segment.records())
        assert b"".join(records) == segment.buffer
        found += records
    return found


def parse(text, separator=","):
    return list(csv.reader(io.StringIO(bytes(text).decode(), newline=""), delimiter=separator))


def index_of(*offsets):
    return struct.pack(f"<{len(offsets)}q", *offsets)


@given(st.data(), st.integers(1, 4), segment_sizes, st.booleans())
def test_every_group_of_lines_comes_once(bench, data, count, size, open_end):
    groups = data.draw(st.lists(st.lists(lines, min_size=count, max_size=count).map(b"".join)))
    text = b"".join(groups)
    if open_end and text[-2:-1] not in b"\n" and b"\n" in text[:-1]:
        text = text[:-1]
    assert records_of(bench.segments(text, f"lines:{count}", size)) == groups


@given(st.integers(1, 9), st.integers(0, 30), segment_sizes)
def test_every_fixed_record_comes_once(bench, length, count, size):
    records = [bytes([number]) * length for number in range(count)]
    assert records_of(bench.segments(b"".join(records), f"fixed:{length}", size)) == records


@given(st.lists(st.binary(max_size=20), min_size=1).filter(any), segment_sizes)
def test_every_indexed_record_comes_once(bench, records, size):
    index = b"".join(index_from(map(len, records)))
    assert records_of(bench.segments(b"".join(records), "index", size, index=index)) == records


@given(
    st.lists(st.tuples(fields, fields), max_size=12),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
    segment_sizes,
)
def test_every_row_comes_once_and_after_the_header(bench, rows, separator, quoting, size):
    header, text = ["name", "two\nlines"], io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([header, *rows])
    found = []
    for segment in bench.segments(text.getvalue().encode(), "csv", size):
        first, *rest = parse(segment.buffer, separator)
        assert first == header
        assert [parse(row, separator)[0] for row in segment.rows()] == rest
        found += rest
    assert found == [list(row) for row in rows]


@given(st.text('a,"\n', max_size=60), segment_sizes)
def test_stray_quotes_are_read_as_the_csv_module_reads_them(bench, body, size):
    text = f"x,y\n{body}\n".encode()
    segments = bench.segments(text, "csv", size, quoting="double", skip_lines=0)
    if parse(text + b"end\n")[-1] == ["end"]:
        assert [row for each in segments for row in parse(each.buffer)[1:]] == parse(text)[1:]
    else:
        with pytest.raises(BadRecords, match="never closes"):
            records_of(segments)


@pytest.mark.parametrize("preamble", [b"\xef\xbb\xbf", b"\r\n\r\n", b";;\n", b"sep=;\r\n"])
@pytest.mark.parametrize("size", [1, 7, 100])
def test_what_spreadsheets_put_before_a_header_is_left_out(bench, preamble, size):
    segments = list(bench.segments(preamble + b'"a";b\r\n1;"x\ny"\r\n2;z', "csv", size))
    assert {segment.header for segment in segments} == {b'"a";b\r\n'}
    assert [row for each in segments for row in each.rows()] == [b'1;"x\ny"\r\n', b"2;z\n"]


@pytest.mark.parametrize("text", [b",a\n0,1\n", b"# a,b\n1,2\n", b"a\nx\ny; z\nw\n", b"a,b\n1,\n"])
def test_an_odd_header_is_not_taken_for_a_title(bench, text):
    assert records_of(bench.segments(text, "csv", 100)) == text.splitlines(True)


def test_a_table_without_rows_is_one_segment(bench):
    assert [bytes(each.buffer) for each in bench.segments(b"a,b", "csv", 1)] == [b"a,b\n"]


def test_records_far_longer_than_a_read_are_whole(bench):
    rows = [
        b"a,b\n",
        b'1,"' + b"x\n" * 900_000 + b'"\n',
        b"2," + b"y" * 3_000_000 + b"\n",
        b"3,z\n",
    ]
    segments = bench.segments(b"".join(rows), "csv", 1_000_000)
    assert [row for segment in segments for row in segment.rows()] == rows[1:]


def test_a_ragged_file_is_refused(bench):
    with pytest.raises(BadRecords, match=r"'/data/in'.*whole number of 4-byte records"):
        list(bench.segments(b"123456", "fixed:4", 4))
    with pytest.raises(BadRecords, match=r"'/data/in'.*whole number of 4-line records"):
        records_of(bench.segments(b"1\n2\n3\n4\n5\n", "lines:4", 4))


@pytest.mark.parametrize("size", [1, 3, 100])
def test_blank_lines_may_follow_the_last_group(bench, size):
    segments = bench.segments(b"1\n2\n3\n4\n\r\n\n", "lines:4", size)
    assert [record for each in segments for record in each.records()] == [b"1\n2\n3\n4\n"]


@given(st.lists(st.integers(-3, 33), max_size=8), st.integers(1, 30))
def test_an_index_out_of_order_is_refused_at_any_segment_size(bench, inner, size):
    offsets, data = [0, *inner, 30], bytes(range(30))
    segments = bench.segments(data, "index", size, index=index_of(*offsets))
    if offsets == sorted(offsets):
        assert records_of(segments) == [data[a:b] for a, b in itertools.pairwise(offsets)]
    else:
        with pytest.raises(BadRecords, match=r"'/data/in.idx'.*out of order"):
            list(segments)


@pytest.mark.parametrize("index", [b"", b"\0" * 12, index_of(1, 5), index_of(0, 4), index_of(0)])
def test_an_index_of_another_file_is_refused(bench, index):
    with pytest.raises(BadRecords, match=r"'/data/in.idx'.*sphere index"):
        list(bench.segments(b"12345", "index", 2, index=index))
