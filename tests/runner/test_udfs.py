import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

import sphered.udf
from sphered.model.protocol import MakeIndex
from sphered.records.keys import bucket_of
from sphered.runner import shuffle
from sphered.runner.task_io import Lane
from sphered.udf import per_file, per_group, per_record
from tests.support.runner import BOX, source_of

INCLUDE = Path(sphered.udf.__file__).parent


def keep_long(segment, out, minimum):
    for record in segment:
        if len(record) >= minimum:
            out.write(record)


def compile_c(bench, name, source):
    text = f'#include "sphere.h"\n{source}'
    flags = ["-Wall", "-Werror", "-shared", "-fPIC", f"-I{INCLUDE}", "-xc", "-"]
    subprocess.run(["gcc", *flags, "-o", bench.files / name], input=text.encode(), check=True)


def test_a_udf_gets_records_and_params(bench):
    outcome = bench.udf(keep_long, bench.input(b"a\nlong\nlonger"), params={"minimum": 3})
    assert bench.output(outcome) == b"long\nlonger\n"
    assert (outcome.shape.records, outcome.shape.text) == (2, True)


def test_a_udf_may_take_a_record_a_group_or_a_file(bench):
    @per_record
    def upper(record, out):
        return record.upper()

    @per_group(2)
    def count(records, out, mark):
        yield f"{len(records)}{mark}"

    @per_file
    def describe(path, out):
        out.write(f"{path.name} {path.stat().st_size}")

    script = f"from sphered.udf import *\n{source_of(upper, count, describe)}"
    (bench.files / "mine.py").write_text(script)
    given = bench.input(b"a\nb\nc\n")
    assert bench.output(bench.udf("mine.py:upper", given)) == b"A\nB\nC\n"
    assert bench.output(bench.udf("mine.py:count", given, params={"mark": "!"})) == b"2!1!"
    assert bench.output(bench.udf("mine.py:describe", given)) == b"in 6"


@pytest.mark.parametrize(
    ("start", "returned", "expected"),
    [
        ("def", "map(bytes.upper, segment)", b"A\nB\n"),
        ("def", "segment.data[2:]", b"b\n"),
        ("def", "segment.offsets.astype('u1')", b"\0\2\4"),
        ("def", "segment.size", "returned int, which cannot be output"),
        ("def", "segment.offsets.sum()", "returned int64"),
        ("async def", "b'a'", "cannot be `async`"),
    ],
)
@pytest.mark.filterwarnings("ignore:coroutine")
def test_what_a_udf_returns_is_written_or_refused(bench, start, returned, expected):
    (bench.files / "mine.py").write_text(f"{start} udf(segment, out): return {returned}")
    outcome = bench.udf("mine.py:udf", bench.input(b"a\nb\n"))
    if isinstance(expected, bytes):
        assert bench.output(outcome) == expected
    else:
        assert expected in outcome.failure


def test_lines_with_different_keys_do_not_go_to_one_bucket_unnoticed(bench):
    def join(segment, out):
        out.write(b"".join(segment))

    assert "each line by itself" in bench.udf(join, bench.input(b"a\nb\n"), buckets=2).failure
    for data, records in [(b"a\t1\na\t2\n", "lines"), (b"a\nb\n", "lines:2"), (b"\0\nb\n", "file")]:
        assert bench.output(bench.udf(join, bench.input(data, records), buckets=1)) == data


@pytest.mark.parametrize("size", [0, 1000, 3 * BOX])
def test_data_is_one_read_only_buffer_at_any_size(bench, size):
    def copy(segment, out):
        assert segment.data.readonly
        out.write(segment.data)
        out.result(str(len(segment.data)))

    data = np.random.default_rng(1).bytes(size)
    outcome = bench.udf(copy, bench.input(data, "file"))
    assert (bench.output(outcome) == data, outcome.value) == (True, b"%d" % size)


@pytest.mark.parametrize("count", [1000, BOX // 4])
def test_a_partitioned_buffer_goes_to_its_buckets(bench, count):
    def scatter(segment, out, count):
        import numpy as np

        numbers = np.frombuffer(out.reserve(8 * count), np.int64)
        numbers[:] = np.arange(count)
        out.write(bytes(10 << 20), 0)  # overflows the outbox, which must spare the reservation
        out.flush()
        out.write_buckets(numbers, np.array([8, 0, 8 * (count - 1)]))

    outcome = bench.udf(scatter, params={"count": count}, buckets=3)
    assert bench.output(outcome, 0) == bytes((10 << 20) + 8)
    assert bench.output(outcome, 1) == b""
    assert bench.output(outcome, 2) == np.arange(1, count).tobytes()


@pytest.mark.parametrize("step", [1000, 70_000])
def test_where_output_is_cut_does_not_depend_on_how_it_was_written(bench, monkeypatch, step):
    def write(segment, out, step):
        for _ in range(21_000_000 // step):
            out.write(memoryview(bytes(step)))

    pushes = []
    monkeypatch.setattr(
        bench.port, "push", lambda chunks: pushes.append([c.length for c in chunks])
    )
    bench.udf(write, params={"step": step})
    assert pushes == [[BOX], [BOX], [21_000_000 - 2 * BOX]]


def test_the_lengths_of_records_become_their_index(bench):
    def write(segment, out):
        out.write(b"abc")
        out.write_records(b"defgh", [0, 5])
        out.write("é")

    outcome = bench.udf(write)
    assert bench.output(outcome) == "abcdefghé".encode()
    lengths = bench.input(bench.output(outcome, 0, Lane.LENGTHS), "file")
    assert bench.output(bench.run(MakeIndex(), lengths)) == struct.pack("<5q", 0, 3, 3, 8, 10)


@pytest.mark.parametrize("batch", [100, 1 << 20])
def test_a_combiner_shrinks_each_bucket(bench, monkeypatch, batch):
    def emit(segment, out, unit, unused):
        for record in segment:
            out.write(b"%b\t%d\n" % (record.strip(), unit))
            out.flush()

    def add(segment, out, unit):
        for key, values in segment.by_key():
            out.write(b"%b\t%d\n" % (key, sum(map(int, values)) // unit))

    monkeypatch.setattr(shuffle, "COMBINED_AT_ONCE", batch)
    fields = {"buckets": 4, "combiner": bench.script(add), "params": {"unit": 5, "unused": 0}}
    outcome = bench.udf(emit, bench.input(b"a\n" * 10), **fields)
    expected = b"a\t2\n" * 5 if batch == 100 else b"a\t10\n"
    assert bench.output(outcome, bucket_of("a", 4)) == expected


def test_an_error_shows_the_udfs_traceback_and_not_ours(bench):
    def broken(segment, out):
        try:
            out.write(b"x", bucket=9)
        except ValueError as error:
            raise KeyError("mine") from error

    failure = bench.udf(broken, buckets=2).failure
    assert 'File "broken.py", line 5, in broken' in failure
    assert "no bucket 9: they are 0 to 1" in failure
    assert failure.endswith("KeyError: 'mine'")
    assert "sphered" not in failure


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("keep_long.py:keep_lon", "did you mean 'keep_long'"),
        ("keep_long.py:keep_long", "missing a required argument: 'minimum'"),
        ("no.such:f", "there is no module 'no.such'"),
        ("typo.py:f", 'File "typo.py", line 1'),
        ("leaves.py:f", "SystemExit: 0"),
        ("text.so:f", "text.so cannot be loaded"),
    ],
)
def test_a_udf_that_cannot_run_says_why(bench, name, cause):
    bench.script(keep_long)
    for file, text in {
        "typo.py": "def f(:",
        "leaves.py": "raise SystemExit(0)",
        "text.so": "",
    }.items():
        (bench.files / file).write_text(text)
    failure = bench.udf(name).failure
    assert cause in failure
    assert "sphered" not in failure


def test_a_script_may_be_named_like_a_standard_module(bench):
    (bench.files / "struct.py").write_text("import struct\nf = lambda s, o: struct.pack('B', 7)")
    assert bench.output(bench.udf("struct.py:f")) == b"\7"


@pytest.mark.parametrize(
    ("data", "records"),
    [(b"a\nbbb\ncc\n", "lines"), (b'a\n"\n"\ncc\n', "csv"), (b"\n\nb\n\nc\n\n", "lines:2")],
)
def test_the_c_example_agrees_with_python(bench, data, records):
    compile_c(bench, "libexample.so", (INCLUDE / "example.c").read_text())
    given, params = bench.input(data, records), {"minimum": 3}
    expected = bench.udf(keep_long, given, params=params)
    assert expected.shape.records == 2
    written = dict(bench.lanes)
    assert bench.udf("libexample.so:keep_long", given, params=params) == expected
    assert bench.lanes == written


def test_a_c_udf_shuffles_more_than_it_holds_and_reports_failures(bench):
    source = """
    SPHERE_UDF(flood) {
        static char record[1000];
        for (int i = 0; i < 30000; i++) {
            memcpy(record, &i, 4);
            if (sphere_write(out, i % 3, record, sizeof record)) return -1;
        }
        return 0;
    }
    SPHERE_UDF(refuse) { return sphere_fail(out, sphere_param(segment, "why", "")); }
    SPHERE_UDF(seven) { return 7; }
    """
    compile_c(bench, "lib.so", source)
    written = np.frombuffer(bench.output(bench.udf("lib.so:flood", buckets=3), 1), np.int32)
    assert written[::250].tolist() == list(range(1, 30000, 3))
    assert "a bucket that the stage does not have" in bench.udf("lib.so:flood", buckets=2).failure
    assert bench.udf("lib.so:refuse", params={"why": [1, True]}).failure.endswith("[1, true]")
    assert bench.udf("lib.so:seven").failure == "lib.so:seven returned 7"
    assert "no function 'eight'" in bench.udf("lib.so:eight").failure
