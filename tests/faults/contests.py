"""A process whose threads race each other through two mounts, for some seconds.

It prints its tally and the promises that were broken, as JSON. A call that fails for a fault
proves nothing either way.
"""

import contextlib
import itertools
import json
import os
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.faults.workload import entered, opened, read


class Contest:
    def __init__(self, name, seconds, mounts):
        self.name = name
        self.mounts = mounts
        self.end = time.monotonic() + seconds
        self.tally = Counter()
        self.violations = []
        self.threads = ThreadPoolExecutor(4)

    def goes_on(self):
        return time.monotonic() < self.end

    def follow(self):
        """Each mount has one program that appends lines to a file, and one that follows it."""
        with entered(self.mounts[0], self.name) as folder, opened("log", os.O_CREAT, folder):
            pass
        writers = [self.threads.submit(self._append, mount) for mount in self.mounts]
        followers = [self.threads.submit(self._follow, mount) for mount in self.mounts]
        followed = [follower.result() for follower in followers]
        self.tally["bytes followed"] += sum(map(len, followed))
        if nuls := sum(seen.count(0) for seen in followed):
            self.violations.append(f"the followers of {self.name}/log read {nuls} NUL bytes")
        written = [writer.result() for writer in writers]  # raises if any may have been dropped
        with entered(self.mounts[0], self.name) as folder:
            whole = read("log", folder)
        if sorted(whole.splitlines(keepends=True)) != sorted(itertools.chain(*written)):
            self.violations.append(f"{self.name}/log differs from the lines that were appended")
        if not all(map(whole.startswith, followed)):
            self.violations.append(f"a follower read what {self.name}/log does not hold")

    def _append(self, mount):
        lines = []
        with (
            entered(mount, self.name) as folder,
            opened("log", os.O_WRONLY | os.O_APPEND, folder) as file,
        ):
            while self.goes_on():
                number = len(lines)
                lines.append(f"{mount.name} {number} {'x' * (number * 37 % 500)}\n".encode())
                os.write(file, lines[-1])
                time.sleep(0.003)
        return lines

    def _follow(self, mount):
        seen = bytearray()
        with (
            contextlib.suppress(OSError),
            entered(mount, self.name) as folder,
            opened("log", os.O_RDONLY, folder) as file,
        ):
            while self.goes_on():
                seen += os.read(file, 1 << 16)
                time.sleep(0.002)
        return seen

    def claim(self):
        """The mounts try to create one name in a new folder, and then to rename it."""

        def create(folder, path):
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=folder))

        def rename(folder, path):
            os.rename(path, f"{path}.taken", src_dir_fd=folder, dst_dir_fd=folder)

        for number in itertools.takewhile(lambda _: self.goes_on(), itertools.count()):
            with contextlib.suppress(OSError):
                with entered(self.mounts[number % 2], self.name) as folder:
                    os.mkdir(str(number), dir_fd=folder)
                for call in (create, rename):
                    self._race(call, f"{number}/item", lead=number % 10 * 0.0007)
            time.sleep(0.01)

    def _race(self, call, path, lead):
        start = threading.Barrier(2)

        def wins(mount, delay):
            start.wait()
            with entered(mount, self.name) as folder:
                time.sleep(delay)
                with contextlib.suppress(FileExistsError, FileNotFoundError):
                    call(folder, path)
                    return True
            return False

        racers = [
            self.threads.submit(wins, *each) for each in zip(self.mounts, (0, lead), strict=True)
        ]
        for racer in racers:
            racer.exception()  # both have ended before either's error is raised
        if (winners := sum(racer.result() for racer in racers)) != 1:
            self.violations.append(f"{winners} mounts could {call.__name__} {self.name}/{path}")
        self.tally[f"contested {call.__name__}"] += 1


def main(kind, name, seconds, *mounts):
    contest = Contest(name, float(seconds), [Path(mount) for mount in mounts])
    with contextlib.suppress(OSError):
        with entered(contest.mounts[0], ".") as root:
            os.mkdir(name, dir_fd=root)
        getattr(contest, kind)()
    print(json.dumps({"tally": contest.tally, "violations": contest.violations}))


if __name__ == "__main__":
    main(*sys.argv[1:])
