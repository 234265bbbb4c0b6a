"""The parts that keep quotas, and what the rest of the file system asks of them."""

from typing import Any, NoReturn

import trio

from sectorfs.master.fs.access import Access
from sectorfs.master.fs.quotas.enforcer import QuotaEnforcer
from sectorfs.master.fs.quotas.meter import QuotaMeter
from sectorfs.master.fs.quotas.removal import RemovedQuotas
from sectorfs.master.fs.quotas.requests import QuotaRequests
from sectorfs.master.fs.quotas.settings import QuotaSettings
from sectorfs.master.fs.quotas.table import QuotaKind, QuotaTable
from sectorfs.master.fs.quotas.uncommitted import UncommittedLimit
from sectorfs.master.meta.changes import EntryAdded
from sectorfs.master.meta.store.store import Store
from sectorfs.master.replicas.service import Replicas
from sectorfs.master.sessions.dispatcher import SessionDispatcher
from sectorfs.master.sessions.session import SessionState
from sectorfs.master.sessions.sessions import Sessions
from sectorfs.protocol.quotas import GetFolderSpace, ListUsage, SetUserQuota
from sectorfs.wire.messages import Request

TIDY_SECONDS = 2.0


class Quotas:
    """Builds the parts. Until there is a quota, none of them runs for a change."""

    def __init__(
        self, store: Store, access: Access, replicas: Replicas, sessions: Sessions, trash: int
    ) -> None:
        self._store = store
        self._tree = tree = access.tree
        self._trash = trash
        self.table = table = QuotaTable(store)
        self._meter = meter = QuotaMeter(store, tree, table, access.handles)
        self.enforcer = QuotaEnforcer(store, tree, table, meter, access.folders)
        self.settings = settings = QuotaSettings(store, tree, table, replicas.state.policies)
        self.requests = QuotaRequests(tree, access, table, meter, settings, replicas, trash)
        self.uncommitted = UncommittedLimit(
            table, meter, self.enforcer, replicas, sessions, access.authority
        )

    def add_routes(self, dispatcher: SessionDispatcher) -> None:
        def start() -> None:
            self._meter.start()
            RemovedQuotas(self._store, self._tree, self.table, self._trash)
            self._store.changes.subscribe(EntryAdded, self.settings.note_arrival)
            dispatcher.check_change = self._check_change

        dispatcher.add(GetFolderSpace, self.requests.get_folder_space)
        dispatcher.add(ListUsage, self.requests.list_usage)
        dispatcher.add(SetUserQuota, self.requests.set_user_quota)
        self.table.when_first_used(start)

    async def tidy_usage(self) -> NoReturn:
        """Without this, an idle master would keep the totals of folders that are long gone."""
        while True:
            await trio.sleep(TIDY_SECONDS)
            self._tree.usage.totals.empty_log_if_idle()

    def is_boundary(self, folder: int) -> bool:
        """Whether a rename into the folder, or out of it, may add to a quota."""
        return folder in self.table.folders or folder in self._tree.usage.tops

    def excess_trash(self) -> dict[int, int]:
        """For each user who has more in the trash than their quota, by how many bytes."""
        users = self.table.users
        trash = self._tree.usage.totals.by_owner(self._trash) if users else {}
        limits = {uid: users[uid].size for uid in trash if uid in users and users[uid].size}
        return {
            uid: trash[uid].size - most for uid, most in limits.items() if trash[uid].size > most
        }

    def pass_on(self, old: int, new: int) -> None:
        """A job's output is about to take the place of a folder, and takes on its quota too."""
        if not (quota := self.table.folders.get(old)):
            return
        key = QuotaKind.FOLDER, new
        self.table.put(key, quota)
        before, after = map(self._tree.usage.totals.of, (old, new))
        by_size = bool(quota.size) and after.size > max(quota.size, before.size)
        if by_size or (quota.files and after.files > max(quota.files, before.files)):
            raise self.enforcer.refusal(key, by_size=by_size, named_as=old)

    def _check_change(self, request: Request[Any], session: SessionState) -> None:
        if self.settings.arrivals:
            self.settings.check_arrivals(session)
        if self._meter.charges:
            self.enforcer.check_request(request, session)
