"""After any sequence of changes and faults, a run with `reuse` gives the bytes of a fresh run.

A history is drawn from a seed. REUSE_STEPS makes it longer, and REUSE_SEED chooses another.
"""

import os
import random
import shutil
import subprocess
import sys

import pytest

from tests.support.cluster import Cluster
from tests.support.jobs import Jobs, Rerun, read_files, stage_status, write_files
from tests.support.metrics import wait_until_whole
from tests.support.waiting import wait_for

STEPS = int(os.environ.get("REUSE_STEPS", "4"))
SEED = int(os.environ.get("REUSE_SEED", "1"))

# Every line that the first stage writes shows all that its program could see.
SCRIPT = """seen="$(tool) $(cat {folder}/ref/* | xargs) $V {word} ${{SPHERE_NAME##*/}} $1"
while read -r line; do [ "$line" != bad ]; printf '%s\\t%s\\n' "$line" "$seen"; done
"""
# sphered, but for taking files of one size to be the same.
SPHERED_WITH_BUG = """
import runpy
from sphered.jobs import pinning
pinning._identity_of = lambda file: pinning.PartIdentity(b"%d" % file.attr.size)
runpy.run_module("sphered", run_name="__main__")
"""


@pytest.fixture(scope="module")
def harmable():
    with Cluster(settings={"master": {"session_timeout": 2}, "spe": {"slots": 2}}) as cluster:
        wait_until_whole(cluster)
        yield cluster


class History:
    """A job's files and spec, which the methods named `change_*` and `fault_*` act on."""

    def __init__(self, cluster, seed):
        self.chance = random.Random(seed)
        self.cluster = cluster
        self.jobs = Jobs(cluster, cluster.mount / f"seed-{seed}")
        self.folder = self.jobs.folder
        self.job = Rerun(self.jobs)
        self.done = []
        self.reused = 0
        self.first = {"command": "sh -e script", "buckets": 3}
        self.later = [{"command": "cut -c -70"}]
        self.keys = {"files": "script", "read": str(self.folder / "ref"), "env": {"V": "v"}}
        self.keys["environment"] = str(self.folder / "venv")
        write_files(self.folder, {"ref/a": "aaa\n", "venv/bin/tool": "#!/bin/sh\necho aaa\n"})
        (self.folder / "venv/bin/tool").chmod(0o755)
        write_files(self.folder, {"script": SCRIPT.format(folder=self.folder, word="aaa")})
        for _ in range(4):
            self.change_add_input()

    def spec(self):
        return self.keys | {"stage": [self.first, *self.later]}

    def deck(self, prefix):
        """Every such method once, in a random order, and then again."""
        names = [name for name in dir(self) if name.startswith(prefix)]
        while True:
            yield from self.chance.sample(names, len(names))

    def do(self, name):
        self.done.append(name)
        return getattr(self, name)()

    def check(self, started=None):
        job = started or self.job.submit(**self.spec(), reuse=True)
        assert job.wait(), (job.read("failed"), self.done)
        self.reused += sum(stage["reused"] for stage in job.status()["stages"])
        out = self.jobs.out
        got = read_files(out) if out.is_dir() else out.read_bytes()
        assert got == self.jobs.output(**self.spec()), f"stale after {self.done}"

    def word(self):
        return "".join(self.chance.choices("bcdefgh", k=3))

    def an_input(self):
        return self.chance.choice(sorted((self.folder / "in").iterdir()))

    def overwrite(self, path, text):
        """In place, and with the times that it had."""
        before = path.stat()
        with path.open("r+") as file:
            file.write(text)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def change_add_input(self):
        self.jobs.given({self.word(): "".join(f"{self.word()}\n" for _ in range(4))})

    def change_overwrite_input(self):
        self.overwrite(self.an_input(), self.word())

    def change_append_to_input(self):
        with self.an_input().open("a") as file:
            file.write(f"{self.word()}\n")

    def change_replace_input_by_a_copy(self):
        shutil.copy2(self.an_input(), self.folder / "copy")
        (self.folder / "copy").rename(self.an_input())

    def change_rename_input(self):
        self.an_input().rename(self.folder / "in" / self.word())

    def change_remove_input(self):
        self.an_input().unlink()
        self.change_add_input()

    def change_script(self):
        self.overwrite(self.folder / "script", SCRIPT.format(folder=self.folder, word=self.word()))

    def change_reference(self):
        self.overwrite(self.folder / "ref/a", self.word())

    def change_add_reference(self):
        write_files(self.folder, {f"ref/{self.word()}": f"{self.word()}\n"})

    def change_environment(self):
        self.overwrite(self.folder / "venv/bin/tool", f"#!/bin/sh\necho {self.word()}")

    def change_variable(self):
        self.keys["env"] = {"V": self.word()}

    def change_command(self):
        argument = self.chance.choice(["", "$SPHERE_TASK", "$SPHERE_MEMORY"])
        self.first["command"] = f"sh -e script {argument}"

    def change_memory(self):
        self.keys["memory"] = self.chance.choice(["256M", "512M"])

    def change_buckets(self):
        self.first["buckets"] = self.chance.choice([0, 2, 3])

    def change_records(self):
        self.first["records"] = self.chance.choice(["file", "lines"])
        self.first["segment_size"] = self.chance.choice([8, 12])

    def change_later_stages(self):
        commands = self.chance.choices(["cut -c -70", "tac", "tr b B"], k=self.chance.randrange(4))
        self.later = [{"command": command} for command in commands]

    def change_merge(self):
        self.keys["merge"] = not self.keys.get("merge")

    # A fault may leave a run under way, which it returns.

    def fault_none(self):
        pass

    def fault_failed_run(self):
        self.jobs.given({"zzz": "bad\n"})
        self.job.failure(**self.spec(), reuse=self.chance.random() < 0.5, overwrite=True)
        (self.folder / "in/zzz").unlink()

    def fault_replaced_run(self):
        self._start()

    def fault_sphered_dies(self):
        return self._kill_during_run("sphered")

    def fault_master_dies(self):
        return self._kill_during_run("master")

    def fault_spe_host_dies(self):
        return self._kill_during_run("spe-1")

    def fault_slave_is_down(self):
        self.cluster.kill(self.chance.choice(["slave-1", "slave-2", "slave-3"]))
        (job := self.job.submit(**self.spec(), reuse=True)).wait()
        self.cluster.up()
        wait_until_whole(self.cluster)
        return job

    def _start(self):
        job = self.job.submit(**self.spec(), reuse=True)
        wait_for(job.path("status").exists, "the run to begin")
        return job

    def _kill_during_run(self, service):
        job = self._start()
        self.cluster.kill(service)
        self.cluster.up()
        return job


def test_reuse_gives_the_bytes_of_a_fresh_run(harmable):
    history = History(harmable, SEED)
    history.check()
    changes, faults = history.deck("change_"), history.deck("fault_")
    for step in range(STEPS):
        # Most changes run everything again, so every third step only adds to the input.
        for _ in range(history.chance.randint(1, 2)):
            history.do("change_add_input" if step % 3 == 2 else next(changes))
        history.check(history.do(next(faults)) if step % 2 == 0 else None)
    assert history.reused, "nothing was reused, so nothing was shown"


def test_a_standing_job_follows_its_input_across_restarts(harmable):
    jobs = Jobs(harmable, harmable.mount / "standing")
    jobs.given({"a": "one\n"})
    job = jobs.run(command="cat", merge=True, watch=True)
    harmable.kill("sphered")
    jobs.given({"b": "two\n"})
    harmable.kill("master")
    harmable.up()
    assert job.wait()
    assert (jobs.out.read_text(), stage_status(job)["reused"]) == ("one\ntwo\n", 1)
    job.path("toml").unlink()


def test_the_check_fails_for_a_sphered_that_goes_by_sizes(harmable):
    harmable.kill("sphered")
    command = [sys.executable, "-c", SPHERED_WITH_BUG, str(harmable.config_file("sphered"))]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as sphered:
        try:
            history = History(harmable, "bug")
            history.check()
            history.do("change_overwrite_input")
            with pytest.raises(AssertionError, match="stale after"):
                history.check()
        finally:
            sphered.terminate()
    harmable.up()
