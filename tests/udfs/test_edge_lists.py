import pytest

from sphered.api import BadInput
from udfs.bfs.edge_lists import find_layout, read_edges


def edges_of(text, columns=None):
    data = text if isinstance(text, bytes) else text.encode()
    layout = find_layout("edges", data, columns)
    return read_edges("edges", data[layout.start :], layout.start, layout).tolist()


@pytest.mark.parametrize(
    "text",
    [
        "1 2\n3 9007199254740993",
        "  1   2 \n\n3\t9007199254740993\n  \n",
        "1  2\r3 9007199254740993\r",
        "\ufeff1,2\r\n,\r\n3, 9007199254740993,\r\n",
        '"1";"2"\n"3";"9007199254740993"\n',
        "1.0|2.000e+00\n3.0|9007199254740993\n",
        "1;2;0,5\n3;9007199254740993;1,5\n",
        "# 7 8\n% 9 9\n1\t2 # first\n// 5 6\n3\t9007199254740993\n",
        "Roads of 2024\n\nExported,2024-01-31\na,b\n1,2\n3,9007199254740993\n",
        "sep=;\nTarget ; Weight ; Source\n2;7;1\n9007199254740993;7;3\n",
        ",user,item,rating\n0,1,2,5\n1,3,9007199254740993,4\n",
        "road name\tfrom\tto\nHigh Street\t1\t2\nLow Road\t3\t9007199254740993\n",
        "1 2 {'a': 1, 'b': 2}\n3 9007199254740993 {}\n",
    ],
)
def test_an_edge_list_reads_the_same_however_it_is_saved(text):
    assert edges_of(text) == [[1, 2], [3, 9007199254740993]]


@pytest.mark.parametrize("columns", [(3, 2), ("B", "a")])
def test_columns_can_be_chosen(columns):
    assert edges_of("id,a,b\n7,1,2\n", columns) == [[2, 1]]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("1,2\n3\n", "the line '3' at byte 4"),
        ("1,2\n3,,4\n", "the line '3,,4'"),
        ("1,x\n3,4\n", "the line '1,x' at byte 0"),
        ("a,b\nx,1\n3,4\n", "the line 'x,1'"),
        ("a,b\nn/a,1,5\n3,4,5\n", "the line 'n/a,1,5'"),
        ("1 2\n3 4.5\n", "the line '3 4.5'"),
        ("1,234\t5,678\n1\t2\n", "at byte 0"),
        ("1\t2\n1 234\t5 678\n", "at byte 4"),
        ("1 2\n3 9223372036854775808\n", "64 signed bits"),
        ("1,2\n3,1.23E+15\n", "at byte 4"),
        ("1,2\n#N/A,4\n", "at byte 4"),
        ("1,2\nTotal,2\n", "the line 'Total,2'"),
        ("ann bob\nbob cy\n", "vertices must be whole numbers"),
        ("id,a,b\n7,1,2\n", "say which are an edge's ends"),
        ("1 2\n".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_what_could_be_misread_is_refused(text, complaint):
    with pytest.raises(BadInput, match=complaint):
        edges_of(text)
