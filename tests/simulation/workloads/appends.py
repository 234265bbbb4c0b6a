"""Programs on all mounts append lines to a file. No line is lost, mixed, repeated or reordered."""

import os
from collections import Counter
from dataclasses import dataclass, field

import trio

from tests.simulation.trace import Broken
from tests.simulation.workloads.base import Workload

PROMISE = "appends are atomic"
LINES_PER_FILE = 30


@dataclass
class Log:
    name: bytes
    before: dict = field(default_factory=dict)  # for each line, the one that its program wrote last
    safe: set = field(default_factory=set)  # the lines that close has returned for
    writes: Counter = field(default_factory=Counter)  # by mount: how many have begun
    ended: Counter = field(default_factory=Counter)


class Appends(Workload):
    def __init__(self, world, folder):
        super().__init__(world, folder)
        self._logs = [Log(b"0")]

    def actors(self):
        return [(self._append, 1.0)] * 3 + [(self._follow, 2.0)]

    async def verify(self):
        for log in self._logs:
            await self._read(log, settled=True)

    async def _append(self):
        if len(self._logs[-1].before) >= LINES_PER_FILE:
            self._logs.append(Log(b"%d" % len(self._logs)))
        log, program, lines = self._logs[-1], await self.program(), []
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        async with program.opened(self.folder, log.name, flags) as file:
            for _ in range(self.chance.randint(1, 3)):
                line = b"%d " % self.number() * self.chance.randint(1, 20) + b"\n"
                log.before[line] = lines[-1] if lines else None
                lines.append(line)
                log.writes[program.mount] += 1
                try:
                    await program.write(file, line)
                finally:
                    log.ended[program.mount] += 1
                await trio.sleep(self.chance.choice([0, 0.01, 0.3]))
        log.safe.update(lines)

    async def _follow(self):
        await self._read(self._logs[-1])

    async def _read(self, log, settled=False):
        program, safe, seen = await self.program(), set(log.safe), set()
        ended = log.ended[program.mount]
        content = await program.read_file(self.folder, log.name) or b""
        # The kernel accepts no new size while a write on its own host is extending the file.
        may_stop_short = log.writes[program.mount] > ended
        where = f"in {log.name} as {program.name} read it"
        lines = content.splitlines(keepends=True)
        # A read that overlaps an append may end at any earlier size.
        if lines and not settled and not lines[-1].endswith(b"\n"):
            start = lines.pop()
            if not any(line.startswith(start) for line in log.before):
                raise Broken(PROMISE, f"nobody wrote the end {start} {where}")
        for line in lines:
            if line not in log.before:
                raise Broken(PROMISE, f"nobody wrote the line {line} {where}")
            if line in seen:
                raise Broken(PROMISE, f"{line} is twice {where}")
            if log.before[line] and log.before[line] not in seen:
                raise Broken(PROMISE, f"{line} does not follow {log.before[line]} {where}")
            seen.add(line)
        if (lost := safe - seen) and not may_stop_short:
            raise Broken(PROMISE, f"{sorted(lost)} were closed, and are not {where}")
        self.checked("an appended file")
