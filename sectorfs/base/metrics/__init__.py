"""What a daemon tells Prometheus.

Nothing is worked out until a scrape asks, and a busy path pays one addition in a dict. This module
imports little, so that any other may count.
"""

import contextlib
import errno
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple


class Metric(NamedTuple):
    """A name that ends in `_total` is a counter's, and any other a gauge's."""

    name: str
    meaning: str
    value: float | Mapping[Any, float]  # with labels, a value for each label or tuple of them
    labels: tuple[str, ...] = ()

    @classmethod
    def of_connection(cls, is_connected: bool) -> "Metric":
        return cls("master_connected", "1 if it is connected to a master", is_connected)


Source = Callable[[], Awaitable[Iterable[Metric]]]

# Keyed by our own names alone, never by a peer's words, so they stay small.
requests: defaultdict[str, int] = defaultdict(int)
_errors: defaultdict[tuple[str, str], int] = defaultdict(int)
_sources: list[Source] = []


def count_error(request: str, code: int) -> None:
    _errors[request, errno.errorcode.get(code, "other")] += 1


@contextlib.contextmanager
def reporting(source: Source) -> Iterator[None]:
    """Scrapes during the block call `source`, in the daemon's event loop."""
    _sources.append(source)
    try:
        yield
    finally:
        _sources.remove(source)


async def gather() -> list[Metric]:
    found = [
        Metric("requests_total", "Requests taken", dict(requests), ("request",)),
        Metric(
            "request_errors_total",
            "Requests refused or failed, by errno",
            dict(_errors),
            ("request", "error"),
        ),
    ]
    for source in list(_sources):
        found += await source()
    return found
