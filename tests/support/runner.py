"""The segment runner in the test's own process, on bytes in memory."""

import inspect
import sys
import textwrap
from collections import defaultdict

from msgspec.structs import replace

from sectorfs.wire.framing import pack
from sphered.model.protocol import Command, Input, InputSource, Task, Udf
from sphered.records import plan
from sphered.records.boundaries import survey
from sphered.records.formats import Format, TextOptions
from sphered.records.text import HEAD, why_not_plain
from sphered.runner.folders import TaskFolders
from sphered.runner.inputs import Content
from sphered.runner.local import LocalTaskIO
from sphered.runner.objects import Objects
from sphered.runner.run import run_task
from sphered.runner.sources import InputContext, StoredSource
from sphered.runner.task_io import WINDOW, Lane

BOX = WINDOW + (1 << 20)


def source_of(*functions):
    """A script with these functions, which must import what they need themselves."""
    return "\n\n".join(textwrap.dedent(inspect.getsource(function)) for function in functions)


class Bench:
    """Its boxes are small, so that little data overflows them."""

    def __init__(self, folder):
        self.folder = folder
        self.files = folder / "files"
        self.files.mkdir()
        self.memory = 0
        self.lanes = defaultdict(bytearray)
        self.largest_read = 0
        self.port = LocalTaskIO(self._read, self._write, BOX)
        self._contents = []

    def source(self, content, name=b"/data/in"):
        self._contents.append(content)
        return InputSource(len(self._contents) - 1, name, len(content))

    def input(self, content, records="lines", name=b"/data/in", **fields):
        return Input(self.source(content, name), records=records, **fields)

    def content(self, given):
        return Content(self._reading(), given)

    def inputs(self, data, records, segment_size, *, name=b"/data/in", index=None, **keys):
        """A file's segments, planned as sphered plans them."""
        format, source = Format.parse(records), self.source(data, name)
        options = TextOptions.parse(**keys)
        if format.is_text and why_not_plain(name, data[:HEAD], options):
            segment_size = len(data)
        ranges = plan.cut(format, name, len(data), segment_size)
        index = index if index is None else self.source(index, name + b".idx")
        inputs = [Input(source, *each, records, index, options=options) for each in ranges]
        if not plan.needs_survey(format):
            return inputs
        stored = StoredSource(self._reading(), source)
        states = plan.states_from(format, [survey(given, stored) for given in inputs[:-1]])
        return [
            replace(given, state=state, end_state=end_state)
            for given, state, end_state in zip(inputs, states, [*states[1:], 0], strict=False)
        ]

    def segments(self, *arguments, **keys):
        contents = map(self.content, self.inputs(*arguments, **keys))
        return (content for content in contents if content.span)

    def run(self, program, *inputs, **fields):
        self.lanes.clear()
        task = Task(program, inputs=list(inputs), **fields)
        space = TaskFolders(self.folder, self.files, self.memory)
        path, modules = list(sys.path), set(sys.modules)
        try:
            return run_task(task, self.port, Objects(self.port), space)
        finally:
            sys.path[:] = path
            for name in set(sys.modules) - modules:
                if str(self.files) in str(getattr(sys.modules[name], "__file__", "")):
                    del sys.modules[name]

    def command(self, text, *inputs, ok_exit=(0,), **fields):
        return self.run(Command(text, ok_exit), *inputs, **fields)

    def script(self, function):
        (self.files / f"{function.__name__}.py").write_text(source_of(function))
        return f"{function.__name__}.py:{function.__name__}"

    def udf(self, function, *inputs, params=None, **fields):
        name = function if isinstance(function, str) else self.script(function)
        return self.run(Udf(name, pack(params or {})), *inputs, **fields)

    def output(self, outcome, bucket=0, lane=Lane.DATA):
        assert not outcome.failure
        return bytes(self.lanes[lane, bucket])

    def _reading(self):
        return InputContext(self.port, Objects(self.port), self.folder, self.memory)

    def _read(self, source, start, into):
        self.largest_read = max(self.largest_read, len(into))
        into[:] = memoryview(self._contents[source])[start : start + len(into)]

    def _write(self, lane, number, data):
        self.lanes[lane, number] += data
