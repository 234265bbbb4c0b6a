import gzip

import pytest

from sphered.records.keys import bucket_of
from sphered.runner import command
from sphered.runner.task_io import WINDOW, Lane


def test_no_match_suggests_ok_exit_which_then_allows_it(bench):
    assert "ok_exit = [0, 1]" in bench.command("grep z", bench.input(b"a\n")).failure
    assert bench.output(bench.command("grep z", bench.input(b"a\n"), ok_exit=(0, 1))) == b""


def test_a_signal_is_named(bench):
    assert "SIGSEGV" in bench.command("kill -SEGV $$", bench.input(b"")).failure


def test_a_name_stays_text_and_the_input_is_a_file(bench):
    name = b"/data/$(echo x) 'q'\n\xff.txt"
    text = 'printf %s "$SPHERE_NAME|${SPHERE_INPUT##*/}|"; stat -c %s,%F "$SPHERE_INPUT"; tac'
    outcome = bench.command(text, bench.input(b"a\nb", name=name))
    assert bench.output(outcome) == name + b"|" + name[6:] + b"|4,regular file\nb\na\n"


def test_a_shorter_segment_shows_nothing_of_the_one_before(bench):
    bench.command('echo more >> "$SPHERE_INPUT"', bench.input(b"long line\n"))
    assert bench.output(bench.command("cat", bench.input(b"s\n"))) == b"s\n"


def test_a_companion_is_a_file(bench):
    second = bench.input(b"2\n", "file", b"/r2.fq")
    text = 'basename "$SPHERE_WITH"; paste - "$SPHERE_WITH"'
    outcome = bench.command(text, bench.input(b"1\n", "file"), companions=[second])
    assert bench.output(outcome) == b"r2.fq\n1\t2\n"


def test_all_inputs_are_a_folder_and_their_lines_stay_apart(bench):
    inputs = [bench.input(b"1", "all", b"/d/a/x"), bench.input(b"2\n", "all", b"/d/b/x")]
    outcome = bench.command('cat; cd "$SPHERE_INPUT"; grep . */x', *inputs, folder=b"/d")
    assert bench.output(outcome) == b"1\n2\na/x:1\nb/x:2\n"


def test_files_left_in_the_outdir_are_taken_with_their_modes(bench):
    text = 'cd "$SPHERE_OUTDIR"; mkdir d; tee >(sleep 0.2; cat > d/late) > a; chmod 750 a'
    outcome = bench.command(f"umask 022; {text}", bench.input(b"x\n"))
    assert outcome.files == [(b"a", 0o750), (b"d/late", 0o644)]
    assert [bench.output(outcome, number, Lane.FILE) for number in (0, 1)] == [b"x\n", b"x\n"]


@pytest.mark.parametrize("make", ["ln -s /etc/passwd", "mkfifo"])
def test_links_and_special_files_in_the_outdir_are_refused(bench, make):
    outcome = bench.command(f'{make} "$SPHERE_OUTDIR/x"', bench.input(b""))
    assert "'x' in $SPHERE_OUTDIR" in outcome.failure


def test_a_process_that_may_still_write_to_the_outdir_fails_the_segment(bench, monkeypatch):
    monkeypatch.setattr(command, "SECONDS_FOR_STRAGGLERS", 0.1)
    outcome = bench.command('exec 3> "$SPHERE_OUTDIR/x"; sleep 100 >&3 &', bench.input(b""))
    assert "`wait`" in outcome.failure


def test_a_large_segment_streams_through(bench, monkeypatch):
    monkeypatch.setattr(command, "LARGEST_FILE_INPUT", 1000)
    data = (b"x" * 999 + b"\n") * 25_000
    assert bench.output(bench.command("test -p /dev/stdin && cat", bench.input(data))) == data
    assert bench.largest_read <= WINDOW
    assert bench.output(bench.command("head -c 1", bench.input(data))) == b"x"
    (bench.files / "size.sh").write_text('stat -c %s "$SPHERE_INPUT"')
    assert bench.output(bench.command("sh size.sh", bench.input(data))) == b"25000000\n"


def test_a_truncated_input_fails_though_the_command_is_content(bench):
    packed = gzip.compress(b"".join(b"%d\n" % number for number in range(9999)))
    outcome = bench.command("wc -l", bench.input(packed[:-20], name=b"/a.gz"))
    assert "'/a.gz' is truncated" in outcome.failure


def test_lines_go_to_buckets_by_key(bench):
    outcome = bench.command(r"printf 'a\t1\nb\na\t2\nc\t3'", bench.input(b""), buckets=5)
    expected = [b""] * 5
    for key, line in [("a", b"a\t1\n"), ("b", b"b\n"), ("a", b"a\t2\n"), ("c", b"c\t3\n")]:
        expected[bucket_of(key, 5)] += line
    assert [bench.output(outcome, bucket) for bucket in range(5)] == expected


def test_a_bucket_arrives_sorted_by_key_after_its_header(bench):
    bucket = bench.input(b"b\t2\na b\t0\na\t9\nb\t1\n", "csv", is_bucket=True, header=b"k\tv\n")
    assert bench.output(bench.command("cat", bucket)) == b"k\tv\na\t9\na b\t0\nb\t2\nb\t1\n"


def test_the_header_of_the_output_is_told_and_goes_to_no_bucket(bench):
    table = b'a,"b\nc"\n1,2\n'
    outcome = bench.command("cat", bench.input(table, "csv"), output_header=True)
    assert (outcome.header, bench.output(outcome)) == (b'a,"b\nc"\n', table)
    outcome = bench.command("cat", bench.input(b"a,b\n1,2\n", "csv"), output_header=True, buckets=1)
    assert (outcome.header, bench.output(outcome)) == (b"a,b\n", b"1,2\n")


def test_only_text_is_said_to_lack_its_newline(bench):
    programs = ["printf a", "echo a", "true", "echo a | gzip"]
    assert [bench.command(text, bench.input(b"")).open_line for text in programs] == [1, 0, 0, 0]
