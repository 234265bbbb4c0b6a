"""The page's words and numbers, and the one way that text gets into it."""

import html

from sphered.jobs.reporter import printable
from sphered.model.record import Bar, Cause, Ending, Record

CAUSES = {
    Cause.FIRST: "first attempt",
    Cause.DUPLICATE: "duplicate",
    Cause.RETRY: "retry",
    Cause.RECOMPUTE: "computed again",
}
ENDINGS = {
    Ending.DONE: "done",
    Ending.RUNNING: "running",
    Ending.STOPPED: "stopped",
    Ending.LOST: "lost",
    Ending.FAILED: "failed",
}


class Markup(str):
    """Made by `tag`. Anything else is escaped."""


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    given = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(value)}"'
        for key, value in attributes.items()
        if value != ""
    )
    inner = "".join(each if isinstance(each, Markup) else _escaped(each) for each in children)
    return Markup(f"<{name}{given}>" if name == "input" else f"<{name}{given}>{inner}</{name}>")


def _escaped(value: object) -> str:
    return html.escape(printable(str(value)))


def duration(milliseconds: float) -> str:
    seconds = milliseconds / 1000
    if milliseconds < 999.5:
        return f"{milliseconds:.0f} ms"
    if seconds < 60:
        return f"{seconds:.3g} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s".removesuffix(" 0 s")
    return f"{minutes // 60} h {minutes % 60} min".removesuffix(" 0 min")


def share(part: float, whole: float) -> str:
    """100% only if it is all."""
    if whole <= 0:
        return "none"
    return f"{min(part / whole, 1 if part >= whole else 0.99):.0%}"


def describe(bar: Bar, record: Record) -> str:
    when = f"{duration(bar.length)} from {duration(bar.start)}"
    host = record.hosts[bar.host].name
    if bar.count > 1:
        kind = "attempts" if bar.is_plain else "repeated or unfinished attempts"
        return f"{bar.count:,} {kind} on {host}\n{when}\n{bar.away:,} read from other nodes"
    how = f"{CAUSES[bar.cause]}, {ENDINGS[bar.ending]}{', read from other nodes' * bar.away}"
    return f"{record.stages[bar.stage].name}, segment {bar.segment}, on {host}\n{when}\n{how}"
