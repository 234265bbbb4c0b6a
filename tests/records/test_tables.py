import pytest

from sphered.records.formats import BadRecords

NAMES = ["item", "price"]
ROWS = [["nail", "3"], ["screw, long", "4"]]
TABLE = b'item,price\nnail,3\n"screw, long",4\n'
FAR = b"".join(b"%d\tplain\t1\n" % number for number in range(9000))  # beyond the sample

sizes = pytest.mark.parametrize("size", [7, 1 << 30])


def read(bench, data, size=1 << 30, **keys):
    segments = list(bench.segments(data, "csv", size, **keys))
    return segments[0].table.names, [row for each in segments for row in each.cells()]


@sizes
@pytest.mark.parametrize(
    "data",
    [
        TABLE.replace(b"\n", b"\r"),
        TABLE.decode().encode("utf-8-sig"),
        TABLE.decode().encode("utf-16"),
        TABLE.decode().replace("\n", "\r").encode("utf-32"),
        b"Sales in May\n" + TABLE,
        b"\xef\xbb\xbfSales in May,\r\n,\r\n" + TABLE,
        b"Sales, May, all\n\n" + TABLE,
        b"Sales\nMay\nAll shops\nIn NOK\n" + TABLE,
        b"# Sales\n# May\n" + TABLE,
        b"# Sales, May, all\n" + TABLE,
        b'"item", "price"\n"nail", 3\n"screw, long", 4\n',
        b"item;price\nnail;3\nscrew, long;4",
        b'item  price\nnail  3\n"screw, long"  4\n',
        b"item,price\nnail,3\nscrew\\, long,4\n",
        b"'item','price'\n'nail',3\n'screw, long',4\n",
    ],
)
def test_a_table_reads_the_same_however_it_is_saved(bench, data, size):
    assert read(bench, data, size) == (NAMES, ROWS)


@sizes
@pytest.mark.parametrize(
    ("data", "rows"),
    [
        (
            b'id\ttitle\n1\t"Open\n2\tPlain\n3\tMix 12"\n4\tEnd\n',
            [["1", '"Open'], ["2", "Plain"], ["3", 'Mix 12"'], ["4", "End"]],
        ),
        (b'id\ttitle\n1\t"Go" west\n2\t"Open\n', [["1", '"Go" west'], ["2", '"Open']]),
        (b'id\ttitle\n1\t"two\nlines"\n', [["1", "two\nlines"]]),
        (b'id,note\n1,"a 5\\" pipe\nnext"\n2,b\n', [["1", 'a 5" pipe\nnext'], ["2", "b"]]),
        (b'id,path\n1,"C:\\a\\"\n2,C:\\b\\\n', [["1", "C:\\a\\"], ["2", "C:\\b\\"]]),
        (b'id,home\n1,"1 High St\nOslo, NO"\n', [["1", "1 High St\nOslo, NO"]]),
        (b'Item;Size (w, h, d);Note\nA;1;"x\ny"\nB;2;z\n', [["A", "1", "x\ny"], ["B", "2", "z"]]),
        (b"genres\nAction|Drama\nComedy\n", [["Action|Drama"], ["Comedy"]]),
        (b"code\na|b\n1\n", [["a|b"], ["1"]]),
        (b'id,path\n1,C:\\x\\\n2,"a, b"\n', [["1", "C:\\x\\"], ["2", "a, b"]]),
        (b"name\nLee, Ann\nBo\nCy, D, E\n", [["Lee, Ann"], ["Bo"], ["Cy, D, E"]]),
        (b"name,age,note\nAnn,1\nBo,2\n", [["Ann", "1"], ["Bo", "2"]]),
        (b"name,age\nAnn,n/a\nBo,2\nCy,3\n", [["Ann", "n/a"], ["Bo", "2"], ["Cy", "3"]]),
        (b"land,2019,2020\nNO,1,2\n", [["NO", "1", "2"]]),
        (b'a,b\rx,"1\n2"\ry,"3\r4"\r', [["x", "1\n2"], ["y", "3\r4"]]),
    ],
)
def test_an_awkward_table_has_all_its_rows(bench, data, rows, size):
    assert read(bench, data, size)[1] == rows


@sizes
@pytest.mark.parametrize(
    ("data", "cause", "keys", "count"),
    [
        (b'id,note\n1,"never closed\n2,b\n3,c\n', "never closes", {"quoting": "none"}, 3),
        (b'id\tnote\n1\t"Open\n2\t12"\n', "bare quotes", {"quoting": "none"}, 2),
        (b"a,b;c\nd,e;f\n", "both ',' and ';'", {"separator": ";"}, 1),
        (b"genres\nA|B\nC|D\n", "may be a title", {"skip_lines": 0}, 2),
        (b"town\nBergen, Vestland\nB,1\n", "may be a title", {"skip_lines": 0}, 2),
        (b"name\n\nLee, Ann\nDahl, Bo\n", "may be a title", {"skip_lines": 0}, 2),
        (b"People\nname,town\nAnn,Oslo\n", "may be a title", {"skip_lines": 1}, 1),
        (b"name,age,note\nAnn,absent\nBo,2\n", "may be a title", {"skip_lines": 0}, 2),
        (b"time,speed\ns,m/s\n1,2\n3,4\n", "second row", {"header_rows": 2}, 2),
        (b"name,age\nAnn,absent\nBo,2\nCy,3\n", "second row", {"header_rows": 1}, 3),
        (b"name,age\n----,---\nBo,2\n", "second row", {"header_rows": 2}, 1),
        (b"Ann,2026-01-02\nBo,2026-01-03\n", "looks like data", {"header_rows": 0}, 2),
        (b"Ann,1987\nBo,1990\n", "looks like data", {"header_rows": 0}, 2),
        (b"Ann,31\nBo,2\n", "looks like data", {"header_rows": 0}, 2),
        (b'a:b\nx:"1\n2"\n', "could separate", {"separator": ":"}, 1),
        (b"a,b\n1," + "Пушкин".encode("cp1251"), "neither UTF-8", {"encoding": "cp1251"}, 1),
        (TABLE.decode().encode("utf-16-le"), "UTF-16", {"encoding": "utf-16-le"}, 2),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_key_that_settles_it(
    bench, data, cause, keys, count, size
):
    with pytest.raises(BadRecords, match=f"'/data/in'.*{cause}.*{min(keys)}"):
        read(bench, data, size)
    assert len(read(bench, data, size, **keys)[1]) == count


@pytest.mark.parametrize("size", [50_000, 1 << 30])
@pytest.mark.parametrize(
    ("end", "quoting", "count"),
    [
        (b'a\t"Open\t1\nb\tPlain\t2\nc\t12"\t3\n', "none", 3),
        (b'a\t"Go" west\t1\n', "none", 1),
        (b'a\t"5\\" pipe\nnext"\t1\n', "backslash", 1),
        (b"a\tb\tone\\\ntwo\n", "backslash", 1),
        (b"a\tb\t'one\ntwo'\n", "single", 1),
    ],
)
def test_another_quoting_far_down_is_refused(bench, end, quoting, count, size):
    data = b"id\ttitle\tyear\n" + FAR + end
    with pytest.raises(BadRecords, match="`quoting`"):
        read(bench, data, size)
    assert len(read(bench, data, size, quoting=quoting)[1]) == 9000 + count


def test_a_header_that_never_ends_is_refused_without_reading_it_all(bench):
    with pytest.raises(BadRecords, match="unclosed quote"):
        read(bench, b'a,"b\n' + b"1,2\n" * 2_000_000)


@sizes
def test_a_header_of_two_rows_starts_each_segment(bench, size):
    segments = list(bench.segments(b"t,v\ns,m/s\n1,2\n3,4\n5,6\n", "csv", size, header_rows=2))
    assert all(b"".join(each.chunks()).startswith(b"t,v\ns,m/s\n") for each in segments)
    assert [row for each in segments for row in each.rows()] == [b"1,2\n", b"3,4\n", b"5,6\n"]
    assert segments[0].table.columns(["V m/s", 1]) == [1, 0]


@sizes
@pytest.mark.parametrize("quote", ['"', ""])
@pytest.mark.parametrize("separator", ["\t", ",", " "])
def test_the_names_of_an_r_table_stand_above_their_own_columns(bench, separator, quote, size):
    text = '"item" "price"\n"1" "nail" 3\n"2" "nut" 4\n"3" "nut" 5\n'
    data = text.replace(" ", separator).replace('"', quote).encode()
    keys = {} if quote else {"separator": separator}
    names, rows = read(bench, data, size, **keys)
    assert (names, rows[0]) == (["", *NAMES], ["1", "nail", "3"])
