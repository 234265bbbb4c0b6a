"""A job as its program sees it: it opens streams, runs stages over them and publishes some."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, TypedDict, Unpack

import msgspec

from sectorfs.base.sizes import format_size, parse_size
from sphered.api import calls
from sphered.api.channel import DriverChannel
from sphered.api.params import BadInput
from sphered.api.stream import Stream
from sphered.model import requests
from sphered.model.part_names import PartName
from sphered.model.spec import KEYS_FOR_DRIVERS_INPUT, KEYS_FOR_DRIVERS_STAGES, SIZE_KEYS, Stage

AnyPath = str | os.PathLike[str]
Udf = calls.Function | str  # a function, or its name as a spec's `udf` gives it


class StageOptions(TypedDict, total=False):
    """The keys that a spec's stage has too are described in docs/jobs.md."""

    params: Mapping[str, Any]
    name: str
    records: str
    segment_size: int | str
    buckets: int
    key: str | int | list[str | int]
    encoding: str
    separator: str
    quoting: str | bool
    skip_lines: int
    header_rows: int
    combiner: Udf | None
    output_header: bool
    max_failures: int
    retries: int
    files: list[str]
    ok_exit: list[int]
    timeout: float
    memory: int | str
    cpus: int
    speculate: bool
    environment: AnyPath
    read: AnyPath | Sequence[AnyPath]
    env: Mapping[str, object]  # the values are given as text, here and in `sweep`
    sweep: Mapping[str, Iterable[object]]
    keep: str | list[str]
    tasks: int  # with no input: this many empty segments
    only: Iterable[int]  # the segments to run; the others give empty output
    like: Stream | None  # bucket i goes to the node that has this stream's part i
    final: bool  # the output will be published, so is written durably in the first place
    copies: int  # of output that is not final; with one, what is lost is computed again


class Run:
    """A stage that has been started. Whatever waits for it raises its failure."""

    def __init__(self, channel: DriverChannel, stage: str) -> None:
        self._channel = channel
        self._stage = stage
        self._finished: list[tuple[int, Any]] = []
        self._numbers: set[int] = set()
        self._seen = {channel.restarts: 0}  # a restarted job gives its results again, in any order
        self._segments = 0
        self._output: requests.StreamInfo | None = None

    def progress(self) -> float:
        """The share of the segments that have finished. Waits up to a second for news."""
        self._watch(eager=True)
        return 1.0 if self._output else len(self._finished) / max(1, self._segments)

    def as_finished(self) -> Iterator[tuple[int, Any]]:
        """Each segment's number and return value, as soon as it has one."""
        given = 0
        while given < len(self._finished) or not self._output:
            if given == len(self._finished):
                self._watch(eager=True)
            else:
                yield self._finished[given]
                given += 1

    def in_order(self) -> Iterator[Any]:
        """The return values in the order of the input, each as soon as its turn has come."""
        early: dict[int, Any] = {}
        turn = 0
        for number, value in self.as_finished():
            early[number] = value
            while turn in early:
                yield early.pop(turn)
                turn += 1
        yield from (early[number] for number in sorted(early))  # behind one that was not run

    def wait(self, on_progress: Callable[[int, int], object] | None = None) -> Stream:
        """The output. `on_progress` is told the count of finished segments, and of all."""
        while not self._output:
            self._watch(eager=on_progress is not None)
            if on_progress:
                on_progress(len(self._finished), self._segments)
        return Stream(self._channel, self._output, list(self.in_order()))

    def cancel(self) -> None:
        self._channel.call(requests.Release([self._stage]))

    def _watch(self, eager: bool) -> None:
        if self._output:
            return
        restarts = self._channel.restarts
        seen = self._seen.get(restarts, 0)
        news = self._channel.call(requests.WatchStage(self._stage, seen, eager))
        if restarts == self._channel.restarts:
            self._take(news, seen)

    def _take(self, news: requests.StageNews, seen: int) -> None:
        fresh = [each for each in news.results if each.segment not in self._numbers]
        self._finished += [(each.segment, calls.returned(each.value)) for each in fresh]
        self._numbers.update(each.segment for each in fresh)
        self._seen = {self._channel.restarts: seen + len(news.results)}
        self._segments, self._output = news.segments, news.output


class Job:
    """A driver's or script's handle on its job: it opens streams, runs stages and publishes."""

    def __init__(self, channel: DriverChannel) -> None:
        self.channel = channel

    @cached_property
    def _info(self) -> requests.JobInfo:
        return self.channel.call(requests.DescribeJob())

    @property
    def slots(self) -> int:
        """The cluster's SPEs when the job began."""
        return max(1, self._info.slots)

    @property
    def nodes(self) -> int:
        return max(1, self._info.nodes)

    @property
    def segment_size(self) -> int:
        """The spec's, or 0 if it leaves that open."""
        return self._info.stage.segment_size

    @property
    def records(self) -> str:
        """The spec's, or empty if it leaves that open."""
        return self._info.stage.records

    @property
    def patterns(self) -> list[str]:
        """The spec's `input` as it is written."""
        return self._info.patterns

    @property
    def has_output(self) -> bool:
        return bool(self._info.output)

    @cached_property
    def input(self) -> Stream:
        """The spec's `input`, or the output of the stage before."""
        if self._info.input is None:
            raise BadInput("the key 'input' is missing: name a file, folder or glob")
        return Stream(self.channel, self._info.input, options=self._info.stage.text_options)

    def open(self, *paths: AnyPath) -> Stream:
        """Files, folders or globs, as they are now."""
        opened = self.channel.call(requests.OpenStream([self._path(path) for path in paths]))
        return Stream(self.channel, opened, options=self._info.stage.text_options)

    def make(self, *parts: bytes) -> Stream:
        """A stream of a few megabytes that the program has in hand."""
        if sum(map(len, parts)) > requests.MAX_REPLY_BYTES:
            limit = format_size(requests.MAX_REPLY_BYTES)
            raise BadInput(f"`make` takes up to {limit}: write more to a file, and `open` that")
        return Stream(self.channel, self.channel.call(requests.MakeStream(list(parts))))

    def run(self, udf: Udf, *inputs: Stream, **options: Unpack[StageOptions]) -> Stream:
        """Runs `udf(segment, out, **params)` on each segment, and returns the output."""
        return self._run(self._udf_request(udf, inputs, options))

    def command(self, text: str, *inputs: Stream, **options: Unpack[StageOptions]) -> Stream:
        """Like `run`, for a shell command."""
        return self._run(self._request({"command": text}, inputs, options))

    def start(self, udf: Udf, *inputs: Stream, **options: Unpack[StageOptions]) -> Run:
        """Like `run`, without waiting. With several inputs, segment i is part i of each."""
        return Run(self.channel, self.channel.call(self._udf_request(udf, inputs, options)))

    def publish(
        self,
        *streams: Stream,
        path: AnyPath = "",
        merge: bool = False,
        overwrite: bool = False,
        part_name: str = "",
    ) -> None:
        """Makes the streams' parts appear at `path`, or else as the job's output."""
        if part_name and merge:
            raise BadInput("`merge` makes one file, and `part_name` is for a folder: remove one")
        try:
            if part_name:
                PartName(part_name)
        except ValueError as error:
            raise BadInput(str(error)) from None
        ids, place = [stream.id for stream in streams], self._path(path)
        self.channel.call(requests.Publish(ids, place, merge, overwrite, part_name=part_name))

    def release(self, *streams: Stream) -> None:
        """Frees the space of stages' outputs before the job ends."""
        self.channel.call(requests.Release([stream.id for stream in streams]))

    def _path(self, path: AnyPath) -> str:
        return os.fspath(path)

    def _run(self, request: requests.StartStage) -> Stream:
        stage, news = self.channel.call(requests.RunStage(request))
        run = Run(self.channel, stage)
        run._take(news, 0)
        return run.wait()

    def _udf_request(
        self, udf: Udf, inputs: tuple[Stream, ...], options: StageOptions
    ) -> requests.StartStage:
        combiner = options.get("combiner")
        if isinstance(udf, str):
            return self._request({"udf": udf}, inputs, options)
        if isinstance(combiner, str):
            raise BadInput("give both the UDF and its combiner as functions, or both by name")
        name = options.get("name") or getattr(udf, "__name__", "")
        options["params"] = calls.packed(partial(udf, **options.get("params", {})), combiner)
        options["combiner"] = calls.COMBINE if combiner else None
        return self._request({"udf": calls.CALL, "name": name}, inputs, options)

    def _request(
        self, program: dict[str, str], inputs: tuple[Stream, ...], options: StageOptions
    ) -> requests.StartStage:
        if unknown := options.keys() - StageOptions.__annotations__.keys():
            raise BadInput(f"a stage has no option {min(unknown)!r}: a UDF's own go in `params`")
        if not all(isinstance(stream, Stream) for stream in inputs):
            raise BadInput("a stage's inputs are streams: make one of files with `open`")
        if callable(options.get("combiner")):
            raise BadInput("give both the UDF and its combiner as functions, or both by name")
        like, only = options.pop("like", None), options.pop("only", None)
        return requests.StartStage(
            inputs=[
                requests.StreamInput(each.id, each.memory_name, each.is_whole) for each in inputs
            ],
            tasks=options.pop("tasks", 0),
            only=None if only is None else sorted(map(int, only)),
            like=like.id if like else "",
            final=options.pop("final", False),
            copies=options.pop("copies", 0),
            stage=self._stage(inputs, {**options, **program}),
        )

    def _stage(self, inputs: tuple[Stream, ...], given: dict[str, Any]) -> Stage:
        source = self._info.input
        reads_input = inputs and source and inputs[0].id == source.id
        inherited = KEYS_FOR_DRIVERS_STAGES + (KEYS_FOR_DRIVERS_INPUT if reads_input else ())
        fields = {key: getattr(self._info.stage, key) for key in inherited}
        fields |= msgspec.structs.asdict(inputs[0].options) if inputs else {}
        fields |= {key: value for key, value in given.items() if value is not None}
        fields["files"] = [self._path(path) for path in fields["files"]]
        for key in ("key", "keep", "read"):
            if isinstance(fields.get(key), str | int | os.PathLike):
                fields[key] = [fields[key]]
        fields["read"] = [self._path(path) for path in fields["read"]]
        fields["environment"] = self._path(fields["environment"])
        fields["env"] = {name: str(value) for name, value in fields["env"].items()}
        if "sweep" in fields:
            fields["sweep"] = _as_text(fields["sweep"])
        try:
            for key in fields.keys() & SIZE_KEYS:
                fields[key] = parse_size(fields[key])
            stage = msgspec.convert(fields, Stage)
        except ValueError as error:
            raise BadInput(f"an option of the stage is wrong: {error}") from None
        stage.check()
        return stage


def _as_text(sweep: Mapping[str, Iterable[object]]) -> dict[str, list[str]]:
    for name, values in sweep.items():
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            raise BadInput(f"`sweep` takes a list of values for {name!r}: one value goes in `env`")
    return {name: list(map(str, values)) for name, values in sweep.items()}
