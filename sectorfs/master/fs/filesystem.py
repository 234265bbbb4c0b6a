"""The parts of the file system, and the handler of each of its requests."""

import os

import trio

from sectorfs.master.fs.access import Access
from sectorfs.master.fs.assembly import Assembly
from sectorfs.master.fs.attributes import Attributes
from sectorfs.master.fs.bulk import BulkOpening
from sectorfs.master.fs.contents import FileContents
from sectorfs.master.fs.leases import LeaseManager
from sectorfs.master.fs.links import Links
from sectorfs.master.fs.locks import LockManager
from sectorfs.master.fs.lookup import LookupRequests
from sectorfs.master.fs.names import NameRequests
from sectorfs.master.fs.opening import OpenFiles
from sectorfs.master.fs.orphans import Orphans
from sectorfs.master.fs.rules import FolderRules
from sectorfs.master.fs.space import SpaceRequests
from sectorfs.master.fs.spares import SpareRequests
from sectorfs.master.fs.xattrs import XattrRequests
from sectorfs.master.meta.maps import FileMaps
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas.service import Replicas
from sectorfs.master.sessions.authority import Authority
from sectorfs.master.sessions.dispatcher import SessionDispatcher
from sectorfs.master.sessions.invalidation import Invalidator
from sectorfs.master.sessions.sessions import Sessions
from sectorfs.protocol import bulk, extents, files, leased_folders, namespace
from sectorfs.protocol.sessions import Caller
from sectorfs.wire.rpc import Connection


class MasterFileSystem:
    """Builds the file system's parts, and offers them to the layers above."""

    def __init__(
        self,
        store: Store,
        tree: Tree,
        replicas: Replicas,
        authority: Authority,
        sessions: Sessions,
        invalidator: Invalidator,
        rules: FolderRules,
        recall_timeout: float,
        nursery: trio.Nursery,
    ) -> None:
        self.store = store
        self.tree = tree
        self._replicas = replicas
        self._sessions = sessions
        self.maps = maps = FileMaps(store)
        self.leases = leases = LeaseManager(store, sessions, recall_timeout, nursery)
        self.locks = locks = LockManager(store, tree)
        self.access = access = Access(tree, sessions.handles, authority, leases, rules)
        self.orphans = orphans = Orphans(store, tree, maps, sessions, invalidator)
        self.links = links = Links(store, tree, orphans)
        self.names = names = NameRequests(tree, access, links)
        self.xattrs = xattrs = XattrRequests(store, tree, access, replicas)
        self.contents = contents = FileContents(store, tree, maps, replicas, rules)
        self.assembly = Assembly(tree, access, names, links, contents, leases, xattrs, replicas)
        self.open_files = OpenFiles(
            store, tree, access, names, contents, leases, locks, orphans, links, replicas
        )

    def add_routes(self, dispatcher: SessionDispatcher) -> None:
        self._route_namespace(dispatcher)
        self._route_files(dispatcher)
        self._route_spares(dispatcher)
        self._route_space(dispatcher)

    def check_readable(self, connection: Connection, caller: Caller, ino: int) -> None:
        """Raises unless the user could reach the file by a path, and read it."""
        user = self.access.user(self._sessions.of(connection), caller)
        inode = self.tree.get(ino)
        user.require_path_to(inode)
        user.require(inode, os.R_OK)

    def _route_namespace(self, dispatcher: SessionDispatcher) -> None:
        lookups = LookupRequests(self.tree, self.access)
        attributes = Attributes(self.tree, self.access, self.contents, self.leases)
        dispatcher.add(namespace.Lookup, lookups.lookup)
        dispatcher.add(namespace.Resolve, lookups.resolve)
        dispatcher.add(namespace.GetAttr, lookups.get_attr)
        dispatcher.add(namespace.ReadLink, lookups.read_link)
        dispatcher.add(namespace.ListFolder, lookups.list_folder)
        dispatcher.add(namespace.ListFolders, lookups.list_folders)
        dispatcher.add(namespace.SetAttr, attributes.set_attr)
        dispatcher.add(namespace.MakeNode, self.names.make_node)
        dispatcher.add(namespace.Link, self.names.link)
        dispatcher.add(namespace.Remove, self.names.remove)
        dispatcher.add(namespace.RemoveTree, self.names.remove_tree)
        dispatcher.add(namespace.Rename, self.names.rename)
        dispatcher.add_waiting(namespace.GetXattr, self.xattrs.get)
        dispatcher.add(namespace.ListXattrs, self.xattrs.list_names)
        dispatcher.add(namespace.SetXattr, self.xattrs.set)

    def _route_files(self, dispatcher: SessionDispatcher) -> None:
        dispatcher.add(files.Open, self.open_files.open)
        opening = BulkOpening(self.tree, self.maps, self.access, self.open_files, self._replicas)
        dispatcher.add(bulk.OpenMany, opening.open_many)
        dispatcher.add(files.Create, self.open_files.create)
        dispatcher.add(files.Close, self.open_files.close, repeatable=True)
        dispatcher.add(files.Abandon, self.open_files.abandon, repeatable=True)
        dispatcher.add(files.GetLayout, self.open_files.get_layout)
        dispatcher.add(files.GetLayouts, self.open_files.get_layouts)
        dispatcher.add(files.TakeLease, self.open_files.take_lease)
        dispatcher.add(files.ReleaseLease, self.leases.release, repeatable=True)
        dispatcher.add(files.Commit, self.open_files.commit)
        dispatcher.add(files.Assemble, self.assembly.assemble)
        dispatcher.add(files.SetLock, self.locks.set_lock)
        dispatcher.add(files.CancelLockWait, self.locks.cancel_wait)
        dispatcher.add(files.FindConflict, self.locks.find_conflict)

    def _route_spares(self, dispatcher: SessionDispatcher) -> None:
        spares = SpareRequests(
            self.tree, self.access, self.names, self.orphans, self.leases, self.open_files
        )
        dispatcher.add(leased_folders.MakeFolder, spares.make_folder)
        dispatcher.add(leased_folders.OpenSpares, spares.open_spares, repeatable=True)
        dispatcher.add(leased_folders.NameSpare, spares.name_spare, repeatable=True)
        dispatcher.add(leased_folders.CloseAndRelease, spares.let_go, repeatable=True)

    def _route_space(self, dispatcher: SessionDispatcher) -> None:
        space = SpaceRequests(self.tree, self.access, self._replicas)
        dispatcher.add(extents.OpenGrant, space.open_grant)
        dispatcher.add(extents.RenewGrant, space.renew_grant)
        dispatcher.add(extents.CloseGrant, space.close_grant)
        dispatcher.add(extents.Place, space.place)
        dispatcher.add(namespace.GetSpace, space.get_space)
