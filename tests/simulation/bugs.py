"""Bugs to plant, which show that the checks can fail."""

import random

import trio

from sectorfs.client.changes.tree import LoggedTree
from sectorfs.master.fs.folder_leases import FolderLeaseManager
from sectorfs.master.fs.leases import LeaseManager
from sectorfs.master.fs.locks import LockManager
from sectorfs.master.meta.history.versions import VersionHistory
from sectorfs.master.meta.store.database import Sqlite
from sectorfs.master.meta.usage.ledger import UsageLedger
from sectorfs.master.sessions.dispatcher import SessionDispatcher
from sectorfs.master.sessions.invalidation import Invalidator
from sectorfs.master.sessions.sessions import Sessions
from sectorfs.mount.cache.readers import ReadPrefetcher
from sectorfs.slave.volume.packs import OpenPack


def _replace(kind, method, stand_in):
    assert hasattr(kind, method), f"{kind.__name__}.{method} has been renamed"
    setattr(kind, method, stand_in)


def accept_commits_without_the_lease():
    _replace(LeaseManager, "use", lambda *_: None)


def acknowledge_before_mounts_have_heard():
    _replace(Invalidator, "wait_for", lambda *_: trio.lowlevel.checkpoint())


def use_files_opened_ahead_after_they_change():
    _replace(ReadPrefetcher, "_is_current", lambda *_: True)


def forget_replies():
    _replace(SessionDispatcher, "_store_reply", lambda *_: None)


def acknowledge_writes_unsynced():
    _replace(OpenPack, "sync", lambda *_: None)


def acknowledge_commits_unsynced():
    sync = Sqlite.sync
    _replace(Sqlite, "sync", lambda database: random.random() < 0.02 and sync(database))


def grant_every_lock():
    _replace(LockManager, "_conflict", lambda *_: None)


def never_recall_folders():
    for method in ("require_current_files", "require_current_names"):
        _replace(FolderLeaseManager, method, lambda *_: None)


def return_from_fsync_at_once():
    _replace(LoggedTree, "sync", lambda *_: trio.lowlevel.checkpoint())


def go_on_after_a_lost_log():
    _replace(LoggedTree, "_refuse_after_loss", lambda *_: None)


def keep_no_old_versions():
    _replace(VersionHistory, "_keep", lambda *_: None)


def evict_by_hanging_up():
    _replace(Sessions, "evict", lambda sessions, session: sessions._disconnect(session, "evicted"))


def count_no_new_file():
    _replace(UsageLedger, "_inode_created", lambda *_: None)


BUGS = {
    "usage": count_no_new_file,
    "eviction": evict_by_hanging_up,
    "leases": accept_commits_without_the_lease,
    "invalidation": acknowledge_before_mounts_have_heard,
    "prefetch": use_files_opened_ahead_after_they_change,
    "once": forget_replies,
    "sync": acknowledge_writes_unsynced,
    "commits": acknowledge_commits_unsynced,
    "locks": grant_every_lock,
    "recall": never_recall_folders,
    "fsync": return_from_fsync_at_once,
    "order": go_on_after_a_lost_log,
    "history": keep_no_old_versions,
}
