import csv
import io
import os
import stat
import struct

import pytest

from tests.support.jobs import Gate, read_files, write_files

TABLE = "id,text\n" + "".join(f'{n},"id,text\n{"x" * (n % 7)}"\n' for n in range(40))
HALVES = """
def halves(segment, out):
    for line in segment:
        out.write(line[:1])
        out.write(line[1:-1])

def show(segment, out):
    for record in segment:
        out.write(b"<%s>\\n" % record)
"""


def rows(text):
    return list(csv.reader(io.StringIO(text.decode())))


def test_whole_files_keep_their_paths_and_missing_parents_are_made(jobs):
    jobs.given({"x/a.txt": "1", "y/a.txt": "2"})
    command = 'cat; mkdir "$SPHERE_OUTDIR/plots"; echo p > "$SPHERE_OUTDIR/plots/p.png"'
    jobs.run(input="in/*/*.txt", output="new/deep/out", command=command)
    assert read_files(jobs.folder / "new/deep/out") == {
        "x/a.txt.out": b"1",
        "x/a.txt.out.d/plots/p.png": b"p\n",
        "y/a.txt.out": b"2",
        "y/a.txt.out.d/plots/p.png": b"p\n",
    }
    assert list(jobs.output(input=["in/x", "in/y"], command="cat")) == [
        "x/a.txt.out",
        "y/a.txt.out",
    ]
    assert "no place for $SPHERE_OUTDIR" in jobs.failure(command=command, merge=True)


def test_an_existing_output_is_refused_unless_a_job_made_it_and_overwrite_is_set(jobs):
    jobs.given({"a": "1"})
    jobs.run(command="cat")
    assert "overwrite = true" in jobs.failure(command="cat")
    assert "status 3" in jobs.failure(command="echo new; exit 3", overwrite=True)
    assert read_files(jobs.out) == {"a.out": b"1"}
    jobs.run(command="echo new", overwrite=True, merge=True)
    assert jobs.out.read_text() == "new\n"


def test_overwrite_never_replaces_someones_data(jobs):
    jobs.given({"a": "1"})
    write_files(jobs.out, {"thesis.tex": "mine"})
    assert "not an earlier job's output" in jobs.failure(command="cat", overwrite=True)
    assert read_files(jobs.out) == {"thesis.tex": b"mine"}


def test_data_that_appears_at_the_output_while_the_job_runs_is_kept(jobs):
    jobs.given({"a": "1"})
    gate = Gate(jobs.cluster)
    job = jobs.submit(command=gate.command, overwrite=True)
    gate.reached()
    assert not jobs.out.exists()
    jobs.out.write_text("mine")
    gate.open_until(job.path("failed").exists)
    assert jobs.out.read_text() == "mine"


def test_the_output_may_not_overlap_the_input(jobs):
    jobs.given({"a.log": "1"})
    jobs.run(command="cat")
    (jobs.folder / "alias").symlink_to("in")
    (jobs.folder / "link").symlink_to("out/a.log.out")
    for input, output in [
        ("in", "in"),
        ("in", "alias/new/out"),
        ("in/*.log", "in/merged.log"),
        ("out/*", "out"),
        ("link", "out"),
    ]:
        assert "overlaps" in jobs.failure(input=input, output=output, command="cat", overwrite=True)
    jobs.run(input="in/*.log", output="in/counts", command="wc -c")


def test_merging_never_runs_two_files_lines_together_and_leaves_binary_data_alone(jobs):
    jobs.given(
        {
            "a.txt": "1\n2",
            "b.txt": "3\n",
            "a.bin": b"\0\1",
            "b.bin": b"\2",
            "a.fix": "ab",
            "b.fix": "cd",
        }
    )
    for records in ("file", "lines"):
        assert (
            jobs.output(input="in/*.txt", records=records, command="cat", merge=True)
            == b"1\n2\n3\n"
        )
    assert jobs.output(input="in/*.bin", command="cat", merge=True) == b"\0\1\2"
    assert jobs.output(input="in/*.fix", records="fixed:2", command="cat", merge=True) == b"abcd"


def test_tiny_csv_segments_each_get_the_header_and_lose_no_row(jobs):
    jobs.given({"t.csv": TABLE})
    parts = [
        rows(part) for part in jobs.output(records="csv", segment_size=50, command="cat").values()
    ]
    header, *expected = rows(TABLE.encode())
    assert len(parts) > 8 and all(part[0] == header for part in parts)
    assert [row for part in parts for row in part[1:]] == expected


def test_a_merged_csv_has_one_header(jobs):
    jobs.given({"a.csv": "n\n" + "".join(f"{n}\n" for n in range(40)), "b.csv": "n\n50"})
    keys = {"records": "csv", "segment_size": 20, "merge": True}
    merged = jobs.output(command="awk 'NR == 1 || $1 % 10 == 0'", **keys)
    assert merged == b"n\n0\n10\n20\n30\n50\n"
    assert "output_header = false" in jobs.failure(command="tail -n +2", **keys)
    assert len(jobs.output(command="tail -n +2", output_header=False, **keys).split()) == 41


def test_records_that_need_an_index_get_one_beside_them_and_reach_the_next_stage(jobs):
    jobs.given({"a": "abc\nde\n", "b": "fghi\n"})
    write_files(jobs.folder, {"lib.py": HALVES})
    halves = {"udf": f"{jobs.folder}/lib.py:halves", "records": "lines"}
    assert jobs.output(**halves) == {
        "part-00000": b"abcde",
        "part-00000.idx": struct.pack("<5q", 0, 1, 3, 4, 5),
        "part-00001": b"fghi",
        "part-00001.idx": struct.pack("<3q", 0, 1, 4),
    }
    shown = jobs.output(stage=[halves, {"udf": f"{jobs.folder}/lib.py:show"}], merge=True)
    assert shown.split() == [b"<a>", b"<bc>", b"<d>", b"<e>", b"<f>", b"<ghi>"]

    jobs.run(output="single", replication=1, **halves)
    holders = [os.getxattr(p, "user.sector.replicas") for p in sorted(jobs.folder.glob("single/*"))]
    assert holders[0::2] == holders[1::2] and len(holders) == 4

    jobs.run(merge=True, **halves)
    index = jobs.folder / "out.idx"
    assert index.read_bytes() == struct.pack("<7q", 0, 1, 3, 4, 5, 6, 9)
    jobs.run(merge=True, overwrite=True, command="cat")
    assert not index.exists()


def test_a_final_shuffle_gives_a_part_for_each_bucket_and_each_key_one_part(jobs):
    jobs.given({str(file): "".join(f"k{n}\t{file}\n" for n in range(20)) for file in range(3)})
    parts = jobs.output(command="cat", buckets=4)
    assert list(parts) == [f"part-0000{number}" for number in range(4)]
    keys = [{line.split()[0] for line in part.splitlines()} for part in parts.values()]
    assert sum(map(len, keys)) == 20 and sum(part.count(b"\n") for part in parts.values()) == 60


@pytest.mark.parametrize("merge", [False, True])
def test_the_output_is_on_two_slaves_when_it_appears_unless_one_copy_is_asked_for(jobs, merge):
    jobs.given({"a": "1"})
    for name, keys, copies in [("usual", {}, (2, 3)), ("single", {"replication": 1}, (1,))]:
        jobs.run(output=name, command="cat", merge=merge, **keys)
        path = jobs.folder / name if merge else jobs.folder / name / "a.out"
        assert len(os.getxattr(path, "user.sector.replicas").splitlines()) in copies
        assert int(os.getxattr(path, "user.sector.replication")) == copies[-1]


def test_a_private_umask_gives_a_private_output(jobs):
    jobs.given({"a": "1"})
    before = os.umask(0o077)
    try:
        jobs.run(command="cat")
    finally:
        os.umask(before)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (jobs.out, jobs.out / "a.out")]
    assert modes == [0o700, 0o600]


def test_overwrite_opens_the_output_to_nobody_new(jobs):
    jobs.given({"a": "1"})
    jobs.run(command="cat")
    jobs.out.chmod(0o750)
    jobs.run(command="cat", overwrite=True)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (jobs.out, jobs.out / "a.out")]
    assert modes == [0o750, 0o640]


def test_parts_are_numbered_if_an_inputs_name_has_no_room_for_the_suffix(jobs):
    jobs.given({"a": "1", "n" * 252: "2"})
    assert jobs.output(command="cat") == {"part-00000": b"1", "part-00001": b"2"}


def test_equal_counts_are_not_merged_away_as_a_header(jobs):
    jobs.given({"a.csv": "n\n1\n", "b.csv": "n\n2\n"})
    assert "output_header = false" in jobs.failure(records="csv", command="wc -l", merge=True)
    assert jobs.output(records="csv", command="head -1", merge=True) == b"n\n"


def test_a_shuffled_csv_keeps_its_rows_whole_and_its_header_once(jobs):
    jobs.given({"t.csv": TABLE})
    first = {"records": "csv", "segment_size": 250, "buckets": 3}
    stages = [{**first, "command": "cat", "key": "id"}, {"command": "cat"}]
    header, *found = rows(jobs.output(stage=stages, merge=True))
    assert [header, *sorted(found, key=lambda row: int(row[0]))] == rows(TABLE.encode())
    keyed = jobs.output(command=r"grep -o '^[0-9]\+'", merge=True, **first)
    assert sorted(map(int, keyed.split())) == list(range(40))
