"""What the benchmark of trees works on, made on the local disk from what is installed."""

import importlib.metadata
import os
import shutil
import sysconfig
import zipfile
from functools import cached_property
from pathlib import Path

from contrib.bench.harness import SCALE, output

PACKAGES = ("pip", "pygments")
GIT = (
    *("env", f"GIT_CONFIG_GLOBAL={os.devnull}", "GIT_CONFIG_NOSYSTEM=1", "git"),
    *("-c", "user.name=bench", "-c", "user.email=bench@localhost"),
)


class Inputs:
    """A source tree of up to `count` files: the standard library's Python, then two packages'."""

    def __init__(self, home: Path, count: int, copies: int = 1) -> None:
        self._home = home
        self.tree = home / "tree"
        self.contents: dict[str, bytes] = {}  # by path within the tree
        sources = _sources()[:count]
        again = [(f"{n}/{name}", source) for n in range(1, copies) for name, source in sources]
        for name, source in sources + again:
            (self.tree / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, self.tree / name)
            self.contents[name] = source.read_bytes()

    @cached_property
    def archive(self) -> Path:
        archive = self._home / "tree.tar"
        output("tar", "--create", "--sort=name", "-f", archive, "-C", self.tree, ".")
        return archive

    @cached_property
    def repository(self) -> Path:
        repository = self._home / "tree.git"
        output(*GIT, "init", "--bare", repository)
        for command in (["add", "."], ["commit", "--message", "Add the tree"], ["gc"]):
            output(*GIT, "--git-dir", repository, "--work-tree", self.tree, *command)
        return repository

    @cached_property
    def wheel(self) -> Path:
        """The installed NumPy, packed again. A trial at a smaller SCALE leaves its tests out."""
        numpy = importlib.metadata.distribution("numpy")
        unwanted = {"..", "__pycache__", "INSTALLER", "REQUESTED"}
        if SCALE < 1:
            unwanted.add("tests")
        wheel = self._home / f"numpy-{numpy.version}-py3-none-any.whl"
        with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as packed:
            for file in numpy.files:
                if unwanted.isdisjoint(file.parts):
                    packed.write(file.locate(), str(file))
        return wheel


def _sources() -> list[tuple[str, Path]]:
    library, site = (Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib"))
    found = [
        (str(name), library / name)
        for name in sorted(path.relative_to(library) for path in library.rglob("*.py"))
        if name.parts[0] not in ("site-packages", "test")
    ]
    for package in PACKAGES:
        found += [(str(p.relative_to(site)), p) for p in sorted((site / package).rglob("*.py"))]
    return found
