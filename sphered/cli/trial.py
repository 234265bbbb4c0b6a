"""Running one segment of a spec on this machine, on the files of a mount.

A segment of a later stage needs the whole output of the stage before it, so those stages run first.
"""

import contextlib
import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import trio
from msgspec.structs import replace

from sectorfs.base.sizes import counted
from sphered.cli.mounted_paths import Mounted
from sphered.cli.trial_files import LocalBuckets, LocalResults, TrialFiles
from sphered.cli.trial_sandbox import TrialSandbox, WriteLane, local_config, view_binds
from sphered.jobs.matching import Match, SearchedPaths, match, match_all
from sphered.jobs.pairing import find_companions
from sphered.jobs.planning.program import ProgramPlanner
from sphered.jobs.planning.segments import InputRange, PlannedSegment, StageInput, empty_segments
from sphered.jobs.planning.stage import StagePlanner, SurveyPlanner, default_segment_size
from sphered.jobs.stage_output import output_of
from sphered.jobs.streams import Span, StoredPart, StoredStream, attach_companions, size_of
from sphered.jobs.view_search import FoundView, find_view
from sphered.model.protocol import MakeIndex, Task, TaskView, Udf
from sphered.model.spec import Spec, Stage
from sphered.records.formats import INDEX_SUFFIX
from sphered.runner.folders import TaskFolders
from sphered.runner.local import LocalTaskIO
from sphered.runner.objects import Objects
from sphered.runner.run import run_task
from sphered.runner.task_io import Failed, Lane, TaskOutcome
from sphered.runner.variables import enter_environment, import_from
from sphered.spe.failures import describe_failure, describe_segment

OnOutcome = Callable[[TaskOutcome], object]


@dataclass
class _Program:
    task: Task
    folders: TaskFolders
    view: FoundView | None = None
    is_trusted: bool = False  # it is Sphere's own


class Trial:
    """Plans a spec's stages with sphered's own planners, and runs one segment of one of them."""

    def __init__(
        self, spec: Spec, namespace: Mounted, scratch: Path, *, cuts: Sequence[int], confined: bool
    ) -> None:
        """`cuts` has the default segment size of each stage, or 0 for that with one SPE."""
        self._spec = spec
        self._namespace = namespace
        self._scratch = scratch
        self._cuts = dict(enumerate(cuts))
        self._is_confined = confined
        self._files = TrialFiles()

    def run(self, stage: int, segment: int) -> tuple[Task, TaskOutcome]:
        """Both count from 0. The segment's output goes to standard output."""
        stages = self._spec.stages
        if stage >= len(stages):
            raise Failed(f"there is no stage {stage + 1}: the spec has {len(stages)}")
        if any(each.app for each in stages[: stage + 1]):
            raise Failed("an `app` has no one segment to try: use `sphere run`")
        programs = [trio.run(self._prepare, each) for each in stages[: stage + 1]]
        stream = trio.run(self._find_input) if self._spec.input else None
        for earlier in range(stage):
            stream = self._run_stage(earlier, programs[earlier], stream)
        segment = 0 if stages[stage].records == "all" else segment
        segments = self._plan(stage, stream, segment)
        if segments[segment].failure:
            raise Failed(segments[segment].failure)
        task = segments[segment].task(programs[stage].task, segment, self._files.source)
        _say(f"Segment {segment} of {len(segments)}: {describe_segment(task)}")
        return task, self._run_one(
            programs[stage], task, functools.partial(_print, sys.stdout.buffer)
        )

    def _run_stage(
        self, number: int, program: _Program, given: StoredStream | None
    ) -> StoredStream:
        stage, segments = self._spec.stages[number], self._plan(number, given)
        _say(f"Running {counted(len(segments), 'segment')} of stage {number + 1} first.")
        results = LocalResults(self._files, self._new_folder() / "output", program.task, segments)

        def commit(outcome: TaskOutcome) -> None:
            failure = segments[len(results.commits)].failure or outcome.failure
            results.commit(replace(outcome, failure=failure))
            if failure and sum(bool(n.failure) for n, _ in results.commits) > stage.max_failures:
                raise Failed(f"stage {number + 1}: {failure}")

        # A segment that is known to fail gets a task that does nothing.
        tasks = (
            replace(each.task(program.task, at, self._files.source), check_only=bool(each.failure))
            for at, each in enumerate(segments)
        )
        self._run_all(program, tasks, results.write, commit)
        return output_of(stage, results, LocalBuckets(results) if stage.buckets else None)

    def _plan(
        self, number: int, stream: StoredStream | None, only: int | None = None
    ) -> list[PlannedSegment]:
        """With `only`, no other segment need be ready to run."""
        stage = self._spec.stages[number]
        segments = self._cut(number, StageInput(stream)) if stream else empty_segments(stage)
        deciding = segments
        if only is not None:
            if only >= len(segments):
                raise Failed(f"there is no segment {only}: the stage has {len(segments)}")
            # Only the ranges of its own file, up to its end, decide where its records lie.
            deciding = segments if segments[only].in_step else segments[: only + 2]
            deciding = [each for each in deciding if each.part is segments[only].part]
        survey = SurveyPlanner(deciding)
        program = self._own_program(survey.task)
        tasks = (each.task(survey.task, 0, self._files.source) for each in survey.surveys)
        survey.apply(self._run_one(program, task, lambda *_: None).value for task in tasks)
        return segments

    def _cut(self, number: int, given: StageInput) -> list[PlannedSegment]:
        stage = self._spec.stages[number]
        size = self._cuts.get(number) or default_segment_size(stage, given, slots=1)
        planner = StagePlanner(stage, [given], size)
        for part in given.stream.parts if planner.needs_indexes(given) else ():
            self._make_index(part)
        parts, wanted = planner.heads_wanted()
        for part in parts:
            self._files.read(part, 0, head := memoryview(bytearray(min(wanted, part.size))))
            planner.see_head(part, bytes(head))
        return planner.plan().segments

    def _make_index(self, part: StoredPart) -> None:
        if not part.lengths or part.absent:
            return
        lengths = StoredPart(part.name, size_of(part.lengths()), part.lengths)
        segment, shared = PlannedSegment([InputRange.of_all(lengths)]), Task(MakeIndex())
        results = LocalResults(self._files, self._new_folder() / "index", shared, [segment])
        task = segment.task(shared, 0, self._files.source)
        results.commit(self._run_one(self._own_program(shared), task, results.write))
        spans = results.data(0)
        part.index = StoredPart(part.name + INDEX_SUFFIX, size_of(spans), spans.copy)

    def _run_one(self, program: _Program, task: Task, write: WriteLane) -> TaskOutcome:
        outcomes: list[TaskOutcome] = []
        self._run_all(program, [task], write, outcomes.append)
        if outcomes[0].failure:
            raise Failed(outcomes[0].failure)
        return outcomes[0]

    def _run_all(
        self, program: _Program, tasks: Iterable[Task], write: WriteLane, on_outcome: OnOutcome
    ) -> None:
        if self._is_confined and not program.is_trusted:
            trio.run(self._run_confined, program, tasks, write, on_outcome)
            return
        io, before = LocalTaskIO(self._files.read_source, write), dict(os.environ)
        try:
            enter_environment(program.task.environment, program.task.env)
            if isinstance(program.task.program, Udf) or program.task.combiner:
                import_from(program.task.environment)
            for task in tasks:
                with contextlib.redirect_stdout(sys.stderr):
                    outcome = run_task(task, io, Objects(io), program.folders)
                failure = outcome.failure and describe_failure(task, outcome.failure)
                on_outcome(replace(outcome, failure=failure))
        finally:
            os.environ.clear()
            os.environ.update(before)

    async def _run_confined(
        self, program: _Program, tasks: Iterable[Task], write: WriteLane, on_outcome: OnOutcome
    ) -> None:
        config, mount = local_config(self._scratch), self._namespace.mount
        view = view_binds(program.view, mount, self._new_folder() / "view") if program.view else ()
        files, read = program.folders.files, self._files.read_source
        async with TrialSandbox.open(config, view, files, read) as sandbox:
            for task in tasks:
                on_outcome(await sandbox.run(task, write))

    async def _find_input(self) -> StoredStream:
        namespace, patterns = self._namespace, self._spec.input
        companions = self._spec.stages[0].companions
        files = await match_all(namespace, patterns, SearchedPaths())
        files += await find_companions(namespace, files, patterns, companions, SearchedPaths())
        parts = [self._part(await namespace.check_index(file)) for file in files]
        return StoredStream("", attach_companions(parts, len(companions)))

    async def _prepare(self, stage: Stage) -> _Program:
        planner, folders = ProgramPlanner(stage, self._namespace.bare, {}), self._new_task_folders()
        for key, pattern in planner.files_wanted():
            files = await match(self._namespace, key, pattern, SearchedPaths(), everything=True)
            planner.attach(key, pattern, [self._part(file) for file in files])
        for name, part in planner.files.items():
            copy = folders.files / os.fsdecode(name)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._files.path_of(part), copy)
            copy.chmod(0o555 if part.mode & 0o100 else 0o444)
        for folder, _, _ in os.walk(folders.files):
            os.chmod(folder, 0o755)
        # Outside a sandbox, the search for $SPHERE_TASK would take in the whole mount.
        task = replace(planner.task(), reuse=self._spec.reuses and self._is_confined)
        if not (stage.environment or stage.read):
            return _Program(task, folders)
        view = await find_view(self._namespace, stage)
        task = replace(task, environment=view.environment, view=TaskView(view.mounts, []))
        return _Program(task, folders, view)

    def _own_program(self, task: Task) -> _Program:
        return _Program(task, self._new_task_folders(), is_trusted=True)

    def _new_task_folders(self) -> TaskFolders:
        (files := (top := self._new_folder()) / "files").mkdir()
        return TaskFolders(top, files)

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def _part(self, file: Match) -> StoredPart:
        def content(path: bytes, size: int) -> Callable[[], list[Span]]:
            whole = self._files.add(self._namespace.mount / os.fsdecode(path), size)
            return [Span(whole, 0, size)].copy

        size, mode = file.attr.size, file.attr.mode
        part = StoredPart(file.name, size, content(file.path, size), file.relative, file.name, mode)
        index = None
        if file.idx:
            size = file.idx.size
            index = StoredPart(
                file.name + INDEX_SUFFIX, size, content(file.path + INDEX_SUFFIX, size)
            )
        part.set_index(index, file.index_fault)
        return part


def _say(text: str) -> None:
    print(text, file=sys.stderr)


def _print(output: IO[bytes], lane: Lane, number: int, data: memoryview) -> None:
    if lane is Lane.DATA:
        try:
            output.write(data)
            output.flush()
        except BrokenPipeError:  # as after `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())
