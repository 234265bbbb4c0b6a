"""What a program leaves in its working directory, or holds on to."""

import pytest


def saves_here(segment, out):
    from pathlib import Path

    Path("model.bin").write_bytes(segment.data)


def reserves_ahead(segment, out):
    buffers = []
    for letter in b"abc":
        buffers.append(out.reserve(400_000))
        buffers[-1][:] = bytes([letter]) * 400_000
    for buffer in buffers:
        out.write(buffer)


def test_a_segment_that_gives_nothing_but_leaves_files_fails_and_names_them(bench):
    failure = bench.command("mkdir d; sort -o d/sorted.txt", bench.input(b"a\n")).failure
    assert "'d/sorted.txt'" in failure and "$SPHERE_OUTDIR" in failure
    assert "'model.bin'" in bench.udf(saves_here, bench.input(b"a\n")).failure


@pytest.mark.parametrize(
    "text",
    [
        "cat > scratch; cat scratch",
        'tee scratch > "$SPHERE_OUTDIR/result"',
        "sed -n /z/p > hits; cat hits",
        "mkdir __pycache__; cat > __pycache__/helper.pyc",
    ],
)
def test_scratch_files_are_no_failure(bench, text):
    (bench.files / "attached").write_text("x")
    assert not bench.command(text, bench.input(b"a\n")).failure


def test_a_reserved_buffer_is_not_given_out_again_while_it_is_held(bench):
    output = bench.output(bench.udf(reserves_ahead, bench.input(b"a\n")))
    assert output == b"a" * 400_000 + b"b" * 400_000 + b"c" * 400_000


def refills(segment, out):
    buffer = out.reserve(1)
    for letter in b"ab":
        buffer[0] = letter
        out.write(buffer)


def test_a_reserved_buffer_that_is_filled_and_written_again_is_refused(bench):
    assert "reserve again" in bench.udf(refills, bench.input(b"a\n")).failure


@pytest.mark.parametrize(
    "mess",
    [
        'mkdir d; touch d/f "$SPHERE_OUTDIR/f" "$SPHERE_INPUT.bai"; ln -sfn /tmp link',
        'chmod 500 . "$SPHERE_OUTDIR"',
        'cd ..; rmdir work; ln -s "$SPHERE_OUTDIR" work',
        'echo "exit 0" > "$0"',
    ],
)
def test_a_task_finds_nothing_of_the_one_before(bench, mess):
    look = 'test -z "$(find . "$SPHERE_OUTDIR" -mindepth 1)"; test ! -e "$SPHERE_INPUT.bai"'
    text = f"{look}; stat -c %a . ../work; {{ {mess}; }}"
    for _ in range(2):
        assert not bench.command(text, bench.input(b"a\n")).failure
        assert b"".join(bench.lanes.values()) == b"755\n755\n"
