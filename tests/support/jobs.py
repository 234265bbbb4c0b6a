"""Running jobs in a test's folder, and holding one at a chosen point."""

import contextlib
import itertools
import os

import psutil
import trio

from sectorfs.client.paths import Paths
from sectorfs.protocol.namespace import WORK_INO
from sphered.jobs.commits import BATCH_SUFFIX
from sphered.jobs.kept_results import lasting_folder
from sphered.jobs.workspace import FOLDER_PREFIX
from tests.support.waiting import wait_for

_numbers = itertools.count(1)


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def read_files(folder):
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


class Jobs:
    """Specs get `in` and `out` in the folder, unless they name others there."""

    def __init__(self, cluster, folder):
        self.cluster = cluster
        self.folder = folder
        self.out = folder / "out"

    def given(self, files):
        write_files(self.folder / "in", files)

    def spec(self, **keys):
        spec = {
            key.rstrip("_"): value
            for key, value in {"input": "in", "output": "out", **keys}.items()
        }
        for key in {"input", "output", "with", "files"} & spec.keys():
            paths = [spec[key]] if isinstance(spec[key], str) else spec[key]
            paths = [os.path.join(self.folder, path) for path in paths]
            spec[key] = paths[0] if isinstance(spec[key], str) else paths
        return spec

    def submit(self, **keys):
        return self.cluster.submit(f"{self.folder.name}-{next(_numbers)}", self.spec(**keys))

    def run(self, **keys):
        job = self.submit(**keys)
        assert job.wait(), job.read("failed")
        return job

    def output(self, **keys):
        """The merged file's bytes, or each part's by name."""
        name = f"out-{next(_numbers)}"
        self.run(output=name, **keys)
        path = self.folder / name
        return read_files(path) if path.is_dir() else path.read_bytes()

    def failure(self, **keys):
        before = sorted(self.folder.iterdir())
        job = self.submit(**keys)
        assert not job.wait()
        assert sorted(self.folder.iterdir()) == before
        reason = job.read("failed")
        assert (job.status()["state"], job.status()["error"]) == ("failed", reason[:-1])
        return reason


class Rerun:
    """A job that is submitted again and again under one name."""

    def __init__(self, jobs, name="again"):
        self.name = f"{jobs.folder.name}-{name}"
        self._jobs = jobs
        self._job = None

    def submit(self, **keys):
        self._job = self._jobs.cluster.submit(self.name, self._jobs.spec(**keys))
        return self._job

    def reused(self, **keys):
        """Runs it, and gives each stage's count of reused segments."""
        job = self.submit(**keys)
        assert job.wait(), job.read("failed")
        return [stage["reused"] for stage in job.status()["stages"]]

    def failure(self, **keys):
        job = self.submit(**keys)
        assert not job.wait()
        return job.read("failed")

    def remove(self):
        if self._job:
            self._job.path("toml").unlink(missing_ok=True)


class Gate:
    """`command` holds a segment until the test ends the `sleep` in it."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._seconds = f"600.{next(_numbers)}"
        self.command = f"{{ sleep {self._seconds} || true; }} 2>/dev/null"

    def held(self):
        """The processes that wait at the gate, with their SPE hosts' names."""
        found = []
        for service, process in self._cluster.processes():
            with contextlib.suppress(psutil.Error):
                if process.cmdline() == ["sleep", self._seconds]:
                    found.append((service, process))
        return found

    def reached(self):
        return wait_for(self.held, "a segment to reach the gate")

    def open_until(self, condition, but=()):
        def let_through():
            for _, process in self.held():
                if process not in but:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
            return condition()

        wait_for(let_through, "the job to get past the gate")

    def open_for(self, job, but=()):
        self.open_until(lambda: job.path("done").exists() or job.path("failed").exists(), but)
        assert job.wait(), job.read("failed")


def stage_status(job, number=0):
    """The stage's counters, or none while it has not begun."""
    stages = job.status()["stages"] if job.path("status").exists() else []
    return stages[number] if number < len(stages) else {}


def work_folders(cluster):
    """Those of runs, without the results that they may leave behind."""
    return [name for name in _work_area(cluster) if name.startswith(FOLDER_PREFIX)]


def kept_folders(cluster, name):
    prefix = lasting_folder(os.getuid(), name.encode())
    return [each for each in _work_area(cluster) if each.startswith(prefix)]


def has_committed_a_batch(cluster, job):
    prefix = lasting_folder(os.getuid(), job.name.encode())

    async def names():
        async with cluster.client() as client:
            paths = Paths(client)
            folders = [e async for e in paths.entries(WORK_INO) if e.name.startswith(prefix)]
            return [e.name for folder in folders async for e in paths.entries(folder.attr.ino)]

    return any(name.endswith(BATCH_SUFFIX.encode()) for name in trio.run(names))


def _work_area(cluster):
    async def names():
        async with cluster.client() as client:
            return [entry.name async for entry in Paths(client).entries(WORK_INO)]

    return trio.run(names)
