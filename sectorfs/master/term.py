"""A term is the time for which one master holds the store. This builds the layers that serve it."""

import time

import trio

from sectorfs.master.clients.service import ClientService
from sectorfs.master.compaction.compactor import Compactor
from sectorfs.master.config import MasterConfig
from sectorfs.master.fs.filesystem import MasterFileSystem
from sectorfs.master.fs.tree_listing import TreeListing
from sectorfs.master.jobs.rules import SpoolRules
from sectorfs.master.jobs.spool import add_spool
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas.service import Replicas
from sectorfs.master.sessions.authority import Authority
from sectorfs.master.sessions.dispatcher import SessionDispatcher
from sectorfs.master.sessions.invalidation import Invalidator
from sectorfs.master.sessions.services import SpeHosts
from sectorfs.master.sessions.sessions import Sessions
from sectorfs.master.snapshots.service import SnapshotService
from sectorfs.protocol.clients import HOLDERS_XATTR
from sectorfs.protocol.security import Event
from sectorfs.protocol.sessions import CACHE_SECONDS
from sectorfs.protocol.trees import ListEntries
from sectorfs.wire.identity import Peer
from sectorfs.wire.rpc import Connection


class Term:
    """A serving master. It starts its background work in `nursery`, and answers through `routes`.

    A layer calls only those below it. It hears of the others through the store's change records.
    """

    def __init__(self, store: Store, config: MasterConfig, nursery: trio.Nursery) -> None:
        self.store = store
        self.tree = tree = Tree(store, time.time_ns)
        tree.create_root(*map(int, config.root_owner.split(":")))

        self.authority = authority = Authority(store, squash_root=config.squash_root)
        authority.links_in_snapshots = tree.snapshots.links
        self.replicas = replicas = Replicas(store, tree, config, authority.signer)
        if authority.has_policy:
            replicas.distrust(authority.policy.revoked_slaves)

        self.sessions = sessions = Sessions(
            store, authority, config.session_timeout, replicas.location
        )
        self._invalidator = invalidator = Invalidator(store, sessions, nursery)
        dispatcher = SessionDispatcher(store, sessions, invalidator, authority)
        self.routes = dispatcher.routes
        self._spe_hosts = SpeHosts(replicas)
        self._spe_hosts.add_routes(dispatcher)

        rules, timeout = SpoolRules(tree), config.recall_timeout
        self.fs = fs = MasterFileSystem(
            store, tree, replicas, authority, sessions, invalidator, rules, timeout, nursery
        )
        fs.add_routes(dispatcher)
        authority.wait_for_clients = self._wait_for_clients
        dispatcher.add(ListEntries, TreeListing(store, fs.access, fs.trash_looks).list_entries)
        replicas.add_routes(self.routes, fs.check_readable, self._audit_change)
        add_spool(fs, sessions, dispatcher, config, nursery)
        self.clients = ClientService(fs, sessions)
        self.clients.add_routes(self.routes)
        fs.xattrs.computed[HOLDERS_XATTR] = self.clients.holders
        snapshots = SnapshotService(fs, sessions, replicas)
        snapshots.add_routes(self.routes)
        nursery.start_soon(snapshots.run)
        compactor = Compactor(replicas, fs.maps, fs.contents)

        for task in (store.run, sessions.expire, fs.orphans.sweep, replicas.run, compactor.run):
            nursery.start_soon(task)
        for task in (fs.trash_expiry.run, fs.tree_intake.run, fs.trash.queue.run):
            nursery.start_soon(task)
        nursery.start_soon(fs.quotas.uncommitted.run)
        nursery.start_soon(fs.quotas.tidy_usage)

    async def handle_connection(self, connection: Connection) -> None:
        """Answers a connection's requests until it ends, or its peer is no longer admitted."""
        try:
            await self.authority.handle_connection(connection)
        finally:
            self.sessions.disconnected(connection)
            self._spe_hosts.disconnected(connection)

    async def _wait_for_clients(self) -> None:
        """A new policy voids the files that clients have opened ahead, and their leases on folders.
        A silent holder of a lease must not hold up the next policy."""
        with trio.move_on_after(CACHE_SECONDS):
            await self.fs.folder_leases.wait_for_recalls()
        await self._invalidator.wait_for_policy()

    def _audit_change(self, peer: Peer, what: str) -> None:
        self.authority.audit(Event.CHANGE, peer, what)
