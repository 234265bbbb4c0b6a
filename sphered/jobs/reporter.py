"""What a job reports to its owner, kept within fixed bounds. No I/O happens here."""

import re
import time
from collections import deque
from collections.abc import Callable

import msgspec

from sphered.jobs.recorder import Recorder
from sphered.model.protocol import Printed
from sphered.model.status import JobState, JobStatus, StageStatus

LOG_HEAD = 256 << 10  # a log keeps its start and its end
LOG_TAIL = 768 << 10
MAX_SKIPPED_BYTES = 16 << 20
MAX_REASON = 16 << 10
MAX_REASON_LISTED = 1000
MAX_STAGES_LISTED = 100
MAX_NOTES = 10

_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Programs' output as text, with nothing that a terminal would act on."""
    lines = text.replace("\r\n", "\n")
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], lines)


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"


class JobReporter:
    """Holds a run's status, log, skipped segments and attempts until they are written out."""

    def __init__(self, submitted: float, clock: Callable[[], float] = time.time) -> None:
        self.status = JobStatus(submitted=submitted)
        self.attempts = Recorder(lambda: clock() - submitted)
        self.stages_ahead = 0  # that are known of, or guessed at, and have not begun
        self._clock = clock
        self._last_source: object = None  # of the log's last entry
        self._head = bytearray()
        self._tail: deque[bytes] = deque()
        self._tail_size = 0
        self._left_out = 0
        self._skipped = bytearray()
        self._unlisted = 0
        self._gauges: dict[int, Callable[[], None]] = {}

    def say(self, event: str, output: str = "") -> None:
        """Logs an event. Further lines are indented, so they cannot pass for events."""
        stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._clock()))
        text = printable(f"{event}\n{output}".rstrip()).replace("\n", "\n    ")
        self.append(f"{stamp} {text}\n".encode())

    def quote(self, source: object, event: str, output: str) -> None:
        """Like `say`, but goes on from the last entry if that has the same source."""
        if source is self._last_source:
            lines = printable(output).removesuffix("\n").replace("\n", "\n    ")
            self.append(f"    {lines}\n".encode())
        else:
            self.say(event, output)
        self._last_source = source

    def append(self, entry: bytes) -> None:
        self._last_source = None
        if not self._tail and not self._left_out and len(self._head) + len(entry) <= LOG_HEAD:
            self._head += entry
            return
        self._tail.append(entry[-LOG_TAIL:])
        self._tail_size += len(self._tail[-1])
        self._left_out += len(entry) - len(self._tail[-1])
        while self._tail_size > LOG_TAIL:
            dropped = len(self._tail.popleft())
            self._tail_size -= dropped
            self._left_out += dropped

    def skip(self, reason: str) -> None:
        self.say(f"skipped: {reason}")
        if len(self._skipped) > MAX_SKIPPED_BYTES:
            self._unlisted += 1
            return
        line = " | ".join(filter(None, map(str.strip, printable(reason).split("\n"))))
        self._skipped += f"{shortened(line, MAX_REASON_LISTED)}\n".encode()

    def start(self) -> None:
        """Begins the job, or begins it again from what is committed."""
        self.status.state = JobState.RUNNING
        self.status.started = self.status.started or round(self._clock(), 3)
        self.status.stages, self.status.earlier_stages = [], 0
        self._skipped, self._unlisted = bytearray(), 0

    def add_stage(self, name: str) -> StageStatus:
        stages = self.status.stages
        name = printable(name[:200]) or f"stage {self.status.earlier_stages + len(stages) + 1}"
        stages.append(stage := StageStatus(name, JobState.RUNNING))
        if len(stages) > MAX_STAGES_LISTED:
            del stages[0]
            self.status.earlier_stages += 1
        return stage

    def note(self, stage: StageStatus, text: str) -> None:
        if len(stage.notes) < MAX_NOTES:
            stage.notes.append(printable(text))
            self.say(f"{stage.name}: {text}")

    def gauge(self, stage: StageStatus, update: Callable[[], None] | None) -> None:
        """`update` brings the stage's counters up to date, before each time that they are read."""
        if update:
            self._gauges[id(stage)] = update
        else:
            self._gauges.pop(id(stage))()

    def end(self, state: JobState, reason: str = "") -> None:
        status = self.status
        status.state, status.ended = state, round(self._clock(), 3)
        status.error = shortened(printable(reason), MAX_REASON) or None
        for stage in status.stages:
            if stage.state is JobState.RUNNING:
                stage.state = JobState.CANCELLED
        self.attempts.end_all()
        took = status.ended - (status.started or status.submitted)
        self.say(f"{state} after {took:.2f} s", status.error or "")

    def status_text(self) -> bytes:
        for update in self._gauges.values():
            update()
        status = self.status
        finished = status.earlier_stages + sum(stage.progress for stage in status.stages)
        stages = status.earlier_stages + len(status.stages) + self.stages_ahead
        reached = 1.0 if status.state is JobState.DONE else min(finished / max(stages, 1), 0.99)
        status.progress = max(status.progress, round(reached, 4))
        return msgspec.json.format(msgspec.json.encode(status)) + b"\n"

    def log_text(self) -> bytes:
        gap = b"[%d bytes of this log are left out]\n" % self._left_out if self._left_out else b""
        return b"".join([self._head, gap, *self._tail])

    def skipped_text(self) -> bytes:
        rest = b"and %d more\n" % self._unlisted if self._unlisted else b""
        return b"".join(sorted(self._skipped.splitlines(keepends=True))) + rest


class StderrLogger:
    """Puts one attempt's standard error in the log as it comes, each character once."""

    def __init__(self, reporter: JobReporter, heading: str) -> None:
        self._reporter = reporter
        self._heading = heading
        self._logged = 0

    def add(self, printed: Printed) -> None:
        new = printed.end - self._logged
        if new <= 0 or not printed.text:
            return
        missed = new - len(printed.text)
        gap = f"[{missed} characters are left out]\n" if missed > 0 else ""
        self._reporter.quote(self, self._heading, gap + printed.text[-new:])
        self._logged = printed.end
