"""From a stage's keys to the task that all its segments share, and the files that go with it."""

import difflib
import importlib.util
import os
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence

from sectorfs.errors import quoted
from sectorfs.wire.framing import pack
from sphered.jobs.streams import StoredPart
from sphered.model.errors import JobFailure
from sphered.model.protocol import Command, Driver, Program, Task, TaskLimits, Udf
from sphered.model.spec import Stage
from sphered.runner.functions import is_code_file

MAX_ATTACHMENTS = 20_000


class ProgramPlanner:
    """Decides what a stage runs, and which files stand in its working directory.

    Call `attach` for each pattern that `files_wanted` yields, and then `task`.
    """

    def __init__(
        self,
        stage: Stage,
        path_from_root: Callable[[bytes], bytes],
        inherited: Mapping[bytes, StoredPart],
    ) -> None:
        """`inherited` are the files of the driver that started the stage, if one did."""
        self.files = dict(inherited)  # by name in the working directory
        self._stage = stage
        self._path_from_root = path_from_root
        self._functions: dict[str, str] = {}  # by spec key, named as the runner will find them

    def files_wanted(self) -> Iterator[tuple[str, str]]:
        """Yields each spec key and pattern to look up. Each depends on the answers before it."""
        stage = self._stage
        for pattern in stage.files:
            yield "files", pattern
        if len(self.files) > MAX_ATTACHMENTS:
            raise JobFailure(
                f"'files' names over {MAX_ATTACHMENTS:,} files: pack them in an archive"
            )
        driver = stage.app and _driver_of(stage.app)
        for key, function in (("udf", stage.udf), ("app", driver), ("combiner", stage.combiner)):
            self._functions[key] = function
            path = function.rpartition(":")[0]
            if is_code_file(path) and os.fsencode(path) not in self.files:
                yield key, path

    def attach(self, key: str, pattern: str, found: Sequence[StoredPart]) -> None:
        """Takes the files that a pattern from `files_wanted` names."""
        if key != "files":
            if len(found) != 1:
                raise JobFailure(f"{key} {pattern!r} names {len(found)} files, not one")
            name = self._functions[key].rpartition(":")[2]
            self._functions[key] = f"{os.fsdecode(found[0].relative)}:{name}"
        for part in found:
            other = self.files.setdefault(part.relative, part)
            if self._path_from_root(other.name) != self._path_from_root(part.name):
                raise JobFailure(
                    f"{quoted(other.name)} and {quoted(part.name)} would both be "
                    f"{quoted(part.relative)} in the working directory: "
                    "rename one, or name its folder"
                )

    def task(self) -> Task:
        """The stage's task, without any input. Every spec key that a runner needs is set here."""
        stage = self._stage
        return Task(
            self._program(),
            buckets=stage.buckets,
            combiner=self._functions["combiner"],
            output_header=stage.output_header,
            key=stage.key,
            env=stage.env,
            keep=stage.keep,
            limits=TaskLimits(stage.memory, 0.0 if stage.app else stage.timeout, stage.cpus),
        )

    def _program(self) -> Program:
        stage = self._stage
        if stage.command:
            return Command(stage.command, tuple(stage.ok_exit))
        if stage.udf:
            return Udf(self._functions["udf"], pack(stage.params))
        # Only the application knows which of its stages shuffle, so it gets these as parameters.
        shuffle = {
            "buckets": stage.buckets,
            "key": stage.key[0] if len(stage.key) == 1 else stage.key,
        }
        params = {key: value for key, value in shuffle.items() if value} | stage.params
        return Driver(self._functions["app"], pack(params))


def _built_in_applications() -> list[str]:
    """Lists `udfs` without importing it, since applications are built on top of sphered."""
    package = importlib.util.find_spec("udfs")
    assert package and package.submodule_search_locations
    modules = pkgutil.iter_modules(package.submodule_search_locations)
    return [module.name for module in modules if not module.name.startswith("_")]


def _driver_of(app: str) -> str:
    if ":" in app:
        return app
    known = _built_in_applications()
    if (name := app.strip().lower()) in known:
        return f"udfs.{name}:main"
    near = difflib.get_close_matches(name[:80], known, n=1)
    others = f"use one of {', '.join(known)}, or name a driver as 'lib/mine.py:main'"
    fix = f"did you mean {near[0]!r}?" if near else others
    raise JobFailure(f"app = {app[:80]!r} is not a built-in application: {fix}")
