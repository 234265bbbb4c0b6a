import errno
from contextlib import closing

import pytest

from sectorfs.errors import SectorError
from sectorfs.master.meta.changes import (
    ContentChanged,
    EntryAdded,
    EntryRemoved,
    InodeCreated,
    InodeErased,
    InodeUpdated,
    LeaseRevoked,
    WriteBegan,
    WriteEnded,
    XattrChanged,
)
from sectorfs.master.meta.store.store import Store
from sectorfs.protocol.namespace import RENAME_EXCHANGE, ROOT_INO
from sectorfs.protocol.sessions import EndSession
from tests.support.master import ALICE, open_database, refused


@pytest.fixture
def store(database):
    with closing(open_database(database)) as opened:
        yield Store(opened)


def record(store, *kinds):
    """A list that gains one list of records for each transaction."""
    transactions = []
    store.changes.subscribe_after(kinds, lambda changes: transactions.append(changes))
    return transactions


def test_a_transaction_yields_its_records_once_and_none_of_those_rolled_back(store):
    transactions = record(store, WriteEnded, LeaseRevoked)
    with pytest.raises(KeyError), store.transaction():
        store.emit(WriteEnded(1))
        raise KeyError
    with store.transaction():
        store.emit(WriteEnded(2))
        with pytest.raises(KeyError), store.transaction():
            store.emit(WriteEnded(3))
            raise KeyError
        with store.transaction():
            store.emit(LeaseRevoked(4))
            store.emit(XattrChanged(5, b"user.a"))
        assert transactions == []
    store.emit(WriteEnded(6))
    assert transactions == [[WriteEnded(2), LeaseRevoked(4)], [WriteEnded(6)]]


async def test_a_subscriber_writes_in_the_transaction_and_can_refuse_the_call(master, alice):
    store = master.term.store

    def note_and_refuse_b(change):
        store.set_setting("last", change.name)
        if change.name == b"b":
            raise SectorError(errno.EDQUOT)

    store.changes.subscribe(EntryAdded, note_and_refuse_b)
    await alice.mkdir("a")
    count, transactions = master.term.tree.count, record(store, InodeCreated, InodeUpdated)
    with refused(errno.EDQUOT):
        await alice.create("b")
    assert (store.setting("last"), transactions, master.term.tree.count) == (b"a", [], count)
    assert await alice.names("/") == [".jobs", "a"]


async def test_the_records_tell_a_files_life_in_order(master, root, alice):
    await root.turn_trash_off()
    life = [InodeCreated, EntryAdded, WriteBegan, ContentChanged, WriteEnded, XattrChanged]
    life += [EntryRemoved, InodeErased]
    transactions = record(master.term.store, *life)
    await alice.write("f")
    await alice.set_xattr("f", b"user.a", b"1")
    await alice.remove("f")
    changes = [change for transaction in transactions for change in transaction]
    assert [type(change) for change in changes] == life
    assert changes[1].actor.caller == changes[6].actor.caller == ALICE
    assert (changes[3].inode.size, changes[6].inode.nlink) == (10, 0)


async def test_a_session_that_ends_with_a_file_open_may_have_lost_writes(master, alice):
    ino = (await alice.create("f")).attr.ino
    transactions = record(master.term.store, WriteEnded, LeaseRevoked)
    await alice.call(EndSession())
    assert transactions == [[LeaseRevoked(ino), WriteEnded(ino, lost_writes=True)]]


async def test_the_records_suffice_to_keep_a_copy_of_the_tables(master, alice, root):
    store, tree = master.term.store, master.term.tree
    select = "SELECT parent, name, ino FROM entries"
    entries = set(store.rows(select))
    inodes = {ino: tree.get(ino) for ino in store.column("SELECT ino FROM inodes")}
    kinds = InodeCreated, InodeUpdated, InodeErased, EntryAdded, EntryRemoved
    transactions = record(store, *kinds)

    await alice.mkdir("d")
    for name in ("a", "b", "c", "d/e", ".jobs/job.toml"):
        await alice.write(name)
    await alice.link("a", "d/a")
    await alice.rename("b", "c")
    await alice.rename("c", "renamed")
    await alice.rename("renamed", "d/e", RENAME_EXCHANGE)
    await alice.rename("d/e", "a")
    await alice.change("a", size=3)
    await root.change("d/a", uid=7)
    await alice.call(await alice.file(ROOT_INO, b"renamed", replace=True))
    await alice.remove(".jobs/job.toml")

    for change in (change for transaction in transactions for change in transaction):
        match change:
            case InodeCreated(inode):
                inodes[inode.ino] = inode
            case InodeUpdated(before, after):
                assert inodes[after.ino] == before
                inodes[after.ino] = after
            case InodeErased(inode):
                assert inodes.pop(inode.ino) == inode
            case EntryAdded(folder, name, inode):
                entries.add((folder, name, inode.ino))
            case EntryRemoved(folder, name, inode):
                entries.remove((folder, name, inode.ino))
    assert entries == set(store.rows(select))
    assert inodes == {ino: tree.get(ino) for ino in store.column("SELECT ino FROM inodes")}
