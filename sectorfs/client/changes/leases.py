"""When a client asks for a folder's lease, and when it gives the lease back.

A lease costs a round trip and a listing, and another client may have to wait for its recall. So an
isolated change asks for none, and a lease goes back soon after its folder has fallen idle.
"""

import errno
import math
from collections.abc import Callable

import trio
from cachetools import TTLCache

from sectorfs.auth.permissions import UserRights
from sectorfs.client.changes.log import ChangeLog, LogBatch
from sectorfs.client.changes.open_files import LoggedOpenFiles
from sectorfs.client.changes.space import BundleSpaces
from sectorfs.client.changes.view import FolderView, LeasedView, LeaseTerms
from sectorfs.client.session.client import Client
from sectorfs.errors import SectorError
from sectorfs.protocol.changes import MAX_LEASED_ENTRIES, FolderGrant, LeaseFolders, LoggedRelease
from sectorfs.protocol.namespace import JOBS_INO, Entry
from sectorfs.protocol.sessions import Caller

CHECK_SECONDS = 0.1
IDLE_SECONDS = 2.5
BURST_SECONDS = 2.0  # changes this close together belong to one piece of work
WRITE_THROUGH_AFTER = 4  # changes of one folder's names
NEXT_FOLDER_SECONDS = 0.25  # in which a walk moves on from one folder to the next
ASK_AGAIN_SECONDS = 1.0
WRITE_BACK_HINT_SECONDS = 60.0  # after a write-back lease, even an isolated change asks
FIRST_ROOM = 1024  # entries; it grows with the work
MOST_ENTRIES = 1 << 16  # in all the leased folders
REMEMBERED = 1 << 12


class _InUse:
    """The files that a grant cannot describe, since requests of our own may be changing them."""

    def __init__(self, inos: set[int], is_open: Callable[[int], bool]) -> None:
        self.inos = inos
        self._is_open = is_open

    def __contains__(self, ino: object) -> bool:
        return ino in self.inos or (isinstance(ino, int) and self._is_open(ino))


class HeldLeases:
    """Takes leases into the view, and takes them out again."""

    def __init__(
        self,
        client: Client,
        view: LeasedView,
        log: ChangeLog,
        spaces: BundleSpaces,
        open_files: LoggedOpenFiles,
        nursery: trio.Nursery,
    ) -> None:
        self.is_stopped = False
        # Gets the entries of a write-through lease, and when they were asked for. The view keeps
        # only their names, but their attributes hold for as long as any answer of the master.
        self.on_listed: Callable[[list[Entry], float], object] = lambda entries, asked: None
        self._client = client
        self._view = view
        self._log = log
        self._spaces = spaces
        self._open_files = open_files
        self._nursery = nursery
        self._asking: dict[int, tuple[trio.Event, _InUse]] = {}
        self._changes = TTLCache[int, int](REMEMBERED, BURST_SECONDS, trio.current_time)
        self._refused = TTLCache[int, None](REMEMBERED, ASK_AGAIN_SECONDS, trio.current_time)
        self._last_change = -math.inf  # that found no lease
        self._room = FIRST_ROOM
        self._left: list[int] = []  # the folders for which the latest grant had no room
        self._write_back_until = -math.inf  # until then, a folder is likely to be an `fsync` one
        self._no_guess_until = -math.inf
        # Until then a new folder must earn its lease like an old one, since the work needs single
        # requests, as git's hard links do.
        self._wary_until = -math.inf
        # The latest folder to get a write-through lease, and its version then.
        self._latest: tuple[FolderView, int] | None = None
        self._is_expiring = False

    def usable(self, folder: int, caller: Caller) -> FolderView | None:
        found = self._view.folders.get(folder)
        if found and (found.terms.caller == caller or is_same_user(found.terms.caller, caller)):
            return found if leases_are_live(self._client, self._log) else None
        return None

    def expect_write_back(self) -> None:
        self._write_back_until = trio.current_time() + WRITE_BACK_HINT_SECONDS
        self._no_guess_until = -math.inf
        self._refused.clear()

    def expect_names(self, folder: int) -> None:
        """The folder has just been made, so it is likely to be filled."""
        if trio.current_time() > self._wary_until:
            self._changes[folder] = WRITE_THROUGH_AFTER

    def note_request(self, ino: int) -> None:
        """A request outside the log is about to open or change the file."""
        for _, in_use in self._asking.values():
            in_use.inos.add(ino)

    async def ask(self, caller: Caller, ino: int, *, names: bool, below: bool) -> None:
        """Asks for the lease that covers the inode, if that seems worth it. `names` says that a
        name in it is to change, and `below` that the work may go on through its subfolders."""
        if ino in self._asking:
            await self._asking[ino][0].wait()
            return
        if self._view.covers(ino) or ino == JOBS_INO:
            return
        now = trio.current_time()
        is_burst, self._last_change = now < self._last_change + BURST_SECONDS, now
        if not is_burst:
            self._room = FIRST_ROOM
        count = self._changes[ino] = self._changes.get(ino, 0) + names
        write_through = count >= WRITE_THROUGH_AFTER
        if count == WRITE_THROUGH_AFTER:
            self._wary_until = -math.inf
        if names and self._last_lease_paid(now):
            write_through, self._latest = True, None
        is_guess = (is_burst or now < self._write_back_until) and now > self._no_guess_until
        can_ask = self._client.session.connection and not (self.is_stopped or self._log.is_stalled)
        if (write_through or is_guess) and can_ask and ino not in self._refused:
            left, self._left = self._left if below and is_burst else [], []
            ahead = [each for each in left if not self._log.last_touching([each])]
            await self._ask(LeaseFolders(caller, ino, self._room, write_through, below, ahead))

    def end(self, folder: FolderView) -> None:
        """Stops using the lease at once. It goes back after the changes that were made under it."""
        for node in folder.names.values():
            self._open_files.hand_over(node)
        self._view.drop_folder(folder)
        self.release(folder.attr.ino, folder.terms.fence).released[folder.attr.ino] = folder

    def end_for_request(self, ino: int) -> None:
        """A change of this folder has to go as a single request, which would recall the lease."""
        if folder := self._view.folders.get(ino):
            self.end(folder)
            self._refused[ino] = None
            if not folder.terms.write_back:  # such work tends to go on, in other folders too
                self._wary_until = trio.current_time() + BURST_SECONDS

    def end_all(self) -> None:
        for folder in list(self._view.folders.values()):
            self.end(folder)

    def release(self, ino: int, fence: int) -> LogBatch:
        return self._log.add(LoggedRelease(ino, fence), False, ino)

    def recall(self, ino: int, fence: int) -> None:
        folder = self._view.folders.get(ino)
        if folder and folder.terms.fence == fence:
            self.end(folder)
            self._refused[ino] = None
        # The recall may have overtaken its grant, and the master will repeat it.
        elif not self._asking and not self._log.last_touching([ino]):
            self.release(ino, fence)
        if batch := self._log.last_touching([ino]):
            self._log.hurry(batch)

    def _last_lease_paid(self, now: float) -> bool:
        """Whether the work has just changed many names in one folder, as it may in the next."""
        if not self._latest or now < self._wary_until:
            return False
        folder, version = self._latest
        is_busy = folder.attr.version >= version + WRITE_THROUGH_AFTER
        return is_busy and now < folder.used + NEXT_FOLDER_SECONDS

    async def _ask(self, request: LeaseFolders) -> None:
        connection, asked = self._client.session.connection, trio.current_time()
        in_use = _InUse(self._client.inodes_being_changed(), self._open_files.is_in_use)
        answered, _ = self._asking[request.ino] = trio.Event(), in_use
        try:
            grant = await self._client.call(request)
            self._learn(request, grant)
            if connection is self._client.session.connection and not self.is_stopped:
                self._adopt(request.caller, grant, in_use)
                if grant.folders and not grant.write_back:
                    self.on_listed(grant.folders[0].entries, asked)
        except SectorError as error:
            self._refused[request.ino] = None
            if error.errno == errno.EIO:  # the single request would only wait as long again
                raise
        finally:
            del self._asking[request.ino]
            answered.set()

    def _learn(self, request: LeaseFolders, grant: FolderGrant) -> None:
        now = trio.current_time()
        self._room, self._left = min(2 * self._room, MAX_LEASED_ENTRIES), grant.left
        if grant.write_back:
            self._write_back_until = now + WRITE_BACK_HINT_SECONDS
        else:
            self._write_back_until, self._no_guess_until = -math.inf, now + BURST_SECONDS
        if grant.lacks_room and request.room < MAX_LEASED_ENTRIES:
            self._no_guess_until = -math.inf  # the next change asks for more
        elif not grant.folders and (grant.write_back or request.write_through):
            self._refused[request.ino] = None
            if not self._changes.get(request.ino):
                # It may be a file, and each of its neighbours would be refused in turn.
                self._no_guess_until = now + ASK_AGAIN_SECONDS / 4

    def _adopt(self, caller: Caller, grant: FolderGrant, in_use: _InUse) -> None:
        if not grant.user:
            return
        caller, now = Caller(caller.uid, caller.gid, caller.groups), trio.current_time()
        rights = UserRights(grant.user)
        limited = frozenset(grant.limited_uids)
        terms = LeaseTerms(
            caller, rights, grant.fence, grant.write_back, grant.path_checked, limited
        )
        for granted in grant.folders:
            if revoked := self._view.folders.get(granted.attr.ino):
                self.end(revoked)
            space = self._spaces.of(caller, granted.policy_root, granted.write_back)
            folder = FolderView(granted.attr, granted.parent, terms, space, now)
            self._view.add_granted(granted, folder, in_use)
            self._latest = None if grant.write_back else (folder, folder.attr.version)
        if not self._is_expiring:
            self._is_expiring = True
            self._nursery.start_soon(self._expire)

    async def _expire(self) -> None:
        view, next_sweep = self._view, 0.0
        while view.folders:
            await trio.sleep(CHECK_SECONDS)
            self._open_files.name_due_files()
            now = trio.current_time()
            if now < next_sweep and view.entries <= MOST_ENTRIES:
                continue
            next_sweep = now + 4 * CHECK_SECONDS
            for folder in sorted(view.folders.values(), key=lambda folder: folder.used):
                if folder.used > now - IDLE_SECONDS and view.entries <= MOST_ENTRIES:
                    break
                self.end(folder)
        self._spaces.forget()
        self._latest, self._is_expiring = None, False


def leases_are_live(client: Client, log: ChangeLog) -> bool:
    """Whether the session cannot have ended, and the log is getting through."""
    session = client.session
    if session.connection is None or session.welcome is None or log.is_stalled or log.is_overfull:
        return False
    return trio.current_time() < client.last_answered + session.welcome.timeout / 2


def is_same_user(one: Caller, other: Caller) -> bool:
    return one.uid == other.uid and one.gid == other.gid and one.groups == other.groups
