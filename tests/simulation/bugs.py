"""Bugs to plant, which show that the checks can fail."""

from sectorfs.master.fs.leases import LeaseManager
from sectorfs.master.sessions.dispatcher import SessionDispatcher
from sectorfs.master.sessions.invalidation import Invalidator


def accept_commits_without_the_lease():
    LeaseManager.use = lambda *_: None


def acknowledge_before_mounts_have_heard():
    async def heard(*_):
        pass

    Invalidator.heard = heard


def forget_replies():
    SessionDispatcher._store_reply = lambda *_: None


BUGS = {
    "leases": accept_commits_without_the_lease,
    "invalidation": acknowledge_before_mounts_have_heard,
    "once": forget_replies,
}
