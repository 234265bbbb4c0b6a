"""The file systems that a benchmark compares, and how to empty their caches."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from contrib.bench.harness import drop_caches, wait_until_idle
from contrib.bench.moosefs import MooseFS
from tests.support.cluster import Cluster
from tests.support.waiting import wait_for


@dataclass
class Subject:
    root: Path
    system: Cluster | MooseFS | None = None
    remount: Callable[[], object] = lambda: None
    restart: Callable[[], object] = lambda: None

    @classmethod
    def sector(cls, cluster: Cluster) -> Self:
        os.setxattr(cluster.mount, "user.sector.replication", b"2")

        def restart(services: list[str] | None = None) -> None:
            cluster.stop(services)
            cluster.up()
            wait_for(lambda: os.getxattr(cluster.mount, "user.sector.health").strip() == b"healthy")

        return cls(cluster.mount, cluster, lambda: restart(["mount"]), restart)

    @classmethod
    def moosefs(cls, peer: MooseFS) -> Self:
        return cls(peer.mount, peer, peer.remount, peer.remount)

    def go_cold(self) -> None:
        """Restarts all of Sector, or MooseFS's mount: its master has no cache to drop, since it
        holds everything in memory."""
        self.restart()
        wait_until_idle()
        drop_caches()
