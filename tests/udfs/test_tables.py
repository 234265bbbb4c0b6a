from types import SimpleNamespace

import pytest

from sphered.api import BadInput, Part
from udfs.join.tables import describe, read_rows, require_same_spelling


def table_of(data, key="id", header=False):
    stream = SimpleNamespace(parts=[Part("table", len(data))], head=lambda _, size: data[:size])
    return describe(stream, key, header, "")


def rows_of(text, **options):
    data = text if isinstance(text, bytes) else text.encode()
    segment = SimpleNamespace(name="table", part=0, offset=0, data=memoryview(data))
    chunks = read_rows(segment, table_of(data, **options))
    return [row for _, cells in chunks for row in cells.tolist()]


@pytest.mark.parametrize(
    "text",
    [
        'id,name\n1,"Ann, Jr"\n2,5" Bo',
        '\ufeffID ;Name\r\n1;Ann, Jr\r\n;\r\n  \r\n2;5" Bo\r\n',
        'id\tname\r1\tAnn, Jr\r2\t5" Bo\r',
        '"id", "name",\n"1", "Ann, Jr",\n"2", "5"" Bo",\n,,\n',
        'id  name\n 1  "Ann, Jr"\n 2  "5"" Bo" \n',
        'People|\n|\nid|name\n1|Ann, Jr\n# a remark\n2|5" Bo\n',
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
        ("a,b\n1,2\n", {}, "no header with"),
        ("a,b\n1,2\n", {"key": 3}, "columns 1 to 2"),
        ("id,b\n1,2\n3,4,5\n6,7\n", {}, "2 columns, but 3"),
        ("id,b\n1,2\n3\n6,7\n", {}, "2 columns, but 1"),
        ("1,2,3\n3\n6,7,8\n", {"key": 1}, "3 columns, but 1"),
        ('id,b\n1,"open\n2,x\n', {}, "unclosed quote"),
        ("id,b\n1,é\n".encode("latin-1"), {}, "save it as UTF-8"),
        ("", {}, "is empty"),
    ],
)
def test_what_could_be_misread_is_refused(text, options, complaint):
    with pytest.raises(BadInput, match=complaint):
        rows_of(text, **options)


def test_keys_that_differ_by_a_decimal_point_do_not_silently_miss():
    with pytest.raises(BadInput, match=r"keys such as 1\.0"):
        require_same_spelling(table_of(b"id,a\n1,x\n"), table_of(b"id,b\n1.0,y\n"))
