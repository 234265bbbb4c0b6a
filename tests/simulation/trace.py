"""What happened in a round, and the first promise that it broke."""

import hashlib
import itertools
import logging
from collections import Counter

from tests.simulation.scheduler import current_process


class Broken(Exception):
    """A promise of docs/filesystem.md does not hold."""

    def __init__(self, promise, evidence):
        super().__init__(f"{promise}: {evidence}")


class Trace(logging.Handler):
    """Its digest covers each call with its result, each fault, and the time of each packet."""

    def __init__(self, scheduler, fail, verbose):
        super().__init__()
        self.counts = Counter()
        self.moment = itertools.count(1).__next__  # orders events more finely than the clock
        self._scheduler = scheduler
        self._fail = fail
        self._verbose = verbose
        self._digest = hashlib.sha256()

    @property
    def digest(self):
        return self._digest.hexdigest()

    def note(self, who, *words):
        line = self._line(who, " ".join(map(str, words)))
        self._digest.update(line.encode())

    def call_ended(self, who, call, result):
        outcome = result.strerror if isinstance(result, OSError) else "ok"
        self.counts[f"calls {outcome}"] += 1
        self.note(who, call, "->", result)

    def count_packet(self, now, receiver):
        self._digest.update(b"%a %d" % (now, receiver))

    def emit(self, record):
        """Takes the daemons' logs. They name temporary folders, so the digest leaves them out."""
        process = current_process.get()
        if process and process.alive:
            self._line(process.host.name, f"logs: {self.format(record)}")
            if record.exc_info:
                self._fail(Broken("no daemon meets a bug", self.format(record)))

    def _line(self, who, text):
        line = f"{self._scheduler.now:11.6f} {who:12} {text}"
        if self._verbose:
            print(line)
        return line
