"""Finding names: lookups, whole paths, listings and symlinks."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterable

from sectorfs.errors import SectorError, quoted
from sectorfs.master.fs.access import Access, EffectiveUser
from sectorfs.master.fs.trash.rules import TrashLooks
from sectorfs.master.meta.history.numbers import FIRST_SNAPSHOT_INO, snapshots_folder_of
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.tree import Tree
from sectorfs.master.sessions.dispatcher import MustWait
from sectorfs.master.sessions.session import SessionState
from sectorfs.protocol.namespace import (
    ACL_BYTES_PER_ENTRY,
    MAX_LISTING,
    MAX_NAME,
    ROOT_INO,
    Attr,
    Entry,
    GetAttr,
    ListFolder,
    ListFolders,
    Listing,
    Lookup,
    ReadLink,
    Resolve,
    acl_bytes,
)
from sectorfs.protocol.snapshots import SNAPSHOTS_NAME

MAX_PATH = 4095
MAX_SYMLINKS = 40
FOLDER_COST = 4  # entries
MAX_ACL_BYTES = 2 << 20  # in one page of a listing
_SHARED_AND_STICKY = stat.S_ISVTX | stat.S_IWOTH


def check_name(name: bytes) -> None:
    if len(name) > MAX_NAME:
        raise SectorError(errno.ENAMETOOLONG, f"a name has at most {MAX_NAME} bytes")
    if name in (b"", b".", b"..") or b"/" in name or b"\0" in name:
        raise SectorError(errno.EINVAL, f"{quoted(name)} cannot be a file's name")


def existing(tree: Tree, folder: Inode, name: bytes) -> Inode:
    check_name(name)
    if inode := tree.child(folder.ino, name):
        return inode
    raise SectorError(errno.ENOENT, f"there is no {quoted(name)}")


def weight_of(entries: list[Entry]) -> int:
    """As how many entries they count against the room in a reply."""
    return len(entries) + acl_bytes(entries) // ACL_BYTES_PER_ENTRY


class LookupRequests:
    """Answers the requests that read the namespace."""

    def __init__(self, tree: Tree, access: Access, trash: TrashLooks) -> None:
        self._tree = tree
        self._access = access
        self._leases = access.folders
        self._trash = trash

    def get_attr(self, request: GetAttr, session: SessionState) -> Attr:
        return self._access.user(session, request.caller).reach(request.ino).attr

    def lookup(self, request: Lookup, session: SessionState) -> Attr:
        folder = self._access.user(session, request.caller).searchable(request.parent)
        return self._step(session, folder, request.name).attr

    def read_link(self, request: ReadLink, session: SessionState) -> bytes:
        inode = self._access.user(session, request.caller).reach(request.ino)
        if not stat.S_ISLNK(inode.mode):
            raise SectorError(errno.EINVAL, "it is not a symlink")
        return inode.target

    def list_folder(self, request: ListFolder, session: SessionState) -> Listing:
        user = self._access.user(session, request.caller)
        return self._list(user, request.ino, request.after, request.limit)

    def list_folders(self, request: ListFolders, session: SessionState) -> dict[int, Listing]:
        user = self._access.user(session, request.caller)
        listings = {request.ino: (first := self._list(user, request.ino, 0, MAX_LISTING))}
        room = min(request.room, MAX_LISTING) - weight_of(first.entries)
        waiting = request.ahead[::-1] + _folders_in(first)
        while waiting and room > 0:
            ino, room = waiting.pop(), room - FOLDER_COST
            held = self._leases.held.get(ino)
            if held and (held.write_back or held.holder != session.id):
                continue
            with contextlib.suppress(SectorError, MustWait):
                listing = listings[ino] = self._list(user, ino, 0, MAX_LISTING)
                room -= weight_of(listing.entries)
                waiting += _folders_in(listing)
        return listings

    def resolve(self, request: Resolve, session: SessionState) -> Attr:
        if len(request.path) > MAX_PATH:
            raise SectorError(errno.ENAMETOOLONG, f"a path has at most {MAX_PATH} bytes")
        user = self._access.user(session, request.caller)
        here = user.reach(request.start)
        ahead = _parts(request.path)[::-1]
        followed = 0
        while ahead:
            name = ahead.pop()
            if not here.is_folder:
                raise SectorError(errno.ENOTDIR)
            user.require(here, os.X_OK)
            if name == b".." and here.ino == ROOT_INO:
                raise SectorError(errno.EXDEV, "the path leads out of Sector")
            found = self._step(session, here, name)
            if not stat.S_ISLNK(found.mode) or not (ahead or request.follow):
                here = found
                continue
            followed += 1
            if followed > MAX_SYMLINKS:
                raise SectorError(errno.ELOOP)
            _check_may_follow(user, here, name, found)
            if found.target.startswith(b"/"):
                here = user.reach(ROOT_INO)
                ahead += reversed(_below_mount_point(found.target, request.mount_points))
            else:
                ahead += reversed(_parts(found.target))
        return here.attr

    def _list(self, user: EffectiveUser, ino: int, after: int, limit: int) -> Listing:
        folder = user.reach(ino)
        if not folder.is_folder:
            raise SectorError(errno.ENOTDIR)
        user.require(folder, os.R_OK)
        self._leases.require_current_names(user.session, ino)
        self._trash.require_current_names(user.session, ino)
        limit = max(1, min(limit, MAX_LISTING))
        entries = self._tree.entries(ino, after, limit + 1)
        for entry in entries if self._leases.held else ():
            self._leases.require_current_files(user.session, entry.attr.ino)
        if not (user.path_checked or user.may(folder, os.X_OK)):
            entries = [_name_only(entry) for entry in entries]
        while acl_bytes(entries[:limit]) > MAX_ACL_BYTES:
            limit //= 2
        return Listing(folder.parent, entries[:limit], more=len(entries) > limit)

    def _step(self, session: SessionState, folder: Inode, name: bytes) -> Inode:
        if name == b".":
            return folder
        try:
            is_up = name == b".."
            found = self._tree.get(folder.parent) if is_up else existing(self._tree, folder, name)
        except SectorError:
            if name == SNAPSHOTS_NAME and folder.ino < FIRST_SNAPSHOT_INO and folder.nlink:
                return self._tree.get(snapshots_folder_of(folder.ino))
            self._leases.require_current_names(session, folder.ino)
            self._trash.require_current_names(session, folder.ino)
            raise
        self._leases.require_current(session, found)
        self._trash.require_current_name(session, folder.ino, found.ino)
        return found


def _folders_in(listing: Listing) -> list[int]:
    """The subfolders in reverse order, so that a stack pops them as listed."""
    return [entry.attr.ino for entry in listing.entries[::-1] if stat.S_ISDIR(entry.attr.mode)]


def _name_only(entry: Entry) -> Entry:
    kind = stat.S_IFMT(entry.attr.mode)
    return Entry(entry.name, entry.cookie, Attr(entry.attr.ino, kind, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0))


def _parts(path: bytes) -> list[bytes]:
    parts = [part for part in path.split(b"/") if part]
    return [*parts, b"."] if parts and path.endswith(b"/") else parts


def _below_mount_point(target: bytes, mount_points: Iterable[bytes]) -> list[bytes]:
    parts = _parts(target)
    for mount_point in mount_points:
        prefix = _parts(mount_point.rstrip(b"/"))
        if parts[: len(prefix)] == prefix:
            return parts[len(prefix) :]
    raise SectorError(errno.EXDEV, f"a symlink leads out of Sector, to {quoted(target)}")


def _check_may_follow(user: EffectiveUser, folder: Inode, name: bytes, link: Inode) -> None:
    """Applies the rule of Linux's protected_symlinks."""
    shared = folder.mode & _SHARED_AND_STICKY == _SHARED_AND_STICKY
    if shared and link.uid not in (user.uid, folder.uid):
        raise SectorError(
            errno.EACCES, f"{quoted(name)} is another user's symlink in a shared sticky folder"
        )
