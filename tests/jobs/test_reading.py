"""Packed files, text and tables, through whole jobs."""

import gzip
import io
import itertools

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.jobs import write_files

FARES = "fare;town\n" + "".join(f'{n};"{("Oslo", "A; B", "Alta")[n % 3]}"\n' for n in range(30))
UDFS = """
def rows_alone(segment, out):
    return list(segment.rows())

def count(segment, out):
    return f"{len(list(segment.rows()))}\\n"

def totals(segment, out):
    for town, rows in segment.by_key():
        out.write(b"%b=%d\\n" % (town, sum(int(row.split(b";")[0]) for row in rows)))
"""


def test_a_mix_of_plain_and_compressed_files_needs_records(jobs):
    jobs.given({"a.log": "WARN 1\n", "a.log.1": gzip.compress(b"WARN 2\n" * 500)})
    keys = {"command": "awk '/WARN/'", "merge": True}
    reason = jobs.failure(**keys)
    assert all(part in reason for part in ("a.log.1", 'records = "lines"', 'records = "file"'))
    assert jobs.output(records="lines", segment_size=8, **keys).count(b"WARN") == 501


def test_a_text_filter_is_not_given_compressed_bytes_unasked(jobs):
    jobs.given({"a.log.gz": gzip.compress(b"WARN 1\n")})
    for keys in ({}, {"records": "all"}):
        assert "`zcat |`" in jobs.failure(command="awk '/WARN/'", **keys)
    assert jobs.output(command="zcat | awk '/WARN/'", merge=True) == b"WARN 1\n"


def test_large_files_that_are_not_plain_are_read_whole(jobs):
    text = "".join(f"blå {n}\n" for n in range(20))
    saved = [text.encode("utf-16"), text.encode("utf-8-sig"), text.replace("\n", "\r")]
    jobs.given(dict(zip("abc", saved, strict=True)))
    assert "UTF-16" in jobs.failure(command="cat", input="in/a")
    assert "end with CR" in jobs.failure(command="cat", input="in/c")
    merged = jobs.output(command="cat", records="lines", segment_size=64, merge=True)
    assert merged.decode() == 3 * text


def test_a_table_is_shuffled_and_sorted_by_its_key(jobs):
    jobs.given({"t.csv": "Fares\n\n" + FARES})
    write_files(jobs.folder, {"lib.py": UDFS})
    first = {"records": "csv", "segment_size": 120, "buckets": 2, "command": "cat"}
    assert "set `key`" in jobs.failure(**first)
    header, *rows = jobs.output(**first, key="Town", merge=True).decode().splitlines()
    assert sorted([header, *rows]) == sorted(FARES.splitlines())
    assert len(list(itertools.groupby(row.partition(";")[2] for row in rows))) == 3
    stages = [{**first, "command": "tail -n +2", "key": 2}, {"udf": f"{jobs.folder}/lib.py:totals"}]
    totals = jobs.output(stage=stages, merge=True).splitlines()
    assert sorted(totals) == [b"A; B=145", b"Alta=155", b"Oslo=135"]


def test_a_key_by_name_is_refused_where_a_program_has_moved_its_column(jobs):
    jobs.given({"t.csv": "id,town\n" + "".join(f"{n},town {n % 3}\n" for n in range(300))})
    keys = {"records": "csv", "buckets": 2, "merge": True}
    swap = """awk -F, 'NR > 1 {print $2 "," $1}'"""
    assert "give `key` as a number" in jobs.failure(command=swap, key="town", **keys)
    swapped = jobs.output(command=swap, key=1, **keys).splitlines()
    assert len(list(itertools.groupby(row.partition(b",")[0] for row in swapped))) == 3
    assert jobs.output(command="tail -n 50", key="id", **keys).count(b"\n") == 50


def test_no_row_is_lost_for_being_first_in_a_result(jobs):
    jobs.given({"t.csv": "id,colour\n" + "".join(f"{n},yellow\n" for n in range(30))})
    write_files(jobs.folder, {"lib.py": UDFS})
    first = {"records": "csv", "segment_size": 120}
    colours = {**first, "command": "tail -n +2 | cut -d, -f2"}
    count = {"udf": f"{jobs.folder}/lib.py:count", "output_header": False}
    assert "output_header = false" in jobs.failure(**colours, merge=True)
    assert "output_header = true or false" in jobs.failure(stage=[colours, count])
    stages = [{**first, "udf": f"{jobs.folder}/lib.py:rows_alone"}, count]
    assert sum(map(int, jobs.output(stage=stages, merge=True).split())) == 30
    assert jobs.output(**first, command="cut -d, -f2", merge=True) == b"colour\n" + b"yellow\n" * 30


def test_a_merge_gives_a_valid_file_or_is_refused(jobs):
    pq.write_table(pa.table({"n": [1]}), parquet := io.BytesIO())
    bam = gzip.compress(b"BAM\1" + bytes(8))
    pairs = {
        "parquet": [parquet.getvalue()] * 2,
        "bam": [bam] * 2,
        "gz": [gzip.compress(b"a\n")] * 2,
        "txt": [b"caf\xe9 one", b"\xef\xbb\xbftwo\n"],
    }
    jobs.given({f"{n}.{end}": data for end, pair in pairs.items() for n, data in enumerate(pair)})
    keys = {"command": "cat", "merge": True}
    assert "(Parquet)" in jobs.failure(input="in/*.parquet", **keys)
    assert "(BAM)" in jobs.failure(input="in/*.bam", **keys)
    assert jobs.output(input="in/0.bam", **keys) == bam
    assert gzip.decompress(jobs.output(input="in/*.gz", **keys)) == b"a\na\n"
    assert jobs.output(input="in/*.txt", **keys) == b"caf\xe9 one\ntwo\n"
