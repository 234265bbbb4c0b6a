import pytest
from hypothesis import given
from hypothesis import strategies as st

from sphered.records.formats import Format
from sphered.records.plan import cut, format_of, starts_with_text_filter
from sphered.records.shape import OutputShape

LINES = OutputShape(3)
GROUPS = OutputShape(3, multiline=True)
BINARY = OutputShape(3, text=False)
ONE_BLOB = OutputShape(1, 77, text=False)
HUNDREDS = OutputShape(3, 100, text=False)
COMMAND_TEXT = OutputShape(unframed=True)
ARRAY = OutputShape(text=False, unframed=True)


@given(st.integers(0, 10**4), st.integers(1, 10**4))
def test_ranges_cover_a_file_evenly_and_within_the_size(size, most):
    ranges = cut(Format.parse("lines"), b"a", size, most)
    assert [0, *(end for _, end in ranges)] == [*(start for start, _ in ranges), size]
    lengths = [end - start for start, end in ranges] or [1]
    assert max(lengths) - 1 <= min(lengths) <= max(lengths) <= most


@pytest.mark.parametrize("text", ["", "fixed", "fixed:0", "lines:-1", "csv:2", "lines:1001"])
def test_a_bad_format_lists_the_good_ones(text):
    with pytest.raises(ValueError, match="fixed:BYTES"):
        Format.parse(text)


@pytest.mark.parametrize(
    ("read_as", "shapes", "joined", "expected"),
    [
        ("lines", [LINES, OutputShape()], False, "lines"),
        ("lines:4", [GROUPS], False, "lines:4"),
        ("lines:4", [LINES], False, "lines"),
        ("lines:4", [COMMAND_TEXT], False, "lines"),
        ("csv", [COMMAND_TEXT], True, "csv"),
        ("file", [COMMAND_TEXT], True, "lines"),
        ("file", [COMMAND_TEXT], False, "file"),
        ("file", [ONE_BLOB, OutputShape(1, 5, text=False)], False, "file"),
        ("file", [ONE_BLOB, OutputShape(1, 5, text=False)], True, "index"),
        ("lines", [LINES, BINARY], False, "index"),
        ("lines", [HUNDREDS], True, "fixed:100"),
        ("fixed:100", [HUNDREDS], False, "fixed:100"),
        ("fixed:100", [ARRAY], True, "file"),
        ("index", [HUNDREDS], False, "index"),
        ("index", [GROUPS], False, "index"),
        ("index", [LINES], False, "lines"),
    ],
)
def test_only_output_that_needs_an_index_gets_one(read_as, shapes, joined, expected):
    assert str(format_of(shapes, Format.parse(read_as), joined=joined)) == expected


def test_only_a_command_that_surely_reads_text_counts_as_a_text_filter():
    filters = ["awk '/WARN/'", "LC_ALL=C sort | gzip", "cat | grep x", "wc -l", "tail -n +2"]
    others = ["zcat | wc -l", "wc -c", "head -c 4", "cat", "sorter", "sed 1d ref; gzip -dc"]
    assert list(filter(starts_with_text_filter, filters + others)) == filters
