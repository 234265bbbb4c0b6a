"""Answering one scrape with prometheus_client, in a thread."""

import contextlib
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import trio
from cryptography import x509
from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from sectorfs.base.locations import IDENTITY_FILE
from sectorfs.base.metrics import Metric, gather
from sectorfs.base.version import VERSION

Family = CounterMetricFamily | GaugeMetricFamily


class _DaemonCollector(Collector):
    """Collects the daemon's metrics, by calling into its event loop."""

    def __init__(self, credentials: Path, loop: trio.lowlevel.TrioToken) -> None:
        self._credentials = credentials
        self._loop = loop

    def collect(self) -> Iterator[Family]:
        yield from map(_family, trio.from_thread.run(gather, trio_token=self._loop))
        yield _family(Metric("build_info", "Always 1", {VERSION: 1}, ("version",)))
        with contextlib.suppress(OSError, ValueError):  # a logout deletes the file
            pem = (self._credentials / IDENTITY_FILE).read_bytes()
            ends = x509.load_pem_x509_certificate(pem).not_valid_after_utc.timestamp()
            yield _family(
                Metric("certificate_expiry_timestamp_seconds", "When its certificate ends", ends)
            )


def answer(connection: socket.socket, credentials: Path, loop: trio.lowlevel.TrioToken) -> None:
    registry = CollectorRegistry()
    registry.register(_DaemonCollector(credentials, loop))
    ProcessCollector(registry=registry)
    MetricsHandler.factory(registry)(connection, connection.getpeername(), cast(Any, None))


def _family(metric: Metric) -> Family:
    kind = CounterMetricFamily if metric.name.endswith("_total") else GaugeMetricFamily
    family = kind(f"sector_{metric.name}", metric.meaning, labels=metric.labels)
    values = metric.value if isinstance(metric.value, Mapping) else {(): metric.value}
    for key, value in values.items():
        family.add_metric([str(part) for part in (key if type(key) is tuple else [key])], value)
    return family
