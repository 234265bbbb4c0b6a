"""Whatever the csv module writes comes through a split, a shuffle and a merge, or is refused."""

import bz2
import csv
import gzip
import io
import itertools
import lzma
from typing import NamedTuple

import pytest
import zstandard
from hypothesis import assume, given
from hypothesis import strategies as st

from sphered.jobs.merging import merge, one_header, one_layout
from sphered.jobs.streams import Span, StoredPart, WorkFile, fixed
from sphered.model.errors import JobFailure
from sphered.records.formats import BadRecords
from sphered.runner.task_io import Lane

BUCKETS = 3
PACKERS = [bytes, bytes, gzip.compress, bz2.compress, lzma.compress, zstandard.compress]
ENCODINGS = ["utf-8", "utf-8", "utf-8-sig", "utf-16"]

line_ends = st.sampled_from(["\n", "\r\n", "\r"])
usual_dialects = st.fixed_dictionaries(
    {
        "delimiter": st.sampled_from(",;\t|"),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
        "lineterminator": line_ends,
    }
)
any_dialects = st.fixed_dictionaries(
    {
        "delimiter": st.sampled_from(",;\t|:"),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONE]),
        "lineterminator": line_ends,
        "quotechar": st.sampled_from('""\''),
        "escapechar": st.sampled_from([None, "\\"]),
        "doublequote": st.booleans(),
    }
)
awkward_cells = st.text("a1é ,;|\t\"'\\\n\r#", max_size=5)
ordinary_cells = st.sampled_from(
    ["", "plain", "Tromsø", "Ann, Jr", '5" pipe', 'say "hi"', "a; b", "a|b", "it's", "two\nlines"]
)
sizes = st.sampled_from([5, 17, 60, 10**6])


class Refused(Exception):
    pass


class Saved(NamedTuple):
    data: bytes
    rows: list[list[str]]
    dialect: dict

    def parse(self, data):
        return list(csv.reader(io.StringIO(data.decode(), newline=""), **self.dialect))


@st.composite
def tables(draw, dialects, cells):
    width, dialect = draw(st.integers(1, 3)), draw(dialects)
    keys = st.sampled_from(["Oslo", "Alta", "Bergen, Vestland"]) | cells
    rows = draw(st.lists(st.tuples(keys, *[cells] * (width - 1)).map(list), max_size=7))
    rows = [["town", "note", "more"][:width], *rows]
    text = io.StringIO(newline="")
    try:
        csv.writer(text, **dialect).writerows(rows)
        assume(Saved(b"", rows, dialect).parse(text.getvalue().encode()) == rows)
    except csv.Error:
        assume(False)
    data = text.getvalue().encode(draw(st.sampled_from(ENCODINGS)))
    return Saved(draw(st.sampled_from(PACKERS))(data), rows, dialect)


def copy(segment, out):
    for record in segment:
        out.write(record)


def run(bench, given, **fields):
    outcome = bench.udf(copy, given, output_header=None, **fields)
    if outcome.failure:
        assert "Traceback" not in outcome.failure
        raise Refused(outcome.failure)
    return outcome, [bench.output(outcome, bucket, Lane.DATA) for bucket in range(BUCKETS)]


def merged(results):
    stored, parts = {}, []
    for outcome, (data, *_) in results:
        stored[file := WorkFile(len(stored), len(data))] = data
        content = fixed([Span(file, 0, len(data))])
        parts.append(
            StoredPart(b"part", len(data), content, header=outcome.header, shape=outcome.shape)
        )
    return b"".join(
        piece
        if isinstance(piece, bytes)
        else b"".join(stored[file][start : start + length] for file, start, length in piece())
        for piece in merge(parts)
    )


def require_the_same_rows(bench, table, size, **keys):
    header, *rows = table.rows
    try:
        inputs = bench.inputs(table.data, "csv", size, **keys)
        split = [result for given in inputs if not (result := run(bench, given))[0].skipped]
        assert table.parse(merged(split)) == table.rows
        parts = [table.parse(data) for _, (data, *_) in split]
        assert [row for part in parts for row in part[1:]] == rows

        results = [run(bench, given, buckets=BUCKETS, key=["town"]) for given in inputs]
        named = [("a result", outcome) for outcome, _ in results if not outcome.skipped]
        top, shape = one_header([(n, each.header) for n, each in named]), one_layout(named)
        fields = {"is_bucket": True, "header": top, "dialect": shape.dialect, "key": shape.key}
        buckets = [b"".join(lanes[bucket] for _, lanes in results) for bucket in range(BUCKETS)]
        shuffled = merged(run(bench, bench.input(data, "csv", **fields)) for data in buckets)
    except (BadRecords, JobFailure) as refusal:
        raise Refused(str(refusal)) from None
    first, *found = table.parse(shuffled)
    assert (first, sorted(found)) == (header, sorted(rows))
    groups = [key for key, _ in itertools.groupby(row[0] for row in found)]
    return len(groups) == len(set(groups))


@given(tables(any_dialects, awkward_cells), sizes)
def test_any_table_keeps_its_rows_or_is_refused_with_a_key_to_set(bench, table, size):
    try:
        require_the_same_rows(bench, table, size)
    except Refused as refusal:
        keys = ("quoting", "separator", "skip_lines", "header_rows", "`key`")
        assert any(key in str(refusal) for key in keys)


@given(tables(any_dialects, awkward_cells), sizes)
def test_any_table_is_read_once_the_keys_describe_it(bench, table, size):
    quoting = {'"': ("double", "backslash"), "'": ("single", "single-backslash")}
    assert require_the_same_rows(
        bench,
        table,
        size,
        separator=table.dialect["delimiter"],
        quoting=quoting[table.dialect["quotechar"]][bool(table.dialect["escapechar"])],
        skip_lines=0,
        header_rows=1,
    )


@given(tables(usual_dialects, ordinary_cells), sizes)
def test_an_ordinary_table_is_not_refused(bench, table, size):
    assume(len(table.rows[0]) > 1)
    assert require_the_same_rows(bench, table, size)


def test_keys_in_two_encodings_are_refused_until_encoding_is_set(bench):
    def shuffle(**keys):
        files = ["town,n\nTromsø,1\n".encode(each) for each in ("utf-8", "latin-1")]
        inputs = [given for data in files for given in bench.inputs(data, "csv", 100, **keys)]
        results = [run(bench, given, buckets=BUCKETS, key=["town"]) for given in inputs]
        one_layout([("a result", outcome) for outcome, _ in results])
        return [buckets for _, buckets in results]

    with pytest.raises(JobFailure, match="set `encoding`"):
        shuffle()
    one, other = shuffle(encoding="latin-1")
    assert one == other
