import os
import struct
import subprocess

import pytest

FASTA = ">b\nAAAA\n>c\nCCCCCCCC\n>a\nGG\n"
REORDERED = ">a\nGG\n>b\nAAAA\n>c\nCCCCCCCC\n"
FIRST_BYTES = {"command": "head -c 1; echo", "segment_size": 1, "merge": True}


def test_another_programs_index_is_neither_used_nor_read_as_data(jobs):
    indexes = {
        "grib": b"1:0:d=2026010100:TMP:2m\n",
        "empty": b"",
        "big-endian": struct.pack(">3q", 0, 3, 7),
        "zeros": bytes(32),
    }
    jobs.given(dict.fromkeys([*indexes, "linked"], "weather"))
    jobs.given({f"{name}.idx": content for name, content in indexes.items()})
    (jobs.folder / "in/linked.idx").symlink_to("nothing")
    assert jobs.output(command="wc -c", segment_size=1, merge=True) == b"7\n" * 5
    refusal = jobs.cluster.sphere("index", jobs.folder / "in/grib", check=False)
    assert "another program's index" in refusal.stderr
    assert (jobs.folder / "in/grib.idx").read_bytes() == indexes["grib"]


def test_markers_are_passed_over_unless_asked_for_and_other_underscores_are_data(jobs):
    markers = ["_SUCCESS", "_temporary/0/part-0", "_logs/history/h", "part-1._COPYING_"]
    jobs.given(dict.fromkeys(["part-0", "_notes", "sub/_logs/l", *markers], "x"))
    names = {"command": 'echo "${SPHERE_NAME#*/in/}"', "merge": True}
    job = jobs.run(**names)
    assert jobs.out.read_text().split() == ["_notes", "part-0", "sub/_logs/l"]
    assert "passed over 4 markers" in job.read("log")
    assert jobs.output(input="in/**/part-*", **names) == b"part-0\n"
    assert jobs.output(input=["in/_S*", "in/_temporary"], **names).split() == [
        b"_SUCCESS",
        b"_temporary/0/part-0",
    ]


@pytest.mark.parametrize("in_place", [True, False])
def test_an_index_is_refused_once_its_file_has_changed_whatever_its_size_and_time(jobs, in_place):
    jobs.given({"x.fa": FASTA})
    path = jobs.folder / "in/x.fa"
    jobs.cluster.sphere("index", path, "--starts-with", ">")
    before, draft = path.stat(), path if in_place else jobs.folder / "draft"
    draft.write_text(REORDERED)
    os.utime(draft, ns=(before.st_atime_ns, before.st_mtime_ns))
    draft.replace(path)
    assert "x.fa' has changed since" in jobs.failure(**FIRST_BYTES)
    assert "has changed since" in jobs.cluster.sphere("index", "--check", path, check=False).stderr
    assert jobs.output(records="lines", command="cat", merge=True) == REORDERED.encode()


def test_an_index_stays_good_when_it_is_moved_or_copied_with_its_file(jobs):
    jobs.given({"first/x.fa": FASTA})
    jobs.cluster.sphere("index", jobs.folder / "in/first/x.fa", "--starts-with", ">")
    script = """mv first moved; cp -a moved archived; mkdir plain; cp moved/* plain
        chmod 640 moved/x.fa; touch moved/x.fa"""
    subprocess.run(["sh", "-ec", script], cwd=jobs.folder / "in", check=True)
    assert jobs.output(**FIRST_BYTES) == b">\n" * 9


def test_an_index_with_no_stamp_must_be_as_new_as_its_file(jobs):
    jobs.given({"a": "onetwo", "a.idx": struct.pack("<3q", 0, 3, 6)})
    os.utime(jobs.folder / "in/a.idx", (1, 1))
    assert "`touch` it" in jobs.failure(**FIRST_BYTES)
    (jobs.folder / "in/a.idx").touch()
    assert jobs.output(**FIRST_BYTES) == b"o\nt\n"


def test_the_index_of_a_jobs_output_serves_until_the_part_changes(jobs):
    jobs.given({"a": "x"})
    (jobs.folder / "f.py").write_text("def f(segment, out):\n    return [b'a', b'bc']\n")
    jobs.run(udf=f"{jobs.folder}/f.py:f", output="made")
    assert jobs.output(input="made", **FIRST_BYTES) == b"a\nb\n"
    (jobs.folder / "made/a.out").write_text("bca")
    assert "has changed since" in jobs.failure(input="made", **FIRST_BYTES)
