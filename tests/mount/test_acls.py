"""ACLs and root's attributes, through mounts."""

import errno
import os
import random
import re
import stat
import time
from pathlib import Path

import pytest

from sectorfs.protocol.sessions import CACHE_SECONDS, Caller
from tests.support.acls import (
    ACCESS,
    CAPABILITY,
    DEFAULT,
    NET_RAW,
    PEOPLE,
    acl,
    acting_as,
    folder_on_ext4,
    random_acl,
)
from tests.support.metrics import requests_taken

pytestmark = pytest.mark.needs_root

ROOT, (ANA, BOB, _) = Caller(0, 0), PEOPLE
NAMES = ["f", "g", "d", "d", "e", "d/f", "d/e", "e/f", "d/e/f"]
MODES = [0o777, 0o777, 0o775, 0o2775, 0o1777, 0o750, 0o705, 0o666, 0o640]
SHARED = acl("u::rw,u:1002:r,g::,m::r,o::")


def outcome(operation, *arguments):
    try:
        return operation(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]


def xattrs(path):
    return {name: os.getxattr(path, name) for name in os.listxattr(path)}


def rights(path):
    status = path.lstat()
    return status.st_mode, status.st_uid, status.st_gid, xattrs(path)


def write(path, flags, mode=0o666):
    descriptor = os.open(path, os.O_WRONLY | flags, mode)
    try:
        os.write(descriptor, b"x")
    finally:
        os.close(descriptor)


def allowed(path):
    return [os.access(path, want, effective_ids=True) for want in (1, 2, 4, 6)]


def random_operation(chance):
    one, other, mode = chance.choice(NAMES), chance.choice(NAMES), chance.choice(MODES)
    value, which = random_acl(chance), chance.choice([ACCESS, ACCESS, DEFAULT])
    gid = chance.choice([1001, 2000, 2001])
    weighted = {
        "create": (4, lambda top: write(top / one, os.O_CREAT, mode & 0o777)),
        "mkdir": (3, lambda top: (top / one[0]).mkdir(mode)),
        "mkdir below": (1, lambda top: (top / one).mkdir(mode)),
        "setfacl": (8, lambda top: os.setxattr(top / one, which, value)),
        "setfacl -b": (1, lambda top: os.removexattr(top / one, which)),
        "chmod": (2, lambda top: (top / one).chmod(mode)),
        "chgrp": (1, lambda top: os.chown(top / one, -1, gid)),
        "unlink": (1, lambda top: (top / one).unlink()),
        "rename": (1, lambda top: os.rename(top / one, top / other)),
        "read": (2, lambda top: (top / one).read_bytes()),
        "list": (1, lambda top: sorted(os.listdir(top / one))),
        "access": (3, lambda top: allowed(top / one)),
        "getfacl": (2, lambda top: os.getxattr(top / one, which)),
        "stat": (2, lambda top: rights(top / one)),
    }
    (name,) = chance.choices(list(weighted), [weight for weight, _ in weighted.values()])
    return f"{name} {one} {other}", weighted[name][1]


@pytest.mark.parametrize("seed", range(int(os.environ.get("SECTOR_SEEDS", 1))))
def test_random_operations_by_several_users_end_as_on_ext4(a, b, durability, seed):
    """Each folder starts with one user on one mount, so that the changes go through the log."""
    chance, outcomes = random.Random(f"{seed} {durability}"), []
    with folder_on_ext4() as ext4:
        for top in map(str, range(4)):
            default = random_acl(chance)
            for home in (a, ext4):
                (home / top).mkdir()
                (home / top).chmod(0o777)
                if int(top) % 2:
                    os.setxattr(home / top, DEFAULT, default)
            for step in range(150):
                user = ANA if step < 60 else chance.choice([ROOT, ANA, *PEOPLE])
                mount = a if step < 60 else chance.choice([a, b])
                what, operation = random_operation(chance)
                with acting_as(user, chance.choice([0, 0o022, 0o077])):
                    outcomes.append(outcome(operation, ext4 / top))
                    assert outcome(operation, mount / top) == outcomes[-1], (top, step, user, what)
            for path in (Path(top, name) for name in NAMES):
                found = [outcome(rights, home / path) for home in (b, a, ext4)]
                assert found == found[-1:] * 3, path
                for user in PEOPLE:
                    with acting_as(user):
                        assert allowed(a / path) == allowed(b / path) == allowed(ext4 / path)
    assert None in outcomes and "EACCES" in outcomes


def test_a_change_of_an_acl_holds_on_the_other_mount_when_it_returns(a, b, durability):
    (a / "d").mkdir(0o700)
    (a / "d" / "f").write_text("text")
    for _ in range(3):
        assert outcome(os.getxattr, a / "d" / "f", ACCESS) == "ENODATA"
        os.setxattr(b / "d" / "f", ACCESS, SHARED)
        assert os.getxattr(a / "d" / "f", ACCESS) == SHARED
        for entry, expected in (("u:1002:x", "text"), ("u:1001:x", "EACCES")):
            os.setxattr(b / "d", ACCESS, acl(f"u::rwx,{entry},g::,m::x,o::"))
            with acting_as(BOB):
                assert outcome((a / "d" / "f").read_text) == expected
        os.removexattr(b / "d" / "f", ACCESS)


def test_a_file_found_by_a_new_name_does_not_keep_an_old_acl(a, b):
    (a / "f").touch()
    os.link(a / "f", a / "g")
    os.setxattr(a / "f", ACCESS, SHARED)
    assert os.getxattr(b / "f", ACCESS) == SHARED
    time.sleep(CACHE_SECONDS)  # after which the master does not tell `b` of changes
    os.removexattr(a / "f", ACCESS)
    assert outcome(os.getxattr, b / "g", ACCESS) == "ENODATA"


@pytest.mark.parametrize(
    "copy",
    [
        "cp -a $FROM $TO",
        "rsync -aAX $FROM/ $TO",
        "mkdir $TO; tar -C $FROM --acls --xattrs -c . | "
        "tar -C $TO --acls --xattrs --xattrs-include='*' -x",
    ],
    ids=["cp", "rsync", "tar"],
)
def test_tools_keep_acls_both_ways(cluster, a, b, durability, copy):
    def described(top):
        return {path.relative_to(top): rights(path) for path in [top, *top.rglob("*")]}

    with folder_on_ext4() as ext4:
        tree = """mkdir -p tree/{shared,plain}; cd tree; echo > plain/f; echo > tool
            setfacl -m u:1002:rwx,d:g:2000:rx shared; mkdir shared/inner; echo > shared/f
            echo > shared/bare; setfacl -b shared/bare; chmod 640 shared/f
            setcap cap_net_raw+ep tool; setfattr -n trusted.a -v 1 tool"""
        cluster.shell(tree, cwd=ext4)
        for source, target in ((ext4 / "tree", a / "tree"), (b / "tree", ext4 / "back")):
            assert not cluster.shell(f"FROM={source} TO={target}; {copy}").stderr
        assert described(b / "tree") == described(ext4 / "back") == described(ext4 / "tree")


@pytest.mark.parametrize(
    "change",
    [
        lambda path: write(path, 0),
        lambda path: write(path, os.O_APPEND),
        lambda path: path.write_text(""),
        lambda path: os.truncate(path, 1),
        lambda path: os.chown(path, -1, 2000),
    ],
    ids=["write", "append", "empty", "truncate", "chown"],
)
def test_a_change_on_either_mount_removes_a_capability(a, b, durability, change):
    (a / "f").write_text("text")
    os.chown(a / "f", ANA.uid, ANA.gid)
    for mount, user in ((a, ROOT), (b, ROOT), (a, ANA), (b, ANA)):
        os.setxattr(a / "f", CAPABILITY, NET_RAW)
        (a / "f").chmod(0o755)
        assert os.getxattr(a / "f", CAPABILITY) == os.getxattr(b / "f", CAPABILITY) == NET_RAW
        with acting_as(user):
            change(mount / "f")
        assert [outcome(os.getxattr, each / "f", CAPABILITY) for each in (a, b)] == ["ENODATA"] * 2


def test_a_capability_outlasts_the_commit_of_earlier_writes(a, b, durability):
    for name, setter in (("here", a), ("there", b)):
        with open(a / name, "wb", buffering=0) as file:
            file.write(b"text")
            os.setxattr(setter / name, CAPABILITY, NET_RAW)
        assert xattrs(b / name) == xattrs(a / name) == {CAPABILITY: NET_RAW}


def test_only_root_sets_its_namespaces_and_sees_trusted(a, b):
    (a / "f").touch()
    os.chown(a / "f", ANA.uid, ANA.gid)
    for name in ("trusted.a", "security.a"):
        os.setxattr(a / "f", name, b"1")
        with acting_as(ANA):
            assert outcome(os.setxattr, a / "f", name, b"2") == "EPERM"
    assert xattrs(b / "f") == {"trusted.a": b"1", "security.a": b"1"}
    with acting_as(ANA):
        assert xattrs(b / "f") == {"security.a": b"1"}
    assert outcome(os.setxattr, a / "f", "security.selinux", b"x") in ("ENOTSUP", "EOPNOTSUPP")


def test_replicas_are_shown_to_those_whom_the_acl_lets_read(cluster, a):
    (a / "f").write_text("text")
    os.chown(a / "f", 0, ANA.gid)
    os.setxattr(a / "f", ACCESS, SHARED)
    copies = cluster.mount / ".replicas" / a.name / "f"
    with acting_as(BOB):
        assert next(copies.iterdir()).read_text() == "text"
    with acting_as(ANA):
        assert outcome(os.listdir, copies) == "EACCES"


def test_the_guide_shares_a_folder_with_one_colleague(cluster, a):
    page = (Path(__file__).parents[2] / "docs" / "sharing.md").read_text()
    page = page.replace("/sector/home/ana", str(a)).replace("bob", str(BOB.uid))
    share, unshare = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    as_ana = {"user": ANA.uid, "group": ANA.gid, "umask": 0o077, "cwd": a}
    os.chown(a, ANA.uid, ANA.gid)
    cluster.shell("chmod 700 .; mkdir survey; echo old > survey/old", **as_ana)
    cluster.shell(f"{share}\necho new > {a}/survey/new", **as_ana)
    with acting_as(BOB, 0o077):
        (a / "survey" / "reply").write_text((a / "survey" / "new").read_text())
        write(a / "survey" / "old", os.O_APPEND)
        assert outcome(os.listdir, a) == "EACCES"
    assert cluster.shell("cat survey/reply", **as_ana).stdout == "new\n"
    assert not (a / "survey" / "reply").stat().st_mode & stat.S_IRWXO
    cluster.shell(unshare, **as_ana)
    with acting_as(BOB):
        assert outcome((a / "survey" / "new").read_text) == "EACCES"


def test_checking_and_writing_a_file_without_an_acl_takes_no_handler(cluster, a):
    (a / "f").touch()
    (a / "f").chmod(0o666)
    before = requests_taken(cluster, "mount")
    with acting_as(BOB):
        write(a / "f", 0)
        assert outcome(os.getxattr, a / "f", ACCESS) == "ENODATA"
    taken = requests_taken(cluster, "mount") - before
    assert (taken["write"], taken["getxattr"]) == (1, 0)


def test_a_plain_put_or_get_does_not_give_the_mask_to_the_group(cluster, a, tmp_path):
    tree = "mkdir -m 700 d; (umask 077; echo > d/f); setfacl -R -m u:1002:rwX d"
    for top in (a, tmp_path):
        cluster.shell(tree, cwd=top)
    cluster.sector("put", tmp_path / "d", f"/{a.name}/copy")
    cluster.sector("get", f"/{a.name}/d", tmp_path / "copy")
    for copy in (a / "copy", tmp_path / "copy"):
        assert [path.stat().st_mode & 0o777 for path in (copy, copy / "f")] == [0o700, 0o600]
