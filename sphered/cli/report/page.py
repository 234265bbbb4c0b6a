"""The report: one HTML page that loads nothing and runs nothing."""

import time
from collections.abc import Iterable, Sequence
from importlib import resources

from sectorfs.base.sizes import format_size
from sphered.cli.report.timeline import natural_order, timeline
from sphered.cli.report.words import CAUSES, ENDINGS, Markup, duration, share, tag
from sphered.model.record import AttemptTotals, Bar, Ending, Notable, Record
from sphered.model.status import JobState, JobStatus
from sphered.scheduler.assignment import LAG_FACTOR, LEAST_LAG

OPENING = """<!doctype html>
<html lang="en">
<meta name="generator" content="sphere report">
"""
_HEAD = """<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
"""
ROWS_UNFOLDED = 12
MOST_STRAGGLERS = 50
_COUNTS = ("Attempts", "Duplicates", "Retries", "Failed or lost", "Read", "Local", "Written")


def render(name: str, status: JobStatus, record: Record, now: float) -> str:
    elapsed = max(round(((status.ended or now) - status.submitted) * 1000), 0)
    slow = stragglers(record)
    body = [_header(name, status, elapsed if status.submitted else 0)]
    if status.error and status.state is not JobState.CANCELLED:
        body.append(tag("pre", status.error, class_="error"))
    usage = [_usage(status)] if any(stage.done for stage in status.stages) else []
    if record.hosts:
        last = max([1, *(bar.end for bar in record.bars), *record.take_overs])
        span = max(last, elapsed) if status.ended else last
        body += [
            _figures(record, len(slow)),
            _section(
                "Timeline",
                _timeline_notes(record, status),
                *timeline(record, span, [each.bar for each in slow]),
            ),
            _stages(record),
            *usage,
            _stragglers(record, slow),
            _incidents(record),
            _sites(record),
            _hosts(record),
        ]
    else:
        when = "was made" if status.ended else "has been recorded yet"
        body.append(tag("p", f"No attempt at a segment {when}.", class_="note"))
        body += usage
    style = Markup(resources.files(__package__).joinpath("page.css").read_text())
    head = tag("title", f"{name}: {status.state}") + tag("style", style)
    return f"{OPENING}{_HEAD}{head}\n{tag('body', *body)}\n</html>\n"


def stragglers(record: Record) -> list[Notable]:
    """By the measure with which the scheduler duplicates. The slowest first."""
    slow = [
        each
        for stage in record.stages
        for each in stage.slowest
        if stage.done and each.bar.length >= max(1000 * LEAST_LAG, LAG_FACTOR * stage.median)
    ]
    medians = [stage.median for stage in record.stages]
    slow += [
        Notable(bar, f"segment {bar.segment}")
        for bar in record.bars
        if bar.ending is Ending.RUNNING
        and medians[bar.stage]
        and bar.length >= max(1000 * LEAST_LAG, LAG_FACTOR * medians[bar.stage])
    ]
    return sorted(slow, key=lambda each: -each.bar.length)[:MOST_STRAGGLERS]


def _header(name: str, status: JobStatus, elapsed: int) -> Markup:
    facts = []
    if status.submitted:
        facts.append(
            time.strftime("Submitted %Y-%m-%d %H:%M:%S UTC", time.gmtime(status.submitted))
        )
        so_far = f" so far, {status.progress:.0%} done"
        facts.append(duration(elapsed) + ("" if status.ended else so_far))
    if status.output:
        facts.append(f"Output {status.output}")
    badge = tag("span", status.state, class_=f"state {status.state}")
    return tag("header", tag("h1", name, " ", badge), tag("p", " \N{MIDDLE DOT} ".join(facts)))


def _figures(record: Record, slow: int) -> Markup:
    def total(key: str) -> int:
        return sum(getattr(stage, key) for stage in record.stages)

    running = sum(bar.ending is Ending.RUNNING for bar in record.bars)
    far = sum(flow.read + flow.written for flow in record.flows if flow.source != flow.target)
    read, again = total("bytes_read"), total("retries")
    figures = [
        (
            "Attempts",
            f"{total('attempts') + running:,}",
            f"{total('done'):,} done" + f", {running:,} running" * bool(running),
        ),
        ("Read locally", share(total("bytes_local"), read), f"of {format_size(read)}"),
        ("Retries", f"{again:,}", f"{total('failed'):,} failed or lost"),
        ("Stragglers", f"{slow:,}", f"{total('duplicates'):,} duplicated"),
        ("Between sites", format_size(far), "read and written"),
    ]
    tiles = (tag("div", tag("dt", a), tag("dd", b, tag("small", c))) for a, b, c in figures)
    return tag("dl", *tiles)


def _timeline_notes(record: Record, status: JobStatus) -> str:
    notes = ["A row for each SPE, from submission. Point at a bar for its details."]
    if any(bar.count > 1 for bar in record.bars):
        notes.append("Short attempts that followed each other share a bar, tinted by remote reads.")
    if record.undrawn:
        notes.append(f"{record.undrawn:,} attempts on further SPEs are counted and not drawn.")
    if record.take_overs:
        notes.append("What happened in the last seconds before a take-over may be missing.")
    if not status.ended:
        notes.append("The picture is a few seconds behind the job.")
    return " ".join(notes)


def _counts(totals: AttemptTotals) -> list[str]:
    counts = totals.attempts, totals.duplicates, totals.retries, totals.failed
    local = share(totals.bytes_local, totals.bytes_read)
    sizes = format_size(totals.bytes_read), local, format_size(totals.bytes_written)
    return [*(f"{count:,}" for count in counts), *sizes]


def _stages(record: Record) -> Markup:
    rows = [
        [
            stage.name,
            duration(stage.end - stage.start),
            duration(stage.median) if stage.done else "",
            duration(stage.slowest[0].bar.length) if stage.slowest else "",
            *_counts(stage),
        ]
        for stage in record.stages
    ]
    table = _table(["Stage"], ["Took", "Median", "Slowest", *_COUNTS], rows)
    return _section("Stages", "Of the attempts that have ended.", *table)


def _usage(status: JobStatus) -> Markup:
    rows = [
        [
            stage.name,
            f"{stage.done:,}",
            f"{stage.reused:,}",
            duration(round(stage.cpu_seconds * 1000)),
            format_size(stage.peak_memory),
        ]
        for stage in status.stages
    ]
    table = _table(["Stage"], ["Segments done", "Reused", "CPU time", "Peak memory"], rows)
    note = "Of the segments that were run. Peak memory is that of the largest."
    return _section("CPU and memory", note, *table)


def _where(each: Notable, record: Record) -> list[str]:
    bar = each.bar
    what = each.what or f"segment {bar.segment}"
    return [what, record.stages[bar.stage].name, record.hosts[bar.host].name]


def _stragglers(record: Record, slow: list[Notable]) -> Markup:
    def lag(bar: Bar) -> list[str]:
        ratio = bar.length / record.stages[bar.stage].median
        times = f"{ratio:,.{int(ratio < 10)}f}\N{MULTIPLICATION SIGN}"
        return [ENDINGS[bar.ending], duration(bar.start), duration(bar.length), times]

    rule = f"for {LEAST_LAG:g} s, and {LAG_FACTOR:g} times as long as its stage's median"
    if not slow:
        return _section("Stragglers", f"None: no attempt ran {rule}.")
    rows = [[*_where(each, record), *lag(each.bar)] for each in slow]
    table = _table(["Segment", "Stage", "Host", "Outcome"], ["Began", "Took", "Of median"], rows)
    return _section("Stragglers", f"Each ran {rule}. A stage lists its slowest few.", *table)


def _incidents(record: Record) -> Markup:
    title = "Retries, duplicates and failures"
    if not record.incidents:
        return _section(title, "None.")
    rows = [
        [
            *_where(each, record),
            CAUSES[each.bar.cause],
            ENDINGS[each.bar.ending] + f": {each.why}" * bool(each.why),
            duration(each.bar.start),
            duration(each.bar.length),
        ]
        for each in sorted(record.incidents, key=lambda each: each.bar.start)
    ]
    table = _table(["Segment", "Stage", "Host", "Kind", "Outcome"], ["Began", "Took"], rows)
    more = f"{record.more_incidents:,} more are counted and not listed."
    return _section(title, more if record.more_incidents else "", *table)


def _sites(record: Record) -> Markup:
    title = "Bytes between sites"
    if not record.flows:
        return _section(title, "None: every attempt read and wrote on its own node.")
    flows = sorted(record.flows, key=lambda f: (f.source == f.target, -f.read - f.written))
    most = max(max(flow.read + flow.written for flow in flows), 1)
    rows = []
    for flow in flows:
        within, size = flow.source == flow.target, flow.read + flow.written
        width = f"width:{100 * size / most:.1f}%"
        meter = tag(
            "span", tag("i", class_="stopped" if within else "away", style=width), class_="meter"
        )
        source, target = (site or "no known site" for site in (flow.source, flow.target))
        sizes = map(format_size, (flow.read, flow.written, size))
        rows.append([source, "its other nodes" if within else target, meter, *sizes])
    note = (
        "By attempts that finished. A read is put down to the nearest copy. "
        "Copies that the master adds later are not counted."
    )
    return _section(title, note, *_table(["From", "To", ""], ["Read", "Written", "Total"], rows))


def _hosts(record: Record) -> Markup:
    hosts = sorted(record.hosts, key=lambda host: natural_order(f"{host.location} {host.name}"))
    rows = [[h.name, h.location, str(h.slots), duration(h.busy), *_counts(h)] for h in hosts]
    return _section("Hosts", "", *_table(["Host", "Location"], ["SPEs", "Busy", *_COUNTS], rows))


def _section(title: str, note: str, *content: Markup) -> Markup:
    notes = [tag("p", note, class_="note")] if note else []
    return tag("section", tag("h2", title), *notes, *content)


def _table(words: list[str], numbers: list[str], rows: Sequence[Sequence[str]]) -> list[Markup]:
    """The headings of its columns of words, which come first, and of numbers."""

    def row(kind: str, cells: Iterable[str]) -> Markup:
        places = enumerate(cells)
        return tag("tr", *(tag(kind, c, class_="number" * (n >= len(words))) for n, c in places))

    shown = [row("td", cells) for cells in rows]
    bodies = [
        tag("tbody", *shown[:ROWS_UNFOLDED]),
        tag("tbody", *shown[ROWS_UNFOLDED:], class_="rest"),
    ]
    table = tag(
        "div", tag("table", tag("thead", row("th", words + numbers)), *bodies), class_="table"
    )
    more = tag("label", tag("input", type="checkbox"), f" Show all {len(rows):,}", class_="more")
    return [table, more] if len(rows) > ROWS_UNFOLDED else [table]
