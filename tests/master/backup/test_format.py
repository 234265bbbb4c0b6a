import errno

from hypothesis import given
from hypothesis import strategies as st

from sectorfs.auth.recovery import RecoveryKey
from sectorfs.master.backup import format
from sectorfs.master.backup.format import CommitId, Item
from tests.support.master import refused

KEY = RecoveryKey.generate()


def item(first, last):
    return Item("series", first, CommitId(last, "term"), "nonce")


@given(st.sets(st.integers(1, 20)), st.sets(st.tuples(st.integers(1, 20), st.integers(0, 4))))
def test_a_chain_reaches_as_far_as_commits_follow_each_other(snapshots, logs):
    items = [item(0, last) for last in snapshots] + [item(at, at + more) for at, more in logs]
    names = [name for one in items for name in (one.name, one.part_name(0))]
    links = format.chain(format.whole_items([*names, item(0, 99).part_name(0), "slaves"]))
    reach = max(snapshots, default=None)
    while reach and any(at <= reach + 1 <= at + more for at, more in logs):
        reach += 1
    assert (links[-1].last.position if links else None) == reach


def test_a_blob_opens_only_under_its_own_name_and_key():
    blob = format.wrap(KEY.public_key, "a", b"secret")
    assert format.unwrap(KEY.unseal, "a", blob, bytes) == b"secret"
    with refused(errno.EBADMSG):
        format.unwrap(KEY.unseal, "b", blob, bytes)
    with refused(errno.EBADMSG):
        format.unwrap(RecoveryKey.generate().unseal, "a", blob, bytes)


def test_a_backup_from_a_newer_release_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(format, "VERSION", format.VERSION + 1)
        blob = format.wrap(KEY.public_key, "a", b"")
    with refused(errno.EINVAL, "newer release"):
        format.unwrap(KEY.unseal, "a", blob, bytes)
