import shutil
import sysconfig
from pathlib import Path

from tests.support.jobs import Gate, read_files, stage_status
from tests.support.waiting import wait_for

WORDS = "tr -cs 'A-Za-z0-9_' '\\n' | sed '/^$/d'"


def test_a_two_stage_word_count_of_the_standard_library_equals_coreutils(jobs):
    library = Path(sysconfig.get_path("stdlib"))
    (jobs.folder / "in").mkdir()
    for source in library.glob("*.py"):
        shutil.copyfile(source, jobs.folder / "in" / source.name)
    stages = [{"command": f"export LC_ALL=C; {WORDS}", "buckets": 4}, {"command": "uniq -c"}]
    counted = jobs.output(input="in/*.py", stage=stages, merge=True)
    script = f"export LC_ALL=C; awk 1 *.py | {WORDS} | sort | uniq -c"
    expected = jobs.cluster.shell(script, cwd=library).stdout.splitlines()
    assert len(expected) > 10_000
    assert sorted(counted.decode().splitlines()) == sorted(expected)


def test_a_failing_command_shows_its_complaint_and_is_not_tried_again(jobs):
    jobs.given({"a": "1\n2\nbad\n"})
    command = "if grep bad; then echo 'no good' >&2; exit 3; fi"
    job = jobs.submit(records="lines", segment_size=4, command=command)
    assert not job.wait()
    reason, stage = job.read("failed"), stage_status(job)
    assert all(word in reason for word in ("in/a'", "bytes 4", "status 3", "no good"))
    assert "Traceback" not in reason and not jobs.out.exists()
    assert (stage["failed"], stage["retries"]) == (1, 0)


def test_grep_finding_nothing_suggests_ok_exit(jobs):
    jobs.given({"a": "hay\n", "b": "needle\n"})
    assert "ok_exit = [0, 1]" in jobs.failure(command="grep needle")
    assert jobs.output(command="grep needle", ok_exit=[0, 1], merge=True) == b"needle\n"


def test_head_may_leave_its_input_unread_and_standard_error_reaches_the_log(jobs):
    jobs.given({"a": "line\n" * 500_000})
    job = jobs.run(command="cat | head -1; echo careful >&2")
    assert read_files(jobs.out) == {"a.out": b"line\n"}
    assert "careful" in job.read("log")


def test_500_files_with_three_corrupt_give_497_results_and_three_skipped(jobs):
    names = [f"night-{number // 25}/ccd/image-{number % 25}.pgm" for number in range(500)]
    corrupt = names[7::200]
    jobs.given({name: "junk\n" if name in corrupt else f"P2 {name}\n" for name in names})
    convert = 'read kind name; [ "$kind" = P2 ] || { echo not an image >&2; exit 2; }; echo $name'
    job = jobs.run(command=convert, max_failures=5)
    results = {f"{name}.out": f"{name}\n".encode() for name in names if name not in corrupt}
    assert read_files(jobs.out) == results and len(results) == 497
    skipped = job.read("skipped").splitlines()
    assert len(skipped) == 3
    assert all(any(name in line and "not an image" in line for line in skipped) for name in corrupt)
    assert "max_failures = 2" in jobs.failure(
        input=[f"in/{name}" for name in corrupt], output="other", command=convert, max_failures=2
    )


def test_a_segment_past_its_timeout_fails(jobs):
    jobs.given({"a": "1"})
    assert "timeout" in jobs.failure(command="sleep 100", timeout=0.2)


def test_a_slow_first_attempt_is_overtaken_by_a_duplicate_and_then_killed(jobs):
    jobs.given({"a": "a\n", "b": "b\n"})
    gate = Gate(jobs.cluster)
    job = jobs.submit(command=f"case $SPHERE_NAME in */b) {gate.command};; esac; cat", merge=True)
    _, first = min(gate.reached(), key=lambda held: held[1].create_time())
    gate.open_for(job, but=[first])
    assert jobs.out.read_text() == "a\nb\n"
    assert stage_status(job)["attempts"] >= 3
    wait_for(lambda: not gate.held(), "the slow attempt to be killed")
