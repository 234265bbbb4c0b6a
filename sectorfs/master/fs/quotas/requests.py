"""Reading usage, and reading and setting quotas."""

import errno
from dataclasses import dataclass

from sectorfs.auth.rules import MAX_ID
from sectorfs.errors import SectorError, quoted
from sectorfs.master.fs.access import Access, EffectiveUser
from sectorfs.master.fs.quotas.meter import QuotaMeter
from sectorfs.master.fs.quotas.settings import QuotaSettings
from sectorfs.master.fs.quotas.table import Quota, QuotaKey, QuotaKind, QuotaTable
from sectorfs.master.meta.history.numbers import FIRST_SNAPSHOT_INO
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.store.database import SuppressRefusal
from sectorfs.master.meta.tree import Tree
from sectorfs.master.meta.usage.totals import Amounts
from sectorfs.master.replicas.service import Replicas
from sectorfs.master.sessions.session import SessionState
from sectorfs.protocol.namespace import ROOT_INO, WORK_INO
from sectorfs.protocol.quotas import (
    FILE_QUOTA_XATTR,
    LARGEST_QUOTA,
    QUOTA_XATTR,
    USAGE_XATTR,
    FolderSpace,
    GetFolderSpace,
    ListUsage,
    SetUserQuota,
    UserUsage,
    format_quota,
    parse_file_quota,
    parse_quota,
)
from sectorfs.protocol.security import Event
from sectorfs.wire.identity import Role
from sectorfs.wire.tls import require_role

SETTABLE_XATTRS = (QUOTA_XATTR, FILE_QUOTA_XATTR)
READABLE_XATTRS = (*SETTABLE_XATTRS, USAGE_XATTR)
FREE_FILES = 1 << 32  # that `df -i` shows without a quota


@dataclass
class QuotaRequests:
    """Answers for the attributes of folders, for `df`, and for users' usage and quotas."""

    tree: Tree
    access: Access
    table: QuotaTable
    meter: QuotaMeter
    settings: QuotaSettings
    replicas: Replicas
    trash: int  # its top folder

    def get_xattr(self, user: EffectiveUser, inode: Inode, name: bytes) -> bytes:
        """A folder without a quota of its own shows the nearest above it."""
        if inode.is_folder and inode.ino < FIRST_SNAPSHOT_INO:
            if name == USAGE_XATTR:
                self.access.folders.require_logs_sent(user.session, inode.ino, below=True)
                return b"%d %d" % self.tree.usage.totals.of(inode.ino)[:2]
            for quota in filter(None, map(self.table.folders.get, self.tree.usage.path(inode.ino))):
                if name == QUOTA_XATTR and quota.size:
                    return format_quota(quota.size).encode()
                if name == FILE_QUOTA_XATTR and quota.files:
                    return b"%d" % quota.files
        raise SectorError(errno.ENODATA)

    def set_xattr(
        self, user: EffectiveUser, inode: Inode, name: bytes, value: bytes | None
    ) -> None:
        if not user.session.is_admin(user.caller):
            raise SectorError(errno.EPERM, f"only an admin may set {quoted(name)}")
        if not inode.is_folder:
            raise SectorError(errno.ENOTDIR, f"{quoted(name)} is set on a folder, for all below it")
        if inode.ino >= FIRST_SNAPSHOT_INO or self.tree.usage.path(inode.ino)[-1] != ROOT_INO:
            raise SectorError(errno.EROFS, "the trash and snapshots cannot have quotas")
        key, field = (QuotaKind.FOLDER, inode.ino), "size" if name == QUOTA_XATTR else "files"
        if value is None and not getattr(self.table.get(key), field):
            raise SectorError(errno.ENODATA, f"there is no attribute {quoted(name)}")
        text = (b"0" if value is None else value).decode("utf-8-sig", errors="replace")
        try:
            limit = (parse_quota if field == "size" else parse_file_quota)(text.strip(" \t\r\n\0"))
        except ValueError as error:
            raise SectorError(errno.EINVAL, str(error)) from None
        user.will_change_below(inode.ino)
        copies = self.settings.copies(inode.ino)
        self.table.put(key, self.table.get(key)._replace(copies=copies, **{field: limit}))
        self._audit(user.session, quoted(self.tree.path(inode.ino) or b"?"), self.table.get(key))

    def set_user_quota(self, request: SetUserQuota, session: SessionState) -> UserUsage:
        require_role(session.peer, Role.ADMIN)
        limits = {"size": request.size, "files": request.files}
        given = {field: limit for field, limit in limits.items() if limit is not None}
        if not 0 <= request.uid <= MAX_ID:
            raise SectorError(errno.EINVAL, f"{request.uid} is not a uid")
        if not all(0 <= limit <= LARGEST_QUOTA for limit in given.values()):
            raise SectorError(errno.EINVAL, "the quota is out of range")
        # Any log may hold a write to one of that user's files.
        self.access.folders.require_free_below(session, ROOT_INO)
        key = QuotaKind.USER, request.uid
        self.table.put(key, self.table.get(key)._replace(**given))
        self._audit(session, f"uid {request.uid}", self.table.get(key))
        return self._usage_of([request.uid])[0]

    def list_usage(self, request: ListUsage, session: SessionState) -> list[UserUsage]:
        user, uid = self.access.user(session, request.caller), request.uid
        if not session.is_admin(user.caller):
            if uid not in (None, user.uid):
                raise SectorError(errno.EACCES, "only an admin may see another user's usage")
            uid = user.uid
        if uid is None:
            uids = {*self.tree.usage.totals.by_owner(ROOT_INO), *self.table.users}
            uids.update(account.uid for account in self.access.authority.policy.accounts)
            return self._usage_of(sorted(uids))
        if not 0 <= uid <= MAX_ID:
            raise SectorError(errno.ENOENT, f"{uid} is not a uid")
        leases = self.access.folders
        unsent = [i for i, held in leases.held.items() if held.write_back and held.user.uid == uid]
        leases.require_all_free(session, WORK_INO, unsent)
        return self._usage_of([uid])

    def get_folder_space(self, request: GetFolderSpace, session: SessionState) -> FolderSpace:
        total, free = self.replicas.space()
        sizes, files = (total, free, free), (self.tree.count + FREE_FILES, FREE_FILES)
        keys = self._quotas_over(request, session) if self.table else []
        rooms = {key: (self.meter.room(key), self.table.get(key)) for key in keys}
        of_folders = [each for key, each in rooms.items() if key[0] is QuotaKind.FOLDER]
        if limits := [(int(room.size), quota.size) for room, quota in of_folders if quota.size]:
            left, limit = min(limits)
            fits = free // self.replicas.wanted_copies(request.ino)
            sizes = limit, max(0, left), max(0, min(left, fits))
        if limits := [(int(room.files), quota.files) for room, quota in of_folders if quota.files]:
            left, limit = min(limits)
            files = limit, max(0, left)
        left_of_each = (max(0, int(room.size)) for room, quota in rooms.values() if quota.size)
        return FolderSpace(*sizes, *files, min(left_of_each, default=None))

    def _quotas_over(self, request: GetFolderSpace, session: SessionState) -> list[QuotaKey]:
        """There are none for an inode that the user cannot reach, since `df` must not fail."""
        inode = self.tree.find(request.ino)
        if not inode and (maker := self.access.ranges.session_that_may_make(request.ino)):
            self.access.folders.require_log_sent(session, maker)
        if not inode or inode.ino >= FIRST_SNAPSHOT_INO:
            return []
        with SuppressRefusal():
            if not (user := self.access.user(session, request.caller)).path_checked:
                user.require_path_to(inode)
            folder = inode.ino if inode.is_folder else inode.parent
            return self.table.keys_for(self.tree.usage.path(folder), inode.uid)
        return []

    def _usage_of(self, uids: list[int]) -> list[UserUsage]:
        live, jobs, trash = map(self.tree.usage.totals.by_owner, (ROOT_INO, WORK_INO, self.trash))
        names = {account.uid: account.name for account in self.access.authority.policy.accounts}
        found = []
        for uid in uids:
            key = QuotaKind.USER, uid
            own, quota = live.get(uid, Amounts()), self.table.get(key)
            held = sum(orphan.allocated for orphan in self.meter.open_orphans(key))
            trashed = trash.get(uid, Amounts()).size + self.access.trash_queue.bytes_of[uid]
            apart = jobs.get(uid, Amounts()).size, trashed
            found.append(UserUsage(uid, names.get(uid, ""), *own[:2], *quota[:2], held, *apart))
        return found

    def _audit(self, session: SessionState, whose: str, quota: Quota) -> None:
        what = f"the quota of {whose}: {quota.size or 'any'} bytes, {quota.files or 'any'} files"
        self.access.authority.audit(Event.CHANGE, session.peer, what)
