import errno
import random
import stat
from contextlib import closing, suppress

import pytest

from sectorfs.master.meta import inode_rows
from sectorfs.master.meta.inode import Inode
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from tests.support.master import on_both_stores, open_database, refused

FILE = stat.S_IFREG | 0o644


@pytest.fixture
def store(database):
    with closing(open_database(database)) as opened:
        yield Store(opened)


def test_an_inode_is_written_once_in_a_commit(store):
    tree, logged = Tree(store), []
    store.on_commit = lambda _, log: logged.extend(sql for sql, _ in log if "inodes" in sql)
    kept, erased = tree.make(FILE, 0, 0, 1), tree.make(FILE, 0, 0, 1)
    tree.update(kept.ino, size=5)
    tree.erase(erased)
    store.commit()
    assert len(logged) == 1
    assert store.rows("SELECT ino, size FROM inodes") == [(kept.ino, 5)]


def test_what_the_table_would_refuse_is_refused_at_once(store):
    tree = Tree(store)
    inode = tree.make(FILE, 0, 0, 1)
    for columns in ({"ino": inode.ino}, {"mtime": 1 << 63}):
        with refused(errno.EINVAL):
            tree.make(FILE, 0, 0, 1, **columns)
    with refused(errno.EINVAL):
        tree.update(inode.ino, mtime=-1 - (1 << 63))
    store.commit()
    assert Tree(store).get(inode.ino) == inode


@on_both_stores
def test_cache_and_table_agree_after_any_mix_of_failures_queries_and_commits(store, monkeypatch):
    def block(model, depth):
        with suppress(KeyError), store.transaction():
            inner = dict(model)
            for _ in range(chance.randrange(5)):
                ino, draw = chance.randrange(1, 9), chance.random()
                if draw < 0.25 and depth < 3:
                    inner = block(inner, depth + 1)
                elif draw < 0.35:
                    assert stored() == inner
                elif ino not in inner:
                    inner[ino] = tree.make(FILE, 0, 0, 1, ino=ino)
                elif draw < 0.5:
                    tree.erase(inner.pop(ino))
                else:
                    inner[ino] = tree.update(ino, size=chance.randrange(3))
            if chance.random() < 0.3:
                raise KeyError
            return inner
        return model

    def stored():
        return {row[0]: Inode(*row) for row in store.rows("SELECT * FROM inodes")}

    monkeypatch.setattr(inode_rows, "CACHED_INODES", 3)
    chance, tree, model = random.Random(1), Tree(store), {}
    for _ in range(300):
        model = block(model, 0)
        assert [tree.find(ino) for ino in range(9)] == [model.get(ino) for ino in range(9)]
        if chance.random() < 0.1:
            store.commit()
            assert stored() == model
