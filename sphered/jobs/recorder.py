"""Keeping the record of attempts within its bounds. No I/O happens here.

Totals are exact. Once there are too many bars, short neighbours on one SPE are joined, so that
long attempts and troubled ones are the last to lose their own.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter

from msgspec.structs import replace

from sphered.model.record import Bar, Cause, Ending, Flow, HostTotals, Notable, Record, StageTotals
from sphered.scheduler.work import Node

MAX_BARS = 4000
BARS_AFTER_JOINING = 3000
MAX_LANES = 1024  # each may come to two bars that cannot be joined
MAX_HOSTS = 512
MAX_STAGES = 100
MAX_FLOWS = 400
MAX_INCIDENTS = 200
MAX_TAKE_OVERS = 100
SLOWEST_KEPT = 5
MAX_TEXT = 200
OTHERS = "(others)"


@dataclass(eq=False, slots=True)
class Trace:
    """What is learnt of one attempt as it goes."""

    stage: str
    node: Node
    segment: int
    cause: Cause = Cause.FIRST
    describe: Callable[[], str] = str
    ending: Ending = Ending.STOPPED
    why: str = ""
    count: int = 1  # a batch counts as an attempt at each segment that it finished
    bytes_read: int = 0
    bytes_local: int = 0
    bytes_written: int = 0
    read_from: Counter[str] = field(default_factory=Counter)  # other nodes, by site
    written_to: Counter[str] = field(default_factory=Counter)


def site_of(location: str) -> str:
    return location.strip("/").partition("/")[0]


class Recorder:
    """Collects the attempts of one job into the `Record` that `sphere report` draws."""

    def __init__(self, elapsed: Callable[[], float]) -> None:
        self._elapsed = elapsed
        self._running: dict[Trace, Bar] = {}
        self._taken: defaultdict[int, set[int]] = defaultdict(set)  # each host's busy lanes
        self._grain = 1
        self._adopt(Record())

    def carry_on(self, earlier: Record) -> None:
        """Takes over from the record that another sphered last wrote."""
        self._adopt(earlier)
        interrupted = [bar for bar in earlier.bars if bar.ending is Ending.RUNNING]
        earlier.take_overs = [*earlier.take_overs[-MAX_TAKE_OVERS + 1 :], self._now()]
        for bar in interrupted:
            bar.ending = Ending.LOST
            self._add_up(bar)
            self._note_incident(bar, lambda: "", "sphered was lost")

    def begin(self, trace: Trace) -> None:
        record, node, now = self._record, trace.node, self._now()
        host = _place(self._hosts, node.name, MAX_HOSTS)
        if host == len(record.hosts):
            name = _text(node.name) if host < MAX_HOSTS else OTHERS
            record.hosts.append(HostTotals(_text(node.location), node.slots, name=name))
        stage = _place(self._stages, trace.stage, MAX_STAGES)
        if stage == len(record.stages):
            name = _text(trace.stage) if stage < MAX_STAGES else OTHERS
            record.stages.append(StageTotals(now, now, name=name))
        lane = next(lane for lane in itertools.count() if lane not in self._taken[host])
        self._taken[host].add(lane)
        if len(self._lanes) < MAX_LANES:
            self._lanes.add((host, lane))
        self._running[trace] = Bar(host, lane, stage, now, 0, trace.segment, trace.cause)

    def end(self, trace: Trace) -> None:
        if not (bar := self._running.pop(trace, None)):
            return
        record = self._record
        self._taken[bar.host].remove(bar.lane)
        bar.length, bar.ending = max(self._now() - bar.start, 0), trace.ending
        bar.count = trace.count
        bar.away = bar.count * (2 * trace.bytes_local < trace.bytes_read)
        self._add_up(bar)
        self._count_bytes(bar, trace)
        if bar.cause is not Cause.FIRST or bar.ending in (Ending.LOST, Ending.FAILED):
            self._note_incident(bar, trace.describe, trace.why)
        slowest = record.stages[bar.stage].slowest
        is_slow = len(slowest) < SLOWEST_KEPT or bar.length > slowest[-1].bar.length
        if is_slow and bar.count == 1:
            slowest.append(Notable(bar, _text(trace.describe())))
            slowest.sort(key=attrgetter("bar.length"), reverse=True)
            del slowest[SLOWEST_KEPT:]
        if (bar.host, bar.lane) not in self._lanes:
            record.undrawn += 1
            return
        record.bars.append(bar)
        if len(record.bars) > MAX_BARS:
            self._join_bars()

    def end_all(self) -> None:
        """Ends the attempts that still run, since the job's last status does not wait for them."""
        for trace in list(self._running):
            self.end(trace)

    def snapshot(self) -> Record:
        """Returns the record as it stands. Use it at once, since it shares parts that change."""
        now = self._now()
        running = [
            replace(bar, length=max(now - bar.start, 0), ending=Ending.RUNNING)
            for bar in self._running.values()
            if (bar.host, bar.lane) in self._lanes
        ]
        bars = [*self._record.bars, *running]
        return replace(self._record, bars=bars, flows=list(self._flows.values()))

    def _now(self) -> int:
        return max(round(self._elapsed() * 1000), 0)

    def _adopt(self, record: Record) -> None:
        self._record = record
        del record.bars[MAX_BARS + MAX_LANES :]
        self._hosts = {host.name: number for number, host in enumerate(record.hosts)}
        self._stages = {stage.name: number for number, stage in enumerate(record.stages)}
        self._flows = {(flow.source, flow.target): flow for flow in record.flows}
        self._lanes = {(bar.host, bar.lane) for bar in record.bars}

    def _add_up(self, bar: Bar) -> None:
        stage = self._record.stages[bar.stage]
        stage.end = max(stage.end, bar.end)
        # Only the last segment of a batch can have ended in another way.
        if done := bar.count - (bar.ending is not Ending.DONE):
            stage.note_duration(bar.length / bar.count, done)
        for totals in (stage, self._record.hosts[bar.host]):
            totals.attempts += bar.count
            totals.done += done
            totals.duplicates += bar.cause is Cause.DUPLICATE
            totals.retries += bar.cause in (Cause.RETRY, Cause.RECOMPUTE)
            totals.failed += bar.ending in (Ending.LOST, Ending.FAILED)
            totals.busy += bar.length

    def _count_bytes(self, bar: Bar, trace: Trace) -> None:
        for totals in (self._record.stages[bar.stage], self._record.hosts[bar.host]):
            totals.bytes_read += trace.bytes_read
            totals.bytes_local += trace.bytes_local
            totals.bytes_written += trace.bytes_written
        here = site_of(trace.node.location)
        for site, size in trace.read_from.items():
            self._flow(site, here).read += size
        for site, size in trace.written_to.items():
            self._flow(here, site).written += size

    def _flow(self, source: str, target: str) -> Flow:
        key = source, target
        if key not in self._flows and len(self._flows) >= MAX_FLOWS:
            key = OTHERS, OTHERS
        return self._flows.setdefault(key, Flow(*key))

    def _note_incident(self, bar: Bar, describe: Callable[[], str], why: str) -> None:
        """The first ones are kept, and the latest, which is often what ended the job."""
        incidents = self._record.incidents
        if len(incidents) >= MAX_INCIDENTS:
            incidents.pop()
            self._record.more_incidents += 1
        incidents.append(Notable(bar, _text(describe()), _text(why)))

    def _join_bars(self) -> None:
        bars = sorted(self._record.bars, key=attrgetter("host", "lane", "start"))
        span = max(bar.end for bar in bars)
        while len(bars := _joined(bars, self._grain)) > BARS_AFTER_JOINING and self._grain <= span:
            self._grain *= 2
        self._record.bars = bars


def _joined(bars: list[Bar], grain: int) -> list[Bar]:
    """Joins those of one lane and kind that are shorter than `grain` and start within one."""
    joined: dict[object, Bar] = {}
    for number, bar in enumerate(bars):
        is_short = bar.length < grain or bar.count > 1
        key = (bar.host, bar.lane, bar.is_plain, bar.start // grain) if is_short else number
        if first := joined.get(key):
            length = max(first.end, bar.end) - first.start
            away, count = first.away + bar.away, first.count + bar.count
            ending = max(first.ending, bar.ending)
            bar = replace(first, length=length, away=away, count=count, ending=ending)
        joined[key] = bar
    return list(joined.values())


def _place(places: dict[str, int], name: str, most: int) -> int:
    """Returns the name's number. All names after the first `most` share the number `most`."""
    if (name := _text(name)) not in places and len(places) < most:
        places[name] = len(places)
    return places.get(name, most)


def _text(text: str) -> str:
    return text[:MAX_TEXT].encode(errors="replace").decode()
