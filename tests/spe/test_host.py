"""Jobs on the shared cluster, for what only a real host does."""

import hashlib
import struct
import subprocess
from pathlib import Path

import pytest

import sphered.udf


def test_a_failure_names_the_input_the_range_the_status_and_the_complaint(jobs):
    reason = jobs.failure("cat; seq 100000 >&2; echo bad input >&2; exit 3")
    assert f"'{jobs.folder}/in', bytes 0 to 8: the command exited with status 3" in reason
    assert "100000\nbad input" in reason
    assert len(reason) < 5000
    assert "bad input" in jobs.job.read("log")


def test_a_crash_in_c_fails_its_job_alone_and_names_the_signal(jobs):
    source = '#include "sphere.h"\nSPHERE_UDF(crash) { return *(volatile int *)8; }'
    flags = ["-shared", "-fPIC", f"-I{Path(sphered.udf.__file__).parent}", "-xc", "-"]
    subprocess.run(
        ["gcc", *flags, "-o", jobs.folder / "lib.so"], input=source, text=True, check=True
    )
    neighbour = jobs.submit("sleep 0.5; cat")
    assert "killed by SIGSEGV" in jobs.failure(udf=f"{jobs.folder}/lib.so:crash")
    assert neighbour.wait()


def test_files_arrive_read_only_with_their_modes_and_follow_their_content(jobs):
    (tools := jobs.folder / "tools" / "bin").mkdir(parents=True)
    command = "tools/bin/say; stat -c %a tools/bin/say; (echo >> tools/bin/say) 2>&- || echo fixed"
    for word in ("first", "other"):
        (tools / "say").write_text(f"#!/bin/sh\necho {word}")
        (tools / "say").chmod(0o700)
        assert jobs.run(command, files=str(tools.parent)) == f"{word}\n700\nfixed\n"


def test_binary_records_keep_their_boundaries_through_a_shuffle_and_get_an_index(jobs):
    def scatter(segment, out):
        for length in range(5):
            out.write(bytes([length]) * length, bucket=length % 2)

    def double(segment, out):
        for record in segment:
            out.write(record * 2)

    stages = [{"udf": jobs.script(scatter), "buckets": 2}, {"udf": jobs.script(double)}]
    output = jobs.run(stage=stages, merge=False)
    assert (output / "part-00001").read_bytes() == b"\1\1" + b"\3" * 6
    assert (output / "part-00000.idx").read_bytes() == struct.pack("<4q", 0, 0, 4, 12)


def test_output_larger_than_the_outbox_arrives_whole(jobs):
    def flood(segment, out):
        for number in range(150):
            out.write(memoryview(bytes([number]) * (1 << 20)))

    def digest(segment, out):
        import hashlib

        out.write(hashlib.sha1(segment.data).hexdigest())

    expected = hashlib.sha1()
    for number in range(150):
        expected.update(bytes([number]) * (1 << 20))
    stages = [{"udf": jobs.script(flood)}, {"udf": jobs.script(digest)}]
    assert jobs.run(stage=stages, memory="16M") == expected.hexdigest()


def test_a_bucket_larger_than_memory_reaches_a_command_sorted(jobs):
    def descend(segment, out):
        for number in reversed(range(20_000)):
            out.write(b"%05d\t%b\n" % (number, b"x" * 4000))

    stages = [{"udf": jobs.script(descend), "buckets": 1}, {"command": "cut -f1"}]
    assert jobs.run(stage=stages, memory="24M").split() == [f"{n:05}" for n in range(20_000)]


def test_an_object_is_built_once_on_each_node_and_outlasts_a_job_only_if_asked(jobs):
    def remember(segment, out, name):
        import os

        import numpy as np

        def build():
            return {"stamp": np.frombuffer(os.urandom(8), np.uint64).copy()}

        kept = [segment.keep(name, build, lasting=lasting)["stamp"] for lasting in (True, False)]
        assert segment.keep(name, build)["stamp"] == kept[1]
        assert not kept[0].flags.writeable
        out.write(f"{kept[0]} {kept[1]}")

    runs = [jobs.run(remember, params={"name": jobs.folder.name}).split() for _ in range(4)]
    lasting, passing = map(set, zip(*runs, strict=True))
    assert len(lasting) <= 3
    assert len(passing) == 4


@pytest.mark.parametrize(
    "lie",
    [
        "port.fetch(99, 0, 1, 0)",
        "port.fetch(0, 0, 1 << 20, 0)",
        "port.fetch(0, 0, 8, len(port.inbox) - 1)",
        "port.push([Chunk(Lane.DATA, 0, len(port.outbox), 1)])",
        "port.push([Chunk(Lane.DATA, 5, 0, 1 << 20)])",
        "port.push([Chunk(Lane.DATA, 5, 0, 1)]); port.recall(b'x', True)",
        "port.keep(b'x', True, linux.memfd_create('unsealed'))",
        "port._channel.socket.sendall(b'?' * 99)",
        "port._channel.send(Outcome(value=bytes(2 << 20)))",
        "port._channel.send(Outcome(files=[(b'../up', 0o644)]))",
        "port._channel.send(Outcome(files=[(b'a', 0o644), (b'a/b', 0o644)]))",
    ],
)
def test_the_host_checks_what_a_worker_claims(jobs, lie):
    def liar(segment, out, lie):
        import time

        from sectorfs.base import linux
        from sphered.runner.task_io import Chunk, Lane, TaskOutcome

        names = {"linux": linux, "Chunk": Chunk, "Lane": Lane, "Outcome": TaskOutcome}
        port = segment._content.context.io
        port.inputs = {}  # so that it asks the host even for a small input
        exec(lie, {**names, "port": port})
        time.sleep(60)

    reason = jobs.failure(liar, params={"lie": lie})
    assert "broke the rules" in reason or "lead out of it" in reason
