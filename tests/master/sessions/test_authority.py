import contextlib
import errno
import os
import stat
import subprocess
import sys

import pytest

from sectorfs.master.meta.store.database import Sqlite
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.sessions.authority import Authority
from sectorfs.protocol.namespace import JOBS_INO, ROOT_INO
from sectorfs.protocol.security import Account
from sectorfs.protocol.sessions import Caller
from sectorfs.wire.identity import Peer, Role
from tests.support.security import policy, refused

ANA = Account("ana", 2001, 2001, read=(), write=("/home/ana",), jobs=False)


@pytest.fixture
def store(tmp_path):
    with contextlib.closing(Store(Sqlite(tmp_path / "db"))) as opened:
        yield opened


def test_before_its_first_policy_the_master_lets_nobody_act(store):
    with refused("not yet heard from the security server", errno.EHOSTUNREACH):
        Authority(store).user(Peer(Role.ADMIN), Caller(0, 0))


def test_a_restarted_master_has_its_policy_and_key_without_the_security_server(store):
    first = Authority(store)
    first.adopt(policy(ANA, key_generation=3))
    second = Authority(store)
    assert "may not run jobs" in second.job_refusal(2001)
    assert second.signer.slave_key == first.signer.slave_key


def test_privileges_follow_a_files_names(store):
    tree, authority = Tree(store), Authority(store)
    tree.create_root(0, 0)
    authority.adopt(policy(ANA))

    def make(parent, name, kind=stat.S_IFDIR):
        ino = tree.make(kind | 0o777, 0, 0, parent).ino
        tree.add_entry(parent, name, ino)
        return ino

    home = make(ROOT_INO, b"home")
    hers, his = make(home, b"ana"), make(home, b"bob")
    file = make(his, b"file", stat.S_IFREG)
    authority.check_privilege(2002, file, os.W_OK)
    authority.check_privilege(2001, make(JOBS_INO, b"spec.toml", stat.S_IFREG), os.W_OK)
    with refused("no privilege to read"):
        authority.check_privilege(2001, file, os.R_OK)
    tree.add_entry(hers, b"link", file)
    authority.check_privilege(2001, file, os.W_OK)
    tree.rename_entry(home, b"ana", b"former")
    with refused("no privilege to write"):
        authority.check_privilege(2001, file, os.W_OK)


def test_following_the_policy_and_renewing_cost_no_heavy_import():
    program = (
        "import sys, sectorfs.master.sessions.authority, sectorfs.auth.renewal\n"
        "print(sorted({'cryptography', 'argon2'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
