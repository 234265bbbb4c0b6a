"""ACLs for tests: values from text or at random, and an ext4 to compare with."""

import contextlib
import os
import struct
import subprocess
import tempfile
from pathlib import Path

from sectorfs.protocol.sessions import Caller

ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
CAPABILITY = "security.capability"
NET_RAW = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)  # cap_net_raw+ep
PEOPLE = [Caller(1001, 1001, (2000,)), Caller(1002, 1002, (2000, 2001)), Caller(1003, 1003)]
_TAGS = {"u": 1, "g": 4, "m": 16, "o": 32}


def acl(text):
    """The xattr's value for entries such as "u::rw-,u:7:r--", in the order given."""
    value = struct.pack("<I", 2)
    for entry in text.split(","):
        kind, id, rights = entry.split(":")
        bits = sum(bit for letter, bit in zip("rwx", (4, 2, 1), strict=True) if letter in rights)
        value += struct.pack("<HHi", _TAGS[kind] << bool(id), bits, int(id or -1))
    return value


def random_acl(chance):
    def rights():
        return chance.choice(["rwx", "rwx", "rwx", "rx", "rw", "wx", "r", "w", "x", ""])

    def some(kind, ids):
        return [f"{kind}:{id}:{rights()}" for id in ids if chance.random() < 0.3]

    users, groups = some("u", [1001, 1002, 1003]), some("g", [1001, 1003, 2000, 2001])
    mask = [f"m::{rights()}"] if users or groups or chance.random() < 0.3 else []
    owner = f"u::{chance.choice(['rwx', 'rwx', rights()])}"
    return acl(",".join([owner, *users, f"g::{rights()}", *groups, *mask, f"o::{rights()}"]))


@contextlib.contextmanager
def acting_as(caller, umask=0):
    groups, mask = os.getgroups(), os.umask(umask)
    os.setgroups(caller.groups)
    os.setegid(caller.gid)
    os.seteuid(caller.uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)
        os.setgroups(groups)
        os.umask(mask)


@contextlib.contextmanager
def folder_on_ext4():
    """Everyone may search it. If the temporary folder is on another kind, an image is mounted."""
    with tempfile.TemporaryDirectory() as home, contextlib.ExitStack() as mounted:
        os.chmod(home, 0o755)
        (place := Path(home, "ext4")).mkdir()
        kind = subprocess.check_output(["findmnt", "-nfo", "FSTYPE", "-T", place], text=True)
        if kind.strip() != "ext4":
            image = Path(home, "image")
            subprocess.run(["mkfs.ext4", "-q", "-b", "4096", image, "32M"], check=True)
            subprocess.run(["mount", "-o", "loop", image, place], check=True)
            mounted.callback(subprocess.run, ["umount", place], check=True)
        place.chmod(0o755)
        yield place
