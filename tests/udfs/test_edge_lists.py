import contextlib
import random

import pytest

from sphered.api import BadInput
from udfs.bfs.edge_lists import read_edges
from udfs.bfs.layouts import ReadOptions, find_layout, require_all_edges

BANNER = "%%MatrixMarket matrix coordinate pattern "


def edges_of(text, columns=None, **said):
    data, reading = text.encode(), ReadOptions(columns=columns, **said)
    layout = find_layout("edges", data, reading)
    edges = read_edges("edges", data[layout.start :], layout.start, layout, reading)
    require_all_edges("edges", layout, len(edges))
    return edges.tolist() + layout.symmetric * edges[:, ::-1].tolist()


@pytest.mark.parametrize(
    "text",
    [
        "1 2\n3 9007199254740993",
        "  1   2 \n\n3\t9007199254740993\n  \n",
        "1,2\r\n,\r\n3, 9007199254740993,\r\n",
        '"1";"2"\n"3";"9007199254740993"\n',
        "1.0|2.000e+00\n3.0|9007199254740993\n",
        "1;2;0,5\n3;9007199254740993;1,5\n",
        "# 7 8\n% 9 9\n1\t2 # first\n// 5 6\n3\t9007199254740993\n",
        "Roads of 2024\n\nExported,2024-01-31\na,b\n1,2\n3,9007199254740993\n",
        '"V1" "V2"\n"7" 1 2\n"8" 3 9007199254740993\n',
        '"to"\t"w"\t"from"\n"1"\t2\t5\t1\n"2"\t9007199254740993\t5\t3\n',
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
        ('1\t2\t"open\n3\t4\tx\n5\t6\tshut"\n', "a quote is left open"),
        ("1 2 3 4\n2 5\n3 6 7\n", "adjacency"),
        ("1 2\n" * 3000 + "2 3 4\n", "more numbers than the 2 above"),
        ("1,2,9\n" * 3000 + "2,3,4,5\n", "more numbers than the 3 above"),
        ("1 2 9\n" * 3000 + "2 3 4 5", "more numbers than the 3 above"),
        ("node,neighbours\n1,2\n2,3,4\n", "adjacency"),
        ("node,neighbours\n1,2,3\n2,4\n", "adjacency"),
        ("1 2 3\n2 4 5\n3 6 7\n", "may be an adjacency list"),
        ("V1 V2\n1 5 6\n2 6 9\n3 6 7\n", "may number the rows"),
        ("from\tto\n4\t5\t6\n2\t6\t9\n", "may number the rows"),
        ("1: 2 3\n2: 3\n", "adjacency"),
        ("0 1 0\n1 0 1\n0 1 0\n", "adjacency matrix"),
        ("0.0 1.0 0.0\n1.0 0.0 1.0\n0.0 1.0 0.0\n", "adjacency matrix"),
        ("5 2\n1 2\n3 4\n", "may count its vertices and edges"),
        ("4 2\n1 2\n2 1\n3 4\n4 3\n", "may count"),
        ("4 3\n1 2\n2 3\n3 1\n1 3\n", "may count"),
        ("3 4 2\n1 4 7\n1 2 7\n", "may count"),
        ("31 30\n" + "".join(f"{n}00 {n + 1}00\n" for n in range(1, 31)), "may count"),
        ("301 300\n" + "".join(f"{n}00 {n + 1}00\n" for n in range(1, 301)), "may count"),
        ("4\n1 2\n", "skip_lines"),
        ("4 4\n2 4\n1 3\n2 4\n1 3\n", "METIS"),
        ("3 2\n2\n1 3\n2\n", "the line '2'"),
        ("4 4 2\n1 2\n3 4\n", "a line of counts"),
        (BANNER + "general\n4 5 2\n1 4\n2 5\n", "one id stands for two vertices"),
        (BANNER + "general\n4 4 3\n1 4\n2 3\n", "has 3 edges, but has 2"),
        ("%%MatrixMarket matrix array real general\n2 2\n1\n0\n0\n1\n", "coordinate format"),
        ("% bip unweighted\n1 1\n", "one id stands for two vertices"),
        ('*Vertices 2\n1 "a"\n2 "b"\n*Edges\n1 2\n', "Pajek"),
        ("digraph G {\n1 -> 2\n}\n", "Graphviz"),
    ],
    ids=lambda value: value[-40:],
)
def test_what_could_be_misread_is_refused(text, complaint):
    with pytest.raises(BadInput, match=complaint):
        edges_of(text)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (BANNER + "general\n% made by hand\n4 4 3\n1 2\n1 3\n2 4\n", {}),
        ("%MatrixMarket matrix coordinate real general\n4 4 3\n1 2 .5\n1 3 7\n2 4 1e-3\n", {}),
        ("c roads\np sp 4 3\nc arcs\na 1 2 7\na 1 3 7\nc more\na 2 4 1\n", {}),
        ("1 2 3\n1 3 2\n2 4 1\n", {}),
        ("1 2.0e+00\n1 3\n2 4\n", {}),
        ("1 2 3.0\n1 3\n2 4 1.0\n", {}),
        ("to,from\n2,1\n3,1\n4,2\n", {}),
        ("1 2\n1 3 0.5\n2 4\n", {}),
        ("from,to,weight\n1,2\n1,3,4\n2,4\n", {}),
        ('name,from,to\n"Apt #4",1,2\n5" pipe,1,3\nx,2,4\n', {}),
        ("1 2\n1 3 5\n2 4\n", {"format": "edges"}),
        ("4 3\n1 2\n1 3\n2 4\n", {"skip_lines": 1}),
        ("1:2\n1:3\n2:4\n", {"separator": ":"}),
        ('1\t2\t"a\n1\t3\tb\n2\t4\tc"\n', {"quote": ""}),
        ("1 2 3\n2 4\n3\n", {"format": "adjacency"}),
        ("# lists\n1: 2, 3\n2: 4\n3:\n", {"format": "adjacency"}),
        ('node,neighbours\n1,"[2, 3]"\n2,[4]\n3,[]\n', {"format": "adjacency"}),
    ],
)
def test_other_formats_give_the_same_graph(text, said):
    assert edges_of(text, **said) == [[1, 2], [1, 3], [2, 4]]


@pytest.mark.parametrize(
    "text", [BANNER + "symmetric\n3 3 1\n2 1\n", "p edge 3 1\ne 2 1\n", "% sym unweighted\n2 1\n"]
)
def test_a_symmetric_file_gives_each_edge_both_ways(text):
    assert edges_of(text) == [[2, 1], [1, 2]]


def test_weights_in_an_adjacency_list_are_not_taken_for_neighbours():
    with pytest.raises(BadInput, match="all whole numbers"):
        edges_of("1\t2,50\t3,70\n", format="adjacency")


def as_text(edges):
    return "".join(f"{source} {target}\n" for source, target in edges)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("size", [2, 3, 4, 5, 30, 200])
def test_paths_rings_and_stars_are_read(first, size):
    hub, *others = ids = range(first, first + size)
    path = [[vertex, vertex + 1] for vertex in ids[:-1]]
    stars = [[hub, vertex] for vertex in others], [[vertex, hub] for vertex in others]
    for edges in (path, [*path, [ids[-1], hub]], *stars):
        assert edges_of(as_text(edges)) == edges


def test_hardly_any_first_edge_passes_for_counts():
    chance, read = random.Random(1), 0
    for size in [*range(5, 45)] * 10:
        edges = [chance.sample(range(size), 2) for _ in range(chance.randint(size // 2, 2 * size))]
        with contextlib.suppress(BadInput):
            assert edges_of(as_text(edges)) == edges
            read += 1
    assert read >= 396
