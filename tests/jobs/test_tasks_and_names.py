"""Jobs with no input, and outputs that are named by `part_name` and `keep`."""

import gzip

from tests.support.jobs import stage_status, write_files


def test_a_sweep_gives_its_values_only_as_variables_and_inside_the_output(jobs):
    odd = "$(echo x); 'a\" b"
    sweep = {"model": ["../../up", odd], "rate": [1, 0.5]}
    command = 'echo "$SPHERE_TASK $model $rate"'
    parts = jobs.output(input=[], sweep=sweep, command=command, part_name="{model}/{rate}.txt")
    assert parts == {
        "..%2F..%2Fup/1.txt": b"0 ../../up 1\n",
        "..%2F..%2Fup/0.5.txt": b"1 ../../up 0.5\n",
        f"{odd}/1.txt": f"2 {odd} 1\n".encode(),
        f"{odd}/0.5.txt": f"3 {odd} 0.5\n".encode(),
    }
    reason = jobs.failure(input=[], sweep={"v": [".."]}, command="echo", part_name="{v}/x")
    assert "not a file inside the output" in reason


def test_a_failed_task_is_named_by_its_values(jobs):
    reason = jobs.failure(input=[], sweep={"n": [5, 6]}, command="[ $n = 5 ]")
    assert "segment 1 (n='6')" in reason


def test_a_tiny_segment_size_gives_one_task_for_each_line(jobs):
    jobs.given({"grid": "rate=1 batch=2\n\nrate=3 batch=4"})
    job = jobs.run(records="lines", segment_size=1, command="echo $SPHERE_TASK $(cat)", merge=True)
    assert jobs.out.read_text() == "0 rate=1 batch=2\n1\n2 rate=3 batch=4\n"
    assert stage_status(job)["segments"] == 3
    assert stage_status(job)["attempts"] - stage_status(job)["duplicates"] == 3


def test_parts_are_named_by_their_inputs_through_stages_and_none_is_empty(jobs):
    jobs.given({"x/s1_R1.fq": "a\n", "y/s2_R1.fq": "skip\n", "y/s3_R1.fq": "c\n"})
    stages = [{"command": "cat"}, {"command": "sed /skip/d"}]
    parts = jobs.output(input="in/*/*_R1.fq", stage=stages, part_name="{2}-{1}-{number}/{name}")
    assert parts == {"s1-x-00000/x/s1_R1.fq": b"a\n", "s3-y-00002/y/s3_R1.fq": b"c\n"}


def test_a_bad_part_name_fails_the_job_before_anything_runs(jobs):
    jobs.given({"a.1": "", "a.2": ""})
    keys = {"input": "in/*.*", "command": "exit 1"}
    assert "parts 0 and 1 the same name, 'a.bam'" in jobs.failure(part_name="{1}.bam", **keys)
    assert "has only {number}, {name}, {1}, {2}" in jobs.failure(part_name="{3}", **keys)


def test_kept_files_appear_directly_in_the_output(jobs):
    write_files(jobs.folder, {"lib.parquet": "attached"})
    command = """echo $SPHERE_TASK > $SPHERE_TASK.parquet; echo scratch > other
        if ((SPHERE_TASK)); then mkdir -p plots/a; touch plots/a/p $SPHERE_OUTDIR/o
        echo said; fi"""
    keep = ["*.{parquet,orc}", "plots"]
    assert jobs.output(input=[], tasks=2, command=command, keep=keep, files="lib.parquet") == {
        "0.parquet": b"0\n",
        "1.parquet": b"1\n",
        "plots/a/p": b"",
        "part-00001": b"said\n",
        "part-00001.d/o": b"",
    }


def test_no_kept_file_is_silently_lost(jobs):
    def failure(command, keep="x*"):
        return jobs.failure(input=[], tasks=2, command=command, keep=keep)

    assert "segment 0 and segment 1 both keep 'x'" in failure("echo > x")
    assert "`keep` matches none of the files" in failure("echo > y; echo done")
    assert "is a link" in failure("ln -s /etc/hostname x")
    assert "clashes" in failure("echo; echo > part-0000$SPHERE_TASK", "part*")


def test_companions_lie_beside_the_input_under_their_own_names(jobs):
    write_files(jobs.folder, {"in/s.bam": "1", "in/s.bam.bai": "2", "other/s.bam": "3"})
    udf = "import os\ndef f(s, out): return ' '.join(sorted(os.listdir(s.path.parent)))"
    write_files(jobs.folder, {"f.py": udf})
    keys = {"input": "in/*.bam", "with_": ["in/*.bam.bai", "other/*.bam"], "merge": True}
    command = 'cat "$SPHERE_INPUT"{,.bai} "$SPHERE_WITH" "$SPHERE_WITH_2"'
    assert jobs.output(command=command, **keys) == b"1223"
    assert jobs.output(udf=f"{jobs.folder}/f.py:f", **keys) == b"s.bam s.bam.bai"


def fastq(count, length):
    return "".join(f"@r{n}\n{'A' * length(n)}\n+\n{'@' * length(n)}\n" for n in range(count))


def test_paired_files_are_cut_in_step_unless_one_is_compressed(jobs):
    first, second = fastq(40, lambda n: 20), fastq(40, lambda n: 1 + n * n % 90)
    jobs.given({"a_1": first, "a_2": second, "b_1": first, "b_2": gzip.compress(second.encode())})
    keys = {"input": "in/*_1", "with_": "in/*_2", "records": "lines:4", "segment_size": 500}
    command = """paste "$SPHERE_INPUT" "$SPHERE_WITH" | awk 'NR % 4 == 1'"""
    parts = jobs.output(command=command, **keys)
    assert len(parts) == 4 + 1
    assert b"".join(parts.values()).decode() == "".join(f"@r{n}\t@r{n}\n" for n in range(40)) * 2
    jobs.given({"a_2": fastq(39, lambda n: 5)})
    assert "a_2' has 39" in jobs.failure(command=command, **keys)
    jobs.given({"a_2": gzip.compress(fastq(38, lambda n: 5).encode())})
    assert "a_2' has 38" in jobs.failure(command=command, **keys)
