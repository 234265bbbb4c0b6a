"""Root's step on the way into a sandbox: python launch.py UID GID FOLDER... -- COMMAND...

bubblewrap runs as the job's user, who may not be able to reach the folders that it must bind,
such as a Python in root's home. So they are first bound at /tmp/0, /tmp/1, ..., in a mount
namespace that nobody else sees. This imports little, since every sandbox waits for it.
"""

import ctypes
import os
import sys

CLONE_NEWNS = 0x20000
MNT_DETACH = 2
MS_BIND, MS_REC, MS_SLAVE = 0x1000, 0x4000, 0x80000
O_PATH = 0o10000000


def staged(number: int) -> str:
    return f"/tmp/{number}"


def sector_mounts() -> list[bytes]:
    with open("/proc/self/mounts", "rb") as lines:
        places = [line.split()[1] for line in lines if line.split()[2] == b"fuse.sector"]
    return [place.decode("unicode_escape").encode("latin-1") for place in places]


def main(uid: int, gid: int, paths: list[str], command: list[str]) -> None:
    libc = ctypes.CDLL(None, use_errno=True)

    def check(status: int, what: str) -> None:
        if status:
            sys.exit(f"cannot {what}: {os.strerror(ctypes.get_errno())}")

    def mount(source: str, target: str, kind: bytes | None, flags: int) -> None:
        status = libc.mount(source.encode(), target.encode(), kind, ctypes.c_ulong(flags), None)
        check(status, f"mount {target}")

    check(libc.unshare(CLONE_NEWNS), "make a mount namespace")
    mount("none", "/", None, MS_REC | MS_SLAVE)
    # This namespace lasts as long as the sandbox, and would keep them alive after their umount.
    for place in reversed(sector_mounts()):
        if not any(os.fsencode(f"{path}/").startswith(place + b"/") for path in paths):
            libc.umount2(place, MNT_DETACH)
    # A container covers parts of /proc, and only root may then mount one that is whole.
    libc.mount(b"proc", b"/proc", b"proc", ctypes.c_ulong(0), None)
    sources = [f"/proc/self/fd/{os.open(path, O_PATH)}" for path in paths]
    mount("tmpfs", "/tmp", b"tmpfs", 0)
    for number, source in enumerate(sources):
        (os.mkdir if os.path.isdir(source) else os.mknod)(staged(number))
        mount(source, staged(number), None, MS_BIND | MS_REC)
    os.setgroups([])
    os.setgid(gid)
    os.setuid(uid)
    os.execv(command[0], command)


if __name__ == "__main__":
    split = sys.argv.index("--")
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:split], sys.argv[split + 1 :])
