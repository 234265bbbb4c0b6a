from types import SimpleNamespace

import pytest

from sectorfs.errors import SectorError
from sphered.api import Part
from sphered.records.formats import NO_OPTIONS, TextOptions
from sphered.records.tables import read_table
from sphered.records.text import decoded
from udfs.join.tables import describe, distinct, read_rows


def rows_of(text, key="id", header=False):
    data = text if isinstance(text, bytes) else text.encode()
    stored = SimpleNamespace(name=b"table", size=len(data), read=lambda start, end: data[start:end])
    stream = SimpleNamespace(
        parts=[Part("table", len(data))],
        options=NO_OPTIONS,
        table=lambda _, **options: read_table(stored, TextOptions.parse(**options)),
    )
    side = describe(stream, [key], {} if isinstance(key, str) else {"header_rows": int(header)})
    table = stream.table(0, **side.options)
    rows = filter(bytes.strip, table.dialect.rows(table.rows_in(decoded(stored, NO_OPTIONS))))
    segment = SimpleNamespace(
        name="table", table=table, is_first=True, cells=lambda: table.dialect.cells(rows)
    )
    return [row for _, cells in read_rows(segment, side) for row in cells.tolist()]


@pytest.mark.parametrize(
    "text",
    [
        'id,name\n1,"Ann, Jr"\n2,5" Bo',
        '\ufeffID ;Name\r\n1;Ann, Jr\r\n;\r\n  \r\n2;5" Bo\r\n',
        'id\tname\r1\tAnn, Jr\r2\t5" Bo\r',
        '"id", "name",\n"1", "Ann, Jr",\n"2", "5"" Bo",\n,,\n',
        'id  name\n 1  "Ann, Jr"\n 2  "5"" Bo" \n',
        'People|\n|\nid|name\n1|Ann, Jr\n# a remark\n2|5" Bo\n',
        'id|name\n1|Ann, Jr\n2|5" Bo\n(2 rows)\n',
        'sep=;\nid;name\n1;Ann, Jr\n2;5" Bo\n',
        '# people\n# id\tname\n1\tAnn, Jr\n2\t5" Bo\n',
    ],
)
@pytest.mark.parametrize("options", [{}, {"key": 1, "header": True}])
def test_a_table_reads_the_same_however_it_is_saved(text, options):
    if options and text.startswith("#"):
        options = {"key": 1}  # by number, a header in a comment is just a comment
    assert rows_of(text, **options) == [["1", "Ann, Jr"], ["2", '5" Bo']]


def test_a_row_that_starts_with_a_hash_is_kept():
    assert rows_of("#f00,red\n#0f0,green\n", key=1) == [["#f00", "red"], ["#0f0", "green"]]


@pytest.mark.parametrize(
    ("text", "options", "complaint"),
    [
        ("a,b\n1,2\n", {}, "no column is named"),
        ("a,b\n1,2\n", {"key": 3}, "columns 1 to 2"),
        ("id,b\n1,2\n3,4,5\n6,7\n", {}, "2 columns, but 3"),
        ("id,b\n1,2\n3\n6,7\n", {}, "2 columns, but 1"),
        ("1,2,3\n3\n6,7,8\n", {"key": 1}, "3 columns, but 1"),
        ("id,b,c\n1,2,3\n#4,5\n", {}, "3 columns, but 2"),
        ("a Ann\nb Bo\n", {"key": 1}, "may be one column"),
        ("", {}, "is empty"),
    ],
)
def test_what_could_be_misread_is_refused(text, options, complaint):
    with pytest.raises(SectorError, match=complaint):
        rows_of(text, **options)


def test_the_keys_name_shows_where_a_title_ends_and_that_spaces_separate():
    assert rows_of("People\nid,name\na,Ann\nb,Bo\n") == [["a", "Ann"], ["b", "Bo"]]
    assert rows_of("id name\na Ann\nb Bo\n") == [["a", "Ann"], ["b", "Bo"]]


def test_names_come_out_distinct_and_none_that_was_unique_changes():
    names = distinct(["a", "A", "b", ""], ["a", "a_right", "B", ""])
    assert names == ["a", "A_2", "b", "", "a_right_2", "a_right", "B_right", "column_8"]
