"""A process that writes, reads, renames and removes through the mounts, and knows what it is owed.

A call that succeeded is a promise. One that failed may take effect or not, even later, so the
file that it touched is left alone from then on, and only what is still certain is checked.

In an `fsync` folder, the promise is a call and the fsync of a folder after it. Before that fsync,
the other mount must already show the change, unless the fsync then reports that it was lost.

It works until a line arrives on its input, and says "stopped". After a second line it checks all
that it was promised. Last, it prints its tally as JSON.
"""

import contextlib
import errno
import itertools
import json
import os
import random
import select
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

SHARED = "shared"
MOST_FILES = 40
MOST_SHARED = 20
PAUSE = 0.02
LOOKS_FROM_ELSEWHERE = 0.003  # of the changes in an `fsync` folder
SIZES = [1, 700, 4096, 70_000, 300_000, 1_500_000]


class Violation(Exception):
    pass


@dataclass(eq=False)
class File:
    names: list  # it is under one of them
    content: bytes
    doubtful: range = range(0)  # bytes that a failed write may have changed
    settled: bool = True

    def matches(self, found):
        start, end = self.doubtful.start, self.doubtful.stop
        return (
            len(self.content) <= len(found) <= max(len(self.content), end)
            and found[:start] == self.content[:start]
            and found[end:] == self.content[end:]
        )


def shared_content(name):
    """Follows from the name, so that any process can check it."""
    chance = random.Random(name)
    return chance.randbytes(chance.choice(SIZES))


@contextlib.contextmanager
def opened(name, flags, folder=None):
    descriptor = os.open(name, flags, 0o644, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def entered(mount, name):
    """Through descriptors, a mount that has gone is never taken for a missing file."""
    with opened(mount, os.O_DIRECTORY) as root:
        if os.fstat(root).st_dev == mount.parent.stat().st_dev:
            raise OSError(errno.ENOTCONN, "nothing is mounted")
        with opened(name, os.O_DIRECTORY, root) as folder:
            yield folder


def read(name, folder):
    try:
        with opened(name, os.O_RDONLY, folder) as file:
            return b"".join(iter(lambda: os.read(file, 1 << 20), b""))
    except FileNotFoundError:
        return None


class Worker:
    def __init__(self, name, seed, durability, mounts):
        self.syncs = durability == "fsync"
        self.name = name
        self.mounts = mounts
        self.chance = random.Random(f"{seed} {name}")
        self.files = []
        self.gone = []
        self.published = []
        self.tally = Counter()
        self.violations = []
        self._mount = mounts[0]
        self._names = (f"{name}-{number}" for number in itertools.count())

    def step(self):
        settled = [file for file in self.files if file.settled]
        actions = {self.publish: 1, self.read_shared: 2, self.check_gone: 1}
        if len(settled) < MOST_FILES:
            actions |= {self.create: 3, self.fill: 1}
        if len(settled) > 2:
            actions |= {self.change: 3, self.rename: 2, self.remove: 1, self.check_one: 4}
        (action,) = self.chance.choices(list(actions), list(actions.values()))
        # A folder that both mounts use is not leased, so there the worker seldom changes mounts.
        if not self.syncs or self.chance.random() < LOOKS_FROM_ELSEWHERE:
            self._mount = self.chance.choice(self.mounts)
        try:
            with entered(self._mount, self.name) as folder:
                action(folder, *self.chance.sample(settled, min(2, len(settled))))
            self.tally[action.__name__] += 1
        except (FileNotFoundError, FileExistsError) as error:
            if not (self.syncs and self._has_lost_changes()):
                self.violations.append(f"{action.__name__}: {error}")
        except OSError as error:
            self.tally[f"failed with {errno.errorcode[error.errno]}"] += 1
        except Violation as violation:
            self.violations.append(str(violation))

    def create(self, folder, *_, within=""):
        file = File([within + next(self._names)], self.chance.randbytes(self.chance.choice(SIZES)))
        self._write(folder, file.names[0], os.O_CREAT | os.O_EXCL, 0, file.content)
        self._commit(folder, file.names[0], file.content)
        self.files.append(file)

    def fill(self, folder, *_):
        """In a new folder, a mount puts names off."""
        os.mkdir(name := next(self._names), dir_fd=folder)
        for _ in range(3):
            self.create(folder, within=f"{name}/")

    def change(self, folder, file, _):
        size = len(file.content)
        appending = size < SIZES[-1] and self.chance.random() < 0.5
        start = size if appending else self.chance.randrange(size)
        data = self.chance.randbytes(self.chance.choice(SIZES[:-1]))
        file.settled, file.doubtful = False, range(start, start + len(data))
        self._write(folder, file.names[0], os.O_APPEND * appending, start, data)
        content = file.content[:start] + data + file.content[start + len(data) :]
        self._commit(folder, file.names[0], content)
        file.content = content
        file.settled, file.doubtful = True, range(0)

    def rename(self, folder, file, other):
        old, new = file.names[0], next(self._names)
        if self.chance.random() < 0.3:
            self.files.remove(other)
            new = other.names[0]
        file.settled, file.names = False, [old, new]
        os.rename(old, new, src_dir_fd=folder, dst_dir_fd=folder)
        self._commit(folder, new, file.content)
        file.settled, file.names = True, [new]
        self.gone.append(old)

    def remove(self, folder, file, _):
        self.files.remove(file)
        os.unlink(file.names[0], dir_fd=folder)
        self._commit(folder, file.names[0], None)
        self.gone.append(file.names[0])

    def publish(self, folder, *_):
        name = next(self._names)
        self._write(folder, name, os.O_CREAT, 0, shared_content(name))
        os.rename(name, f"../{SHARED}/{name}", src_dir_fd=folder, dst_dir_fd=folder)
        self._commit(folder, f"../{SHARED}/{name}", shared_content(name))
        self.published.append(name)
        if len(self.published) > MOST_SHARED:
            os.unlink(path := f"../{SHARED}/{self.published.pop(0)}", dir_fd=folder)
            self._commit(folder, path, None)
            self.gone.append(path)

    def read_shared(self, folder, *_):
        with opened(f"../{SHARED}", os.O_DIRECTORY, folder) as shared:
            if names := sorted(os.listdir(shared)):
                name = self.chance.choice(names)
                if read(name, shared) not in (None, shared_content(name)):
                    raise Violation(f"{SHARED}/{name} reads wrong")

    def check_one(self, folder, *_):
        self._check(folder, self.chance.choice(self.files))

    def check_gone(self, folder, *_):
        if self.gone and read(name := self.chance.choice(self.gone), folder) is not None:
            raise Violation(f"{name} was removed, and has returned")

    def check_all(self):
        """With the cluster whole again, not even an error is allowed."""
        published = [File([f"../{SHARED}/{name}"], shared_content(name)) for name in self.published]
        for mount in self.mounts:
            with entered(mount, self.name) as folder:
                for file in self.files + published:
                    try:
                        self._check(folder, file)
                    except OSError as error:
                        raise Violation(f"{file.names[0]} cannot be read: {error}") from None
                    self.tally["checked at the end"] += 1
            if returned := [name for name in self.gone if (mount / self.name / name).exists()]:
                raise Violation(f"{returned} were removed, and have returned")
        for file in self.files:
            if file.settled:
                self._check_each_copy(file)

    def _check_each_copy(self, file):
        copies = list((self.mounts[0] / ".replicas" / self.name / file.names[0]).iterdir())
        sound = 0
        for copy in copies:
            with contextlib.suppress(OSError):  # a slave may hold only a part
                if copy.read_bytes() != file.content:
                    raise Violation(f"{copy} reads wrong")
                sound += 1
        self.tally["whole copies checked"] += sound

    def _check(self, folder, file):
        found = [read(name, folder) for name in file.names]
        if not any(content is not None and file.matches(content) for content in found):
            sizes = [None if content is None else len(content) for content in found]
            raise Violation(
                f"{file.names} should hold {len(file.content)} acknowledged bytes; "
                f"it is missing or differs, with the sizes {sizes}"
            )

    def _has_lost_changes(self):
        try:
            with entered(self._mount, self.name) as folder:
                os.fsync(folder)
        except OSError:
            return True
        return False

    def _commit(self, folder, name, content):
        """Makes a change in an `fsync` folder a promise."""
        if not self.syncs:
            return
        found = content
        if self.chance.random() < LOOKS_FROM_ELSEWHERE:
            with entered(next(m for m in self.mounts if m != self._mount), self.name) as other:
                found = read(name, other)
            self.tally["seen before its fsync"] += 1
        with opened(os.path.dirname(name) or ".", os.O_DIRECTORY, folder) as parent:
            os.fsync(parent)
        if found != content:
            raise Violation(f"the other mount did not show a change of {name} that had returned")

    def _write(self, folder, name, flags, position, data):
        with opened(name, os.O_WRONLY | flags, folder) as file:
            os.lseek(file, position, os.SEEK_SET)
            while data:
                data = data[os.write(file, data) :]
            if self.chance.random() < 0.5:
                os.fsync(file)


def main(name, seed, durability, *mounts):
    worker = Worker(name, seed, durability, [Path(mount) for mount in mounts])
    while not select.select([sys.stdin], [], [], PAUSE)[0]:
        worker.step()
    sys.stdin.readline()
    print("stopped", flush=True)
    if sys.stdin.readline():
        try:
            worker.check_all()
        except Violation as violation:
            worker.violations.append(str(violation))
        print(json.dumps({"tally": worker.tally, "violations": worker.violations}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
