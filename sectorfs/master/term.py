"""The master's parts, wired together for as long as it holds the store."""

import os

import trio

from sectorfs.master.compaction.compactor import Compactor
from sectorfs.master.config import MasterConfig
from sectorfs.master.fs.access import Access
from sectorfs.master.fs.assembly import Assembly
from sectorfs.master.fs.attributes import Attributes
from sectorfs.master.fs.contents import FileContents
from sectorfs.master.fs.leases import LeaseManager
from sectorfs.master.fs.links import Links
from sectorfs.master.fs.locks import LockManager
from sectorfs.master.fs.lookup import LookupRequests
from sectorfs.master.fs.names import Names
from sectorfs.master.fs.opening import OpenFiles
from sectorfs.master.fs.orphans import Orphans
from sectorfs.master.fs.space import SpaceRequests
from sectorfs.master.fs.spares import SpareRequests
from sectorfs.master.fs.xattrs import XattrRequests
from sectorfs.master.jobs.claims import Claims
from sectorfs.master.jobs.outputs import Outputs
from sectorfs.master.jobs.runs import RunTable
from sectorfs.master.jobs.specs import Specs
from sectorfs.master.meta.maps import FileMaps
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas.service import Replicas
from sectorfs.master.sessions.authority import POLICY_SETTING, Authority
from sectorfs.master.sessions.dispatcher import SessionDispatcher
from sectorfs.master.sessions.invalidation import Invalidator
from sectorfs.master.sessions.services import SpeHosts
from sectorfs.master.sessions.sessions import Sessions
from sectorfs.protocol import extents, files, filling, jobs, namespace
from sectorfs.protocol.security import Event, WatchRevoked
from sectorfs.protocol.sessions import (
    Announce,
    Caller,
    EndSession,
    OpenSession,
    Reassert,
    WatchServices,
)
from sectorfs.wire.rpc import Connection


class Term:
    """Starts its background work in `nursery`, and answers requests through `routes`."""

    def __init__(self, store: Store, config: MasterConfig, nursery: trio.Nursery) -> None:
        self.store = store
        self.tree = tree = Tree(store)
        tree.create_root(*map(int, config.root_owner.split(":")))
        self.authority = authority = Authority(store, squash_root=config.squash_root)
        self.replicas = replicas = Replicas(store, tree, config, authority.signer)
        self.sessions = sessions = Sessions(
            store, authority, config.session_timeout, replicas.location
        )
        self.maps = FileMaps(store, replicas.slices_changed)
        caches = Invalidator(tree, sessions, nursery)
        self._dispatcher = SessionDispatcher(store, sessions, caches, authority)
        leasing = LeaseManager(store, sessions, config.recall_timeout, nursery)
        self._access = access = Access(tree, sessions.handles, authority, leasing)
        self._spe_hosts = SpeHosts(replicas)
        self.routes = self._dispatcher.routes

        orphans = Orphans(store, tree, self.maps, sessions, caches)
        links = Links(tree, orphans, replicas)
        runs = RunTable(store)
        specs = Specs(store, tree, links, runs, sessions, authority, config)
        names = Names(tree, access, links, specs)
        xattrs = XattrRequests(store, tree, access, replicas)
        orphans.on_erased.append(leasing.erased)
        leasing.on_revoked += [specs.spoil, specs.settle]
        locking = LockManager(store, tree, sessions)
        self.contents = contents = FileContents(store, tree, self.maps, replicas, specs, caches)
        assembly = Assembly(tree, access, names, contents, leasing, xattrs, replicas)
        outputs = Outputs(tree, links, names, leasing, xattrs)
        claims = Claims(tree, access, runs, outputs, names, assembly)
        open_files = OpenFiles(
            store, tree, access, names, contents, leasing, locking, orphans, specs, replicas
        )

        self._route_sessions()
        self._route_namespace(names, Attributes(tree, access, contents, leasing), xattrs)
        self._route_files(open_files, assembly, leasing, locking)
        self._route_filling(SpareRequests(tree, access, names, orphans, leasing, open_files))
        self._route_space()
        self._route_jobs(claims)
        sessions.on_end += [runs.free_claims, lambda session: replicas.close_grants(session.id)]
        authority.on_change += [sessions.end_unadmitted, claims.review, self._distrust_revoked]
        if store.setting(POLICY_SETTING):
            self._distrust_revoked()
        specs.make_all_private()
        caches.forget_changes()
        compactor = Compactor(replicas, self.maps, contents)
        for task in (store.run, sessions.expire, orphans.sweep, replicas.run, compactor.run):
            nursery.start_soon(task)

    async def handle_connection(self, connection: Connection) -> None:
        try:
            await self.authority.handle_connection(connection)
        finally:
            self.sessions.disconnected(connection)
            self._spe_hosts.disconnected(connection)

    def _route_sessions(self) -> None:
        self.routes.add(OpenSession, self.sessions.open)
        self.routes.add(Announce, self._spe_hosts.announce)
        self.routes.add(WatchRevoked, self.authority.watch_revoked)
        self._dispatcher.add(Reassert, self.sessions.reassert)
        self._dispatcher.add(EndSession, self.sessions.end_own)
        self._dispatcher.add_slow(WatchServices, self._spe_hosts.watch)

    def _route_namespace(self, names: Names, attributes: Attributes, xattrs: XattrRequests) -> None:
        dispatcher, lookups = self._dispatcher, LookupRequests(self.tree, self._access)
        dispatcher.add(namespace.Lookup, lookups.lookup)
        dispatcher.add(namespace.Resolve, lookups.resolve)
        dispatcher.add(namespace.GetAttr, lookups.get_attr)
        dispatcher.add(namespace.ReadLink, lookups.read_link)
        dispatcher.add(namespace.ListFolder, lookups.list_folder)
        dispatcher.add(namespace.ListFolders, lookups.list_folders)
        dispatcher.add(namespace.SetAttr, attributes.set_attr)
        dispatcher.add(namespace.MakeNode, names.make_node)
        dispatcher.add(namespace.Link, names.link)
        dispatcher.add(namespace.Remove, names.remove)
        dispatcher.add(namespace.RemoveTree, names.remove_tree)
        dispatcher.add(namespace.Rename, names.rename)
        dispatcher.add_slow(namespace.GetXattr, xattrs.get)
        dispatcher.add(namespace.ListXattrs, xattrs.list_names)
        dispatcher.add(namespace.SetXattr, xattrs.set)

    def _route_files(
        self, open_files: OpenFiles, assembly: Assembly, leasing: LeaseManager, locking: LockManager
    ) -> None:
        dispatcher = self._dispatcher
        dispatcher.add(files.Open, open_files.open)
        dispatcher.add(files.Create, open_files.create)
        dispatcher.add(files.Close, open_files.close, repeatable=True)
        dispatcher.add(files.Abandon, open_files.abandon, repeatable=True)
        dispatcher.add(files.GetLayout, open_files.get_layout)
        dispatcher.add(files.GetLayouts, open_files.get_layouts)
        dispatcher.add(files.TakeLease, open_files.take_lease)
        dispatcher.add(files.ReleaseLease, leasing.release, repeatable=True)
        dispatcher.add(files.Commit, open_files.commit)
        dispatcher.add(files.Assemble, assembly.assemble)
        dispatcher.add(files.SetLock, locking.set_lock)
        dispatcher.add(files.CancelLockWait, locking.cancel_wait)
        dispatcher.add(files.FindConflict, locking.find_conflict)

    def _route_filling(self, folders: SpareRequests) -> None:
        self._dispatcher.add(filling.MakeFolder, folders.make_folder)
        self._dispatcher.add(filling.OpenSpares, folders.open_spares, repeatable=True)
        self._dispatcher.add(filling.NameSpare, folders.name_spare, repeatable=True)
        self._dispatcher.add(filling.LetGo, folders.let_go, repeatable=True)

    def _route_space(self) -> None:
        dispatcher, space = self._dispatcher, SpaceRequests(self.tree, self._access, self.replicas)
        dispatcher.add(extents.OpenGrant, space.open_grant)
        dispatcher.add(extents.RenewGrant, space.renew_grant)
        dispatcher.add(extents.CloseGrant, space.close_grant)
        dispatcher.add(extents.Place, space.place)
        dispatcher.add(namespace.GetSpace, space.get_space)
        self.replicas.add_routes(
            self.routes,
            self._check_readable,
            lambda peer, text: self.authority.audit(Event.CHANGE, peer, text),
        )

    def _route_jobs(self, claims: Claims) -> None:
        self._dispatcher.add_slow(jobs.WatchRuns, claims.watch)
        self._dispatcher.add(jobs.ClaimRun, claims.claim)
        self._dispatcher.add(jobs.WriteResult, claims.write_result)
        self._dispatcher.add(jobs.CheckOutput, claims.check_output)
        self._dispatcher.add(jobs.InheritGroup, claims.inherit_group)
        self._dispatcher.add(jobs.PublishOutput, claims.publish)

    def _distrust_revoked(self) -> None:
        self.replicas.distrust(self.authority.policy.revoked_slaves)

    def _check_readable(self, connection: Connection, caller: Caller, ino: int) -> None:
        user = self._access.user(self.sessions.of(connection), caller)
        inode = self.tree.get(ino)
        user.require_path_to(inode)
        user.require(inode, os.R_OK)
