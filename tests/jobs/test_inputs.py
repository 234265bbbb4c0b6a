import gzip
import os
import struct

import pytest

from tests.support.jobs import Gate, read_files, write_files

TREE = ["b.log", "a.log", "a.txt", ".hidden.log", "sub/c.log", "sub/deep/d.log", ".git/e.log"]


def names_read(jobs, pattern):
    listed = jobs.output(input=pattern, command='echo "$SPHERE_NAME"', merge=True)
    return [name.removeprefix(f"{jobs.folder}/in/") for name in listed.decode().splitlines()]


def test_folders_and_globs_give_files_in_sorted_order_without_dot_files(jobs):
    jobs.given(dict.fromkeys(TREE, "x"))
    for pattern, expected in [
        ("in", ["a.log", "a.txt", "b.log", "sub/c.log", "sub/deep/d.log"]),
        ("in/**/*.log", ["a.log", "b.log", "sub/c.log", "sub/deep/d.log"]),
        ("in/s*/*/?.log", ["sub/deep/d.log"]),
        ("in/.*.log", [".hidden.log"]),
        ("in/{a,sub,.hidden}{,.log}", [".hidden.log", "a.log", "sub/c.log", "sub/deep/d.log"]),
        ("in/*/", ["sub/c.log", "sub/deep/d.log"]),
        (["in/b.log", "in/[ab].log"], ["a.log", "b.log"]),
    ]:
        assert names_read(jobs, pattern) == expected


def test_names_are_never_taken_for_patterns_or_shell_text(jobs):
    odd = os.fsdecode(b"$(exit 1) '\xff\n.txt")
    jobs.given({"data[1].txt": "1", "data1.txt": "2", odd: "3"})
    assert jobs.output(input="in/data[1].txt", command="cat") == {"data[1].txt.out": b"1"}
    assert jobs.output(input="in/$*", command="cat") == {f"{odd}.out": b"3"}


def test_symlinks_are_followed_and_each_folder_is_read_once(jobs):
    jobs.given({"real/a": "a"})
    write_files(jobs.folder, {"elsewhere/b": "b"})
    (jobs.folder / "in/latest").symlink_to("real")
    (jobs.folder / "in/real/up").symlink_to("..")
    (jobs.folder / "in/far").symlink_to(jobs.folder / "elsewhere")
    (jobs.folder / "in/link").symlink_to("../elsewhere/b")
    os.mkfifo(jobs.folder / "in/pipe")
    assert names_read(jobs, "in") == ["far/b", "link", "real/a"]
    (jobs.folder / "in/broken").symlink_to("nothing")
    assert "in/broken" in jobs.failure(command="cat")


def test_paths_may_be_relative_to_the_root_or_go_through_another_mount(jobs, second_mount):
    jobs.given({"a": "1"})
    name = jobs.folder.name
    (second_mount / ".jobs" / f"{name}.json").write_text(
        f'{{"input": "{second_mount}/{name}/in", "output": "{name}/out", "command": "cat"}}'
    )
    jobs.cluster.sphere("wait", second_mount / ".jobs" / f"{name}.json")
    assert read_files(jobs.out) == {"a.out": b"1"}


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"input": "nothing"}, "/nothing' matches no file"),
        ({"input": ["in", "in/*.csv"]}, "*.csv' matches no file"),
        ({"input": "/no-such-mount/data"}, "is outside Sector"),
        ({"input": "in/" + "{a,b}" * 40}, "braces stand for over"),
        ({"records": "fixed:4"}, "not a whole number of 4-byte records"),
        ({"records": "index"}, "has no index: make one with `sphere index`"),
        ({"files": "missing.py"}, "missing.py' matches no file"),
        ({"input": "in/*", "with_": "in/a"}, "has no companion"),
    ],
)
def test_bad_input_fails_by_name(jobs, keys, cause):
    jobs.given({"a": "123456"})
    assert cause in jobs.failure(command="cat", **keys)


def test_a_job_reads_its_input_as_it_was_at_the_start(jobs):
    jobs.given({str(number): f"old {number}\n" for number in range(12)})
    gate = Gate(jobs.cluster)
    job = jobs.submit(command=f"{gate.command}; cat", merge=True, input="in/?")
    gate.reached()
    for number in range(0, 10, 2):
        (jobs.folder / "in" / str(number)).write_text("new\n")
        (jobs.folder / "in" / str(number + 1)).unlink()
    gate.open_for(job)
    assert jobs.out.read_text() == "".join(f"old {number}\n" for number in range(10))


def test_companions_are_paired_by_what_the_star_matched(jobs):
    jobs.given({"s1_R1.fq": "a", "s1_R2.fq": "b", "s10_R1.fq": "c", "s10_R2.fq": "d"})
    for stem in ("in/*", "in/{s1,s10}"):
        keys = {"input": f"{stem}_R1.fq", "with_": f"{stem}_R2.fq"}
        parts = jobs.output(command='cat - "$SPHERE_WITH"', **keys)
        assert parts == {"s1_R1.fq.out": b"ab", "s10_R1.fq.out": b"cd"}


def test_files_stand_in_the_working_directory_with_their_modes(jobs):
    jobs.given({"a": "1\n"})
    script = "#!/bin/sh\ncat - ref/genome ref/genome.idx\n"
    write_files(jobs.folder, {"bin/go.sh": script, "ref/genome": "2\n", "ref/genome.idx": "3\n"})
    (jobs.folder / "bin/go.sh").chmod(0o755)
    assert jobs.output(files=["bin/*.sh", "ref"], command="./go.sh", merge=True) == b"1\n2\n3\n"
    write_files(jobs.folder, {"ref/genome": "changed\n", "other/genome": ""})
    assert jobs.output(files="ref/genome", command="cat genome", merge=True) == b"changed\n"
    assert "would both be" in jobs.failure(files=["ref/*", "other/*"], command="cat")


def test_an_index_beside_a_file_gives_its_records_and_is_not_itself_input(jobs):
    jobs.given({"a": "onetwothree", "a.idx": struct.pack("<4q", 0, 3, 6, 11)})
    parts = jobs.output(command="cat", segment_size=1)
    assert parts == {"part-00000": b"one", "part-00001": b"two", "part-00002": b"three"}


def test_all_gives_one_task_the_input_as_a_folder(jobs):
    jobs.given({"a": "1", "sub/b": "2"})
    parts = jobs.output(records="all", command='cd "$SPHERE_INPUT" && grep -r "" | sort')
    assert parts == {"part-00000": b"a:1\nsub/b:2\n"}


def test_records_of_four_lines_are_never_cut(jobs):
    reads = "".join(f"@read{n}\n{'ACGT' * (n % 5)}\n+\n@@@\n" for n in range(30))
    jobs.given({"a.fq": reads})
    parts = jobs.output(records="lines:4", segment_size=100, command="cat").values()
    assert b"".join(parts).decode() == reads
    assert len(parts) > 5 and all(part.startswith(b"@read") for part in parts)


def test_a_later_stage_cuts_an_earlier_ones_text_only_if_it_gives_records(jobs):
    jobs.given({"a.fq": "@read\nACGT\n+\n@@@@\n"})
    first = {"records": "lines:4", "command": "cat - $SPHERE_INPUT $SPHERE_INPUT"}
    for records, expected in [({}, b"12\n"), ({"records": "lines:4"}, b"4\n4\n4\n")]:
        stages = [first, {"command": "wc -l", **records}]
        assert jobs.output(stage=stages, segment_size=18, merge=True) == expected


def test_a_gzip_file_gives_every_line_once_and_the_status_says_why_it_was_not_cut(jobs):
    lines = "".join(f"line {number}\n" for number in range(2000)).encode()
    jobs.given({"a.gz": gzip.compress(lines)})
    job = jobs.run(records="lines", segment_size=100, command="cat", merge=True)
    (stage,) = job.status()["stages"]
    assert jobs.out.read_bytes() == lines
    assert stage["segments"] == 1 and "since it is compressed" in stage["notes"][0]


@pytest.mark.parametrize(
    "keys", [{"command": "zcat | wc -l"}, {"command": "wc", "records": "lines"}]
)
def test_a_truncated_gzip_file_fails_the_job_by_name(jobs, keys):
    jobs.given({"cut.gz": gzip.compress(os.urandom(5000))[:2000]})
    assert "cut.gz" in jobs.failure(**keys)


def test_empty_files_give_an_empty_output(jobs):
    jobs.given({"a": ""})
    assert jobs.output(records="lines", command="cat") == {}
    assert jobs.output(records="lines", command="cat", merge=True) == b""
    assert jobs.output(command="wc -c") == {"a.out": b"0\n"}


def test_a_companion_with_no_input_of_its_own_fails_the_job(jobs):
    jobs.given(dict.fromkeys(["a_R1.fq", "a_R2.fq", "b_R2.fq"], "x"))
    reason = jobs.failure(input="in/*_R1.fq", with_="in/*_R2.fq", command="cat")
    assert "b_R2.fq' matches with" in reason and "no input of its own" in reason


def test_a_bare_companion_glob_is_looked_for_beside_each_input(jobs):
    jobs.given({f"{lane}/s_R{n}.fq": f"{lane}{n}" for lane in "ab" for n in (1, 2)})
    spec = jobs.spec(input=["in/a/*_R1.fq", "in/b/*_R1.fq"], command='cat - "$SPHERE_WITH"')
    assert jobs.cluster.submit(jobs.folder.name, spec | {"with": "*_R2.fq"}).wait()
    assert read_files(jobs.out) == {"a/s_R1.fq.out": b"a1a2", "b/s_R1.fq.out": b"b1b2"}
