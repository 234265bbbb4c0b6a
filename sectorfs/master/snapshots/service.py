"""Runs the background work of snapshots, and answers an admin's ListSnapshots."""

from collections import Counter

import trio

from sectorfs.base.tasks import open_tasks
from sectorfs.master.fs.filesystem import MasterFileSystem
from sectorfs.master.meta.history.numbers import number_of
from sectorfs.master.replicas.pacing import run_in_turns
from sectorfs.master.replicas.service import Replicas
from sectorfs.master.sessions.sessions import Sessions
from sectorfs.master.snapshots.release import SnapshotRelease
from sectorfs.master.snapshots.scheduler import SnapshotScheduler
from sectorfs.master.snapshots.usage import count_held_alone
from sectorfs.protocol.snapshots import ListSnapshots, SnapshotStatus
from sectorfs.wire.identity import Role
from sectorfs.wire.rpc import Connection, Routes
from sectorfs.wire.tls import require_role

RELEASE_SECONDS = 0.5


class SnapshotService:
    """This package's interface."""

    def __init__(self, fs: MasterFileSystem, sessions: Sessions, replicas: Replicas) -> None:
        self._store = store = fs.store
        self._tree = tree = fs.tree
        self._catalog = replicas.state.catalog
        self._scheduler = SnapshotScheduler(store, tree, fs.snapshots, fs.folder_leases)
        self._release = SnapshotRelease(store, tree, sessions, fs.orphans, replicas.state.policies)

    def add_routes(self, routes: Routes) -> None:
        routes.add(ListSnapshots, self._list)

    async def run(self) -> None:
        async with open_tasks() as nursery:
            nursery.start_soon(self._scheduler.run)
            await run_in_turns(self._release.finish_retired())
            while True:
                await run_in_turns(self._release.release_dropped())
                await trio.sleep(RELEASE_SECONDS)

    async def _list(self, request: ListSnapshots, connection: Connection) -> list[SnapshotStatus]:
        require_role(connection.peer, Role.ADMIN)
        tree, held, listed = self._tree, Counter[int](), []
        for each in [snapshot for snapshot in tree.history.snapshots if not snapshot.dropped]:
            await run_in_turns(count_held_alone(self._store, tree, self._catalog, each, held))
            if path := tree.path(number_of(each.slot, 0, each.folder)):
                size = held[each.generation]
                listed.append(SnapshotStatus(path, each.uid, each.taken, each.period, size))
            await trio.lowlevel.checkpoint()
        await self._store.synced()
        return listed
