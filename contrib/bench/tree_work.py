"""The rows of the benchmark of trees: what each prepares, times and checks."""

import contextlib
import importlib.metadata
import multiprocessing
import os
import sys
import time
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from contrib.bench.harness import SCALE, check, cpu_by_service, output, wait_until_idle
from contrib.bench.subjects import Subject
from contrib.bench.tree_inputs import GIT, Inputs

CREATED_FILES = max(int(2000 * SCALE), 16)
SMALL_FILES = max(int(5000 * SCALE), 16)
PROCESSES = 8
IMPORT = "import numpy; print(numpy.__file__, numpy.arange(5).sum())"


@dataclass
class Cost:
    seconds: float
    cpu_seconds: Counter[str]  # of the program, and of each kind of service


class Work:
    """Each public method is a row, and leaves what it timed in `cost`. A row starts on a new
    mount, and what it changed is checked through another. What a row needs from an earlier one is
    made on demand, so any choice of rows can run, in the order in which they stand here."""

    cost: Cost

    def __init__(self, subject: Subject, top: Path, inputs: Inputs) -> None:
        self._subject = subject
        self._top = top
        self._inputs = inputs

    def untar(self) -> None:
        archive, tree = self._inputs.archive, self._top / "untarred"
        with self._changing():
            tree.mkdir()
            output("tar", "--extract", "-f", archive, "-C", tree)
        check(read_tree(tree) == self._inputs.contents, "the untarred tree")

    def cp(self) -> None:
        with self._changing():
            output("cp", "-r", self._inputs.tree, self._top / "copied")
        check(read_tree(self._top / "copied") == self._inputs.contents, "the copied tree")

    def create(self) -> None:
        folder = self._top / "new"
        with self._changing():
            folder.mkdir()
            create_files(folder, range(CREATED_FILES))
        check(read_tree(folder) == small_files(CREATED_FILES), "a new file")

    def create_old(self) -> None:
        folder = self._top / "old"
        folder.mkdir()
        create_files(folder, range(CREATED_FILES, CREATED_FILES + 1))
        with self._changing():
            create_files(folder, range(CREATED_FILES))
        check(read_tree(folder) == small_files(CREATED_FILES + 1), "a new file")

    def create_8(self) -> None:
        folder = self._top / "shared"
        with self._changing():
            folder.mkdir()
            create_files_at_once(folder, CREATED_FILES)
        check(read_tree(folder) == small_files(CREATED_FILES), "a new file")

    def clone(self) -> None:
        repository, clone = self._inputs.repository, self._top / "cloned"
        with self._changing():
            output(*GIT, "clone", "--no-local", repository, clone)
        output(*GIT, "-C", clone, "fsck")
        files = {name: data for name, data in read_tree(clone).items() if name[:5] != ".git/"}
        check(files == self._inputs.contents, "the clone")

    def pip(self) -> None:
        wheel, prefix = self._inputs.wheel, self._top / "installed"
        offline = ["--isolated", "--no-index", "--disable-pip-version-check"]
        with self._changing():
            install = ["install", *offline, "--ignore-installed", "--prefix", prefix, wheel]
            output(sys.executable, "-m", "pip", *install)
        installed = read_tree(self._site_packages)
        with zipfile.ZipFile(wheel) as packed:
            names = [name for name in packed.namelist() if not name.endswith("/RECORD")]
            check(all(installed.get(name) == packed.read(name) for name in names), "NumPy")

    def read(self) -> None:
        tree = self._made("untarred", self.untar)
        with self._cold():
            found = read_tree(tree)
        check(found == self._inputs.contents, "the tree")

    def read_small(self) -> None:
        folder = self._top / "small"
        folder.mkdir()
        create_files(folder, range(SMALL_FILES))
        with self._cold():
            found = read_tree(folder)
        check(found == small_files(SMALL_FILES), "a small file")

    def find(self) -> None:
        tree = self._made("untarred", self.untar)
        with self._cold("find", self._inputs.archive):
            found = output("find", tree, "-type", "f", "-printf", "%P\n")
        check(sorted(found.splitlines()) == sorted(self._inputs.contents), "a listing")

    def status(self) -> None:
        clone = self._made("cloned", self.clone)
        edited = max(self._inputs.contents)
        (clone / edited).write_text("edited")
        output(
            *GIT, "-C", clone, "status"
        )  # git reads again the files that are as new as its index
        local = ["--git-dir", self._inputs.repository, "--work-tree", self._inputs.tree]
        with self._cold(*GIT, *local, "status"):
            found = output(*GIT, "-C", clone, "status", "--porcelain")
        check(found == f" M {edited}\n", "git's status")

    def numpy(self) -> None:
        self._made("installed", self.pip)
        site = self._site_packages
        with self._cold(sys.executable, "-c", IMPORT):
            found = output("env", f"PYTHONPATH={site}", sys.executable, "-c", IMPORT)
        check(found == f"{site}/numpy/__init__.py 10\n", "NumPy")

    def chmod(self) -> None:
        tree = self._made("untarred", self.untar)
        with self._changing():
            output("chmod", "-R", "u=rwx,g=rwx,o=", tree)
        modes = output("find", tree, "-type", "f", "-printf", "%m\n").split()
        check(modes == ["770"] * len(self._inputs.contents), "a mode")

    def rename(self) -> None:
        tree = self._made("untarred", self.untar)
        with self._changing():
            for name in self._inputs.contents:
                os.rename(f"{tree}/{name}", f"{tree}/{name}.old")
        renamed = {f"{name}.old": data for name, data in self._inputs.contents.items()}
        check(read_tree(tree) == renamed, "a renamed file")

    def rm(self) -> None:
        tree = self._made("untarred", self.untar)
        with self._changing():
            output("rm", "-rf", tree)
        check(tree.name not in os.listdir(self._top), "the removed tree's folder")

    @cached_property
    def _site_packages(self) -> Path:
        name = f"numpy-{importlib.metadata.version('numpy')}.dist-info"
        return next(self._top.glob(f"installed/lib*/*/*-packages/{name}")).parent

    def _made(self, name: str, row: Callable[[], None]) -> Path:
        if not (self._top / name).exists():
            row()
        return self._top / name

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """`sync` never reaches a FUSE file system, so the final sync is an fsync of the folder."""
        self._subject.remount()
        (self._subject.root / "connected").write_text("to the slaves")
        os.sync()
        wait_until_idle()
        with self._timing():
            yield
            folder = os.open(self._top, os.O_RDONLY)
            os.fsync(folder)
            os.close(folder)
        self._subject.remount()

    @contextlib.contextmanager
    def _cold(self, *loader: object) -> Iterator[None]:
        """`loader` runs the row's program on the local disk, since loading it is not the work."""
        self._subject.go_cold()
        if loader:
            output(*loader)
        with self._timing():
            yield

    @contextlib.contextmanager
    def _timing(self) -> Iterator[None]:
        services = cpu_by_service(self._subject.system)
        program, start = sum(os.times()[:4]), time.perf_counter()
        yield
        seconds, program = time.perf_counter() - start, sum(os.times()[:4]) - program
        services = cpu_by_service(self._subject.system) - services
        self.cost = Cost(seconds, services + Counter(program=program))


def read_tree(top: Path) -> dict[str, bytes]:
    found = {}
    for folder, _, names in os.walk(top):
        for name in names:
            with open(path := f"{folder}/{name}", "rb", buffering=0) as file:
                found[path.removeprefix(f"{top}/")] = file.read()
    return found


def small_file(number: int) -> bytes:
    return number.to_bytes(8) * 512


def small_files(count: int) -> dict[str, bytes]:
    return {str(number): small_file(number) for number in range(count)}


def create_files(folder: Path, numbers: range) -> None:
    for number in numbers:
        with open(f"{folder}/{number}", "wb", buffering=0) as file:
            file.write(small_file(number))


def create_files_at_once(folder: Path, count: int) -> None:
    shares = [range(first, count, PROCESSES) for first in range(PROCESSES)]
    with ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("fork")) as pool:
        list(pool.map(create_files, [folder] * PROCESSES, shares))
