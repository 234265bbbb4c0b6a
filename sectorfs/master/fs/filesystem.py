"""The parts of the file system, and the handler of each of its requests."""

import os

import trio

from sectorfs.master.fs.access import Access
from sectorfs.master.fs.assembly import Assembly
from sectorfs.master.fs.attributes import Attributes
from sectorfs.master.fs.batches import Batches
from sectorfs.master.fs.bulk import BulkOpening
from sectorfs.master.fs.contents import FileContents
from sectorfs.master.fs.folder_grants import FolderGrants
from sectorfs.master.fs.folder_leases import FolderLeaseManager
from sectorfs.master.fs.inode_ranges import InodeRanges
from sectorfs.master.fs.leases import LeaseManager
from sectorfs.master.fs.links import Links
from sectorfs.master.fs.locks import LockManager
from sectorfs.master.fs.lookup import LookupRequests
from sectorfs.master.fs.names import NameRequests
from sectorfs.master.fs.opening import OpenFiles
from sectorfs.master.fs.orphans import Orphans
from sectorfs.master.fs.quotas.service import Quotas
from sectorfs.master.fs.reservations import Reservations
from sectorfs.master.fs.rules import FolderRules
from sectorfs.master.fs.snapshots import SnapshotRequests
from sectorfs.master.fs.space import SpaceRequests
from sectorfs.master.fs.trash.expiry import TrashExpiry
from sectorfs.master.fs.trash.intake import Trash
from sectorfs.master.fs.trash.rules import TrashLooks, TrashRules
from sectorfs.master.fs.trash.trees import TreeIntake
from sectorfs.master.fs.xattrs import XattrRequests
from sectorfs.master.meta.maps import FileMaps
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas.service import Replicas
from sectorfs.master.sessions.authority import Authority
from sectorfs.master.sessions.dispatcher import SessionDispatcher
from sectorfs.master.sessions.invalidation import Invalidator
from sectorfs.master.sessions.sessions import Sessions
from sectorfs.protocol import bulk, changes, extents, files, namespace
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
        self._invalidator = invalidator
        self.maps = maps = FileMaps(store)
        self.leases = leases = LeaseManager(store, sessions, recall_timeout, nursery)
        self.locks = locks = LockManager(store, tree)
        self.folder_leases = folders = FolderLeaseManager(
            store, tree, sessions, invalidator, recall_timeout, nursery
        )
        self.orphans = orphans = Orphans(store, tree, maps, sessions, invalidator)
        self.trash = trash = Trash(store, tree, maps, orphans, replicas.state.policies)
        self.trash_expiry = TrashExpiry(store, tree, maps, trash, replicas.state.shortage)
        self.tree_intake = TreeIntake(store, tree, orphans, trash)
        self.trash_looks = TrashLooks(tree, trash, folders)
        authority.trash_ino = trash.area.top
        rules = TrashRules(store, tree, trash, rules)
        ranges = InodeRanges(store)
        self.access = access = Access(
            tree, sessions.handles, authority, folders, ranges, rules, trash.queue
        )
        self.links = links = Links(store, tree, orphans, trash)
        self.quotas = quotas = Quotas(store, access, replicas, sessions, trash.area.top)
        self.trash_expiry.excess = quotas.excess_trash
        self.snapshots = SnapshotRequests(store, tree, access, trash.area, quotas.settings)
        self.names = names = NameRequests(tree, access, links, self.snapshots)
        self.contents = contents = FileContents(store, tree, maps, replicas)
        self.attributes = Attributes(tree, access, contents, leases)
        self.xattrs = xattrs = XattrRequests(store, tree, access, self.attributes, replicas, quotas)
        self.assembly = Assembly(tree, access, names, links, contents, leases, xattrs, replicas)
        self.open_files = OpenFiles(
            store, tree, access, names, contents, leases, locks, orphans, links, replicas
        )

    def add_routes(self, dispatcher: SessionDispatcher) -> None:
        self._route_namespace(dispatcher)
        self._route_files(dispatcher)
        self._route_changes(dispatcher)
        self._route_space(dispatcher)
        self.quotas.add_routes(dispatcher)

    def check_readable(self, connection: Connection, caller: Caller, ino: int) -> None:
        """Raises unless the user could reach the file by a path, and read it."""
        user = self.access.user(self._sessions.of(connection), caller)
        inode = self.tree.get(self.tree.visible(ino))
        user.require_path_to(inode)
        user.require(inode, os.R_OK)

    def _route_namespace(self, dispatcher: SessionDispatcher) -> None:
        lookups = LookupRequests(self.tree, self.access, self.trash_looks)
        dispatcher.add(namespace.Lookup, lookups.lookup)
        dispatcher.add(namespace.Resolve, lookups.resolve)
        dispatcher.add(namespace.GetAttr, lookups.get_attr)
        dispatcher.add(namespace.ReadLink, lookups.read_link)
        dispatcher.add(namespace.ListFolder, lookups.list_folder)
        dispatcher.add(namespace.ListFolders, lookups.list_folders)
        dispatcher.add(namespace.SetAttr, self.attributes.set_attr)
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
        dispatcher.add(files.CloseMany, self.open_files.close_many, repeatable=True)
        dispatcher.add(files.Abandon, self.open_files.abandon, repeatable=True)
        dispatcher.add(files.GetLayout, self.open_files.get_layout)
        dispatcher.add(files.GetLayouts, self.open_files.get_layouts)
        dispatcher.add(files.TakeLease, self.open_files.take_lease)
        dispatcher.add(files.ReleaseLease, self.leases.release, repeatable=True)
        dispatcher.add(files.Commit, self.open_files.commit)
        dispatcher.add(files.Assemble, self.assembly.assemble)
        dispatcher.add(files.AssembleFiles, self.assembly.assemble_files)
        dispatcher.add(files.EmptyFiles, self.attributes.empty_files)
        dispatcher.add(files.SetLock, self.locks.set_lock)
        dispatcher.add(files.CancelLockWait, self.locks.cancel_wait)
        dispatcher.add(files.FindConflict, self.locks.find_conflict)

    def _route_changes(self, dispatcher: SessionDispatcher) -> None:
        access, replicas = self.access, self._replicas
        grants = FolderGrants(
            self.store,
            self.tree,
            access,
            self.folder_leases,
            self._sessions,
            self._invalidator,
            self.quotas,
        )
        reservations = Reservations(access, replicas)
        parts = self.maps, self.names, self.attributes, self.contents, self.open_files
        batches = Batches(
            access, *parts, access.ranges, reservations, replicas, self.quotas.enforcer
        )
        dispatcher.add(changes.LeaseFolders, grants.lease_folders, repeatable=True)
        dispatcher.add(changes.TakeInodeRange, access.ranges.take)
        dispatcher.add(changes.ReserveSpace, reservations.reserve_space)
        dispatcher.add(changes.ApplyBatch, batches.apply)

    def _route_space(self, dispatcher: SessionDispatcher) -> None:
        space = SpaceRequests(self.tree, self.access, self._replicas, self.quotas.uncommitted)
        dispatcher.add(extents.OpenGrant, space.open_grant)
        dispatcher.add(extents.RenewGrant, space.renew_grant)
        dispatcher.add(extents.CloseGrant, space.close_grant)
        dispatcher.add(extents.Place, space.place)
        dispatcher.add(namespace.GetSpace, space.get_space)
