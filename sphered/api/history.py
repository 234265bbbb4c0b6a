"""What a script must ask again when its job is restarted. No I/O happens here.

A stream is remembered until it is released and no other is made from it. Past the limits, the
one that has gone unused for longest is forgotten, and is lost only if the job is then restarted.
"""

from collections import Counter, OrderedDict
from dataclasses import dataclass

MAX_STEPS = 4096
MAX_BYTES = 64 << 20


@dataclass(slots=True)
class PastRequest:
    stream: str
    request: bytes
    sources: frozenset[str]
    ended: bool = False  # a stage that the script has seen end
    released: bool = False


class History:
    """The requests that made a script's live streams, in the order in which to repeat them."""

    def __init__(self) -> None:
        self.steps: dict[str, PastRequest] = {}  # each after its sources
        self.has_forgotten = False
        self._by_use: OrderedDict[str, PastRequest] = OrderedDict()
        self._dependents: Counter[str] = Counter()
        self._size = 0

    def add(self, step: PastRequest) -> None:
        if not step.sources <= self.steps.keys():  # so it could not be made again
            return
        self.steps[step.stream] = self._by_use[step.stream] = step
        self._dependents.update(step.sources)
        self._size += len(step.request)
        while len(self.steps) > MAX_STEPS or self._size > MAX_BYTES:
            self.has_forgotten = True
            self._drop(next(name for name in self._by_use if not self._dependents[name]))

    def use(self, stream: str) -> None:
        if stream in self.steps:
            self._by_use.move_to_end(stream)

    def end(self, stream: str) -> None:
        if stream in self.steps:
            self.steps[stream].ended = True

    def release(self, stream: str) -> None:
        if stream in self.steps:
            self.steps[stream].released = True
            if not self._dependents[stream]:
                self._drop(stream)

    def _drop(self, stream: str) -> None:
        unwanted = [stream]
        while unwanted:
            step = self.steps.pop(unwanted.pop())
            del self._by_use[step.stream], self._dependents[step.stream]
            self._size -= len(step.request)
            for source in step.sources:
                self._dependents[source] -= 1
                if self.steps[source].released and not self._dependents[source]:
                    unwanted.append(source)
