"""The cache of whole folders' names always agrees with the table."""

import contextlib
import random
import stat

import pytest

from sectorfs.master.meta import names
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.protocol.namespace import ROOT_INO
from tests.support.master import open_database

NAMES = [b"a", b"b", b"c", b"d"]


@pytest.mark.parametrize("most", [10, names.MOST_NAMES])
def test_lookups_agree_with_the_table_through_changes_and_rollbacks(tmp_path, monkeypatch, most):
    def change():
        folder, (name, other) = chance.choice(folders), chance.sample(NAMES, 2)
        new = tree.make(stat.S_IFREG, 0, 0, folder)
        if chance.random() < 0.2:
            tree.cache_names(folder, tree.entries(folder, 0, 100))
        if not (old := tree.child(folder, name)):
            if chance.random() < 0.5:
                tree.add_entry(folder, name, new.ino)
            else:
                tree.add_entries(folder, {name: new})
        elif not tree.child(folder, other):
            tree.rename_entry(folder, name, other)
        elif chance.random() < 0.5:
            tree.repoint_entry(folder, name, new.ino)
        else:
            tree.drop_entries(folder, {name: old})

    monkeypatch.setattr(names, "MOST_NAMES", most)
    chance = random.Random(most)
    with contextlib.closing(open_database(f"{tmp_path}/db")) as database:
        tree = Tree(store := Store(database))
        tree.create_root(0, 0)
        with store.transaction():
            folders = [tree.make(stat.S_IFDIR, 0, 0, ROOT_INO).ino for _ in range(3)]
        for _ in range(300):
            with contextlib.suppress(ZeroDivisionError), store.transaction():
                for _ in range(chance.randint(1, 4)):
                    change()
                if chance.random() < 0.3:
                    raise ZeroDivisionError
            for folder in folders:
                stored = dict(store.rows("SELECT name, ino FROM entries WHERE parent = ?", folder))
                assert {n: i.ino for n, i in tree.children(folder, NAMES).items()} == stored
