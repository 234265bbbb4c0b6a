"""The picture of attempts: a row for each SPE, under a row for each stage. It needs no script."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator

from sphered.cli.report.words import Markup, describe, duration, tag
from sphered.model.record import Bar, Cause, Ending, Record

ZOOMS = (1, 4, 16)
TICKS = 10  # at most, across the window
STEPS = (  # between ticks, in milliseconds
    *(unit * step for unit in (1, 10, 100) for step in (1, 2, 5)),
    *(unit * step for unit in (1000, 60_000) for step in (1, 2, 5, 10, 15, 30)),
    *(3_600_000 * step for step in (1, 2, 6, 12)),
)
ROW = 22  # pixels
LEAST_LANE = 3
USUAL_HEIGHT = 640  # of all lanes together
LEGEND = {
    "local": "Done beside its data",
    "away": "Done, read from other nodes",
    "again": "Done by a retry or duplicate",
    "running": "Running",
    "stopped": "Stopped: overtaken, or the job ended",
    "failed": "Failed or lost",
    "slow": "Straggler",
}


def natural_order(name: str) -> list[tuple[int, str]]:
    """So that spe-10 follows spe-9."""
    return [(len(digits), digits + rest) for digits, rest in re.findall(r"(\d*)(\D*)", name)]


def timeline(record: Record, span: int, slow: list[Bar]) -> list[Markup]:
    """`span` is the job's length, and `slow` its stragglers."""
    by_host: defaultdict[int, list[Bar]] = defaultdict(list)
    for bar in record.bars:
        by_host[bar.host].append(bar)
    lanes = {host: max(bar.lane for bar in bars) + 1 for host, bars in by_host.items()}
    lane = max(LEAST_LANE, min(ROW, USUAL_HEIGHT // max(sum(lanes.values()), 1)))

    def box(bar: Bar, kind: str, *children: Markup, **more: str) -> Markup:
        place = _extent(bar.start, bar.end, span) | more
        top, height = bar.lane * lane + (lane > 8), lane - 1 - (lane > 8)
        return tag("rect", *children, class_=kind, y=top, height=height, **place)

    def boxes(host: int) -> Iterator[Markup]:
        """What is unusual comes last, and so lies on top."""
        for bar in sorted(by_host[host], key=lambda bar: not bar.is_plain):
            yield box(bar, _kind(bar), tag("title", describe(bar, record)))
            if bar.is_plain and 0 < bar.away < bar.count:
                yield box(bar, "away share", opacity=f"{bar.away / bar.count:.2f}")
        for bar in slow:
            if bar.host == host:
                yield box(bar, f"{_kind(bar)} slow", tag("title", describe(bar, record)))

    labels, rows = [tag("div", class_="axis")], [_axis(span)]
    if record.stages:
        height, bands = _stage_bands(record, span)
        labels.append(tag("div", tag("b", "Stages"), style=f"height:{height}px"))
        rows.append(tag("div", *bands, class_="bands", style=f"height:{height}px"))
    hosts = record.hosts
    for host in sorted(
        by_host, key=lambda n: natural_order(f"{hosts[n].location} {hosts[n].name}")
    ):
        height, name = max(lanes[host] * lane, 14), hosts[host].name
        label = tag("b", name), " ", tag("small", hosts[host].location)
        labels.append(tag("div", *label, style=f"height:{height}px", title=name))
        rows.append(tag("svg", *boxes(host), height=height, role="img", aria_label=name))
    for moment in record.take_overs:
        style = f"left:{100 * moment / span:.3f}%"
        rows.append(tag("div", tag("span", "taken over"), class_="take-over", style=style))
    plot = tag("div", tag("div", *rows, class_="plot"), class_="window", tabindex=0)
    drawn = {_kind(bar) for bar in record.bars} | ({"slow"} if slow else set())
    drawn |= {"away" for bar in record.bars if bar.away and bar.is_plain}
    keys = [tag("li", tag("i", class_=kind), LEGEND[kind]) for kind in LEGEND if kind in drawn]
    return [
        *_zoom_buttons(),
        tag("ul", *keys, class_="legend"),
        tag("div", tag("div", *labels, class_="labels"), plot, class_="timeline"),
    ]


def _kind(bar: Bar) -> str:
    if bar.ending in (Ending.LOST, Ending.FAILED):
        return "failed"
    if bar.ending is not Ending.DONE:
        return "running" if bar.ending is Ending.RUNNING else "stopped"
    if bar.cause is not Cause.FIRST:
        return "again"
    return "away" if bar.away == bar.count else "local"


def _extent(start: int, end: int, span: int) -> dict[str, str]:
    width = max(100 * (end - start) / span, 0.1)
    return {"x": f"{min(100 * start / span, 100 - width):.3f}%", "width": f"{width:.3f}%"}


def _zoom_buttons() -> list[Markup]:
    buttons = [tag("span", "Zoom", class_="zoom")]
    for zoom in ZOOMS:
        checked = "checked" if zoom == 1 else ""
        buttons.append(tag("input", type="radio", name="zoom", id=f"zoom-{zoom}", checked=checked))
        buttons.append(tag("label", f"{zoom}\N{MULTIPLICATION SIGN}", for_=f"zoom-{zoom}"))
    return buttons


def _axis(span: int) -> Markup:
    ticks = []
    for zoom in ZOOMS:
        steps = itertools.chain(STEPS, (86_400_000 << doubling for doubling in itertools.count()))
        step = next(step for step in steps if step * TICKS * zoom >= span)
        for moment in range(0, span - step // 3, step):
            style = f"left:{100 * moment / span:.3f}%"
            ticks.append(tag("span", _clock(moment, step), class_=f"tick at-{zoom}", style=style))
    return tag("div", *ticks, class_="axis")


def _clock(moment: int, step: int) -> str:
    if step < 1000 or moment + step <= 60_000:
        return f"{moment / 1000:g} s"
    minutes, seconds = divmod(moment // 1000, 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}".removeprefix("0:")


def _stage_bands(record: Record, span: int) -> tuple[int, list[Markup]]:
    """Stages that overlap stand in different rows."""
    ends = [stage.end for stage in record.stages]
    for bar in record.bars:
        if bar.ending is Ending.RUNNING:
            ends[bar.stage] = max(ends[bar.stage], bar.end)
    row_ends: list[int] = []
    bands = []
    for stage, end in zip(record.stages, ends, strict=True):
        row = next((n for n, taken in enumerate(row_ends) if taken <= stage.start), len(row_ends))
        row_ends[row : row + 1] = [end]
        place = _extent(stage.start, end, span)
        style = f"left:{place['x']};width:{place['width']};top:{row * ROW + 4}px"
        title = f"{stage.name}: {duration(end - stage.start)}"
        bands.append(tag("span", stage.name, style=style, title=title))
    return len(row_ends) * ROW, bands
