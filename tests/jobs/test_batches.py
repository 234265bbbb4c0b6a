"""Tiny segments share attempts and commits, and nothing else shows that they do."""

import re

from tests.support.jobs import Gate, stage_status, write_files
from tests.support.waiting import wait_for

FILES = {f"{n:03}": f"line {n}\n" for n in range(120)}
UDF = """
import os, sys

def tell(segment, out):
    name = os.path.basename(segment.name)
    assert not os.listdir(".")[1:]
    open("scratch", "w").close()
    print("saw", name, file=sys.stderr)
    if name == "070":
        raise ValueError("a bad input")
    if name == "080":
        os._exit(3)
    (out.folder / "side").write_text(name)
    out.write(bytes(segment.data) * (20_000 if name == "090" else 1))
"""


def test_each_segment_of_a_batch_has_its_own_folder_parts_log_and_failure(jobs):
    jobs.given(FILES)
    write_files(jobs.folder, {"tell.py": UDF})
    keys = {"udf": f"{jobs.folder}/tell.py:tell", "max_failures": 2}
    job = jobs.run(**keys)
    good = {name: text for name, text in FILES.items() if name not in ("070", "080")}
    for name, text in good.items():
        assert (jobs.out / f"{name}.out").read_text() == text * (20_000 if name == "090" else 1)
        assert (jobs.out / f"{name}.out.d/side").read_text() == name
    assert len(list(jobs.out.iterdir())) == 2 * len(good)
    raised, ended = job.read("skipped").splitlines()
    assert re.search(r"/070', bytes 0 to 8: .*a bad input .* ends with: \| saw 070$", raised)
    assert re.search(r"/080', bytes 0 to 8: its process ended with status 3.* saw 080$", ended)
    logged = re.findall(r"/(\d+)':\n    saw (\d+)\n", job.read("log"))
    assert set(logged) == {(name, name) for name in FILES}
    assert (stage_status(job)["done"], stage_status(job)["failed"]) == (118, 2)


def test_a_slow_segment_keeps_none_of_its_batch_waiting(jobs):
    gate = Gate(jobs.cluster)
    jobs.given(FILES)
    command = f"case $SPHERE_NAME in */06[05]) {gate.command};; esac; cat"
    job = jobs.submit(command=command, merge=True)
    wait_for(lambda: stage_status(job).get("done") == 118, "all the quick segments")
    gate.open_for(job)
    assert jobs.out.read_text() == "".join(FILES.values())
