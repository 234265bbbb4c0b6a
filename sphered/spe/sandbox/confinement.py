"""The bubblewrap command that makes a sandbox.

A sandbox sees the system's programs and settings, this Python and this package, all read-only,
its own scratch space, and its job's view of Sector. Nothing else is bound, so nothing else needs
hiding.
"""

import contextlib
import errno
import importlib.util
import os
import shutil
import site
import stat
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from sectorfs.base import apparmor
from sectorfs.base.locations import SYSTEM_CONFIG_FOLDER
from sectorfs.errors import SectorError, quoted
from sphered.runner.task_io import Failed
from sphered.spe.config import SpeConfig
from sphered.spe.sandbox import launch
from sphered.spe.worker.messages import FILES, SCRATCH, SHARED_MEMORY

SYSTEM = ("/usr", "/etc", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
PACKAGES = Path("/sphere/python")
CGROUP = Path("/sys/fs/cgroup")
ISOLATION = (
    *("--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"),
    *("--as-pid-1", "--die-with-parent", "--new-session", "--hostname", "sphere"),
)


class Bind(NamedTuple):
    """A folder of the node that a sandbox sees read-only, at another path."""

    source: Path
    target: Path


def how_to_allow() -> str:
    needs = (
        "Jobs need bubblewrap 0.8 or later, and user namespaces: see that the sysctl "
        "user.max_user_namespaces is not 0. A container needs --cap-add SYS_ADMIN and "
        "--security-opt apparmor=unconfined, and without root also systempaths=unconfined. Python "
        "and this package must be readable by all users, though the folders above them need not be"
    )
    if not apparmor.restricts_user_namespaces():
        return needs
    cure = (
        f"AppArmor restricts user namespaces on this host: run `{apparmor.install_command()}` "
        "on it, and start its SPE host again"
    )
    return f"{cure}. {needs}" if apparmor.BWRAP.exists() else cure


def environment() -> dict[str, str]:
    user_packages = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return {
        "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin",
        "HOME": str(SCRATCH),
        "TMPDIR": str(SCRATCH),
        "LANG": "C.UTF-8",  # the same order and case rules on every node
        "PYTHONPATH": ":".join([str(PACKAGES), *user_packages]),
        "PYTHONHASHSEED": "0",  # so that a set's order is the same in every attempt
        "OPENBLAS_NUM_THREADS": "1",
    }


def require_free(config: SpeConfig, view: Sequence[Bind]) -> None:
    """A view must not cover what the sandbox's first process runs, since the host trusts that."""
    if not view:
        return
    own = ("/sphere", "/proc", "/dev", "/sys")
    taken = [*map(Path, (*SYSTEM, *own)), *_python_paths(), *_admins_paths(config)]
    for _, target in view:
        for path in [*taken, *([SCRATCH] if target == SCRATCH else [])]:
            if target.is_relative_to(path) or path.is_relative_to(target):
                raise Failed(
                    f"`environment` and `read` would be at {quoted(str(target))}, which overlaps "
                    f"the node's own {quoted(str(path))}: mount Sector somewhere else"
                )


def confined(
    config: SpeConfig, folder: Path, uid: int, gid: int, seccomp: int, view: Sequence[Bind] = ()
) -> list[str]:
    """What goes before a command to run it confined. `folder` holds tmp, shm, files and cgroup."""
    if not (bwrap := shutil.which("bwrap")):
        raise SectorError(errno.ENOTSUP, "bubblewrap is missing: apt-get install bubblewrap")
    is_root = os.geteuid() == 0
    sources: list[str] = []

    def bind(option: str, source: Path, target: Path) -> list[str]:
        sources.append(str(source))
        return [option, launch.staged(len(sources) - 1) if is_root else str(source), str(target)]

    options = [*ISOLATION, *(["--share-net"] if config.network else []), "--seccomp", str(seccomp)]
    options += ["--proc", "/proc", "--dev", "/dev"]
    options += bind("--bind", folder / "tmp", SCRATCH) + bind(
        "--bind", folder / "shm", SHARED_MEMORY
    )
    options += bind("--ro-bind", folder / "files", FILES)
    options += bind("--ro-bind", folder / "cgroup", CGROUP)
    for package in package_folders():
        options += bind("--ro-bind", package, PACKAGES / package.name)

    visible = _outermost([*map(Path, SYSTEM), *_python_paths(), *_admins_paths(config)])
    # What lies under /tmp gets a mount point of its own there, so that a job cannot replace it.
    bound = {*visible, *(target for _, target in view)}
    sealed = {Path(*path.parts[:3]) for path in bound if SCRATCH in path.parents} - bound
    for path in sealed:
        options += ["--tmpfs", str(path)]
    for path in visible:
        if path.is_symlink() and (str(path) in SYSTEM or path.is_file()):
            options += ["--symlink", os.readlink(path), str(path)]
        else:
            options += bind("--ro-bind", path, path)
    for source, target in view:
        options += bind("--ro-bind", source, target)
    private = [config.credentials, config.data, SYSTEM_CONFIG_FOLDER, *config.hide]
    for path in _outermost([path.resolve() for path in private]):
        for shown in visible:
            if path.is_relative_to(shown.resolve()):
                sealed.add(place := shown / path.relative_to(shown.resolve()))
                options += ["--tmpfs", str(place)]
    for path in secrets_of(uid, gid, Path("/etc")):
        if any(path.is_relative_to(place) for place in sealed):
            continue
        if path.is_dir():
            sealed.add(path)
            options += ["--tmpfs", str(path)]
        else:
            options += ["--ro-bind", os.devnull, str(path)]
    for path in (*sealed, Path("/dev"), Path("/")):
        options += ["--remount-ro", str(path)]

    command = [str(apparmor.BWRAP) if apparmor.BWRAP.exists() else bwrap, *options, "--chdir", "/"]
    if not is_root:
        return command
    return [sys.executable, "-IS", launch.__file__, str(uid), str(gid), *sources, "--", *command]


def package_folders() -> list[Path]:
    found = map(importlib.util.find_spec, ("sectorfs", "sphered", "udfs"))
    return [Path(spec.origin).parent for spec in found if spec and spec.origin]


def secrets_of(uid: int, gid: int, folder: Path) -> Iterator[Path]:
    """What not everyone may read there, but these ids might: they could be a service's here."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            found = entry.stat(follow_symlinks=False)
            if not found.st_mode & stat.S_IROTH and (found.st_uid == uid or found.st_gid == gid):
                yield Path(entry)
            elif entry.is_dir(follow_symlinks=False):
                yield from secrets_of(uid, gid, Path(entry))


def _python_paths() -> Iterator[Path]:
    """Yields the paths that Python needs in a sandbox.

    It never yields a whole prefix, which may be a home folder or a checkout.
    """
    prefixes = {Path(sys.prefix), Path(sys.base_prefix), Path(sys.base_prefix).resolve()}
    for prefix in prefixes:
        yield from (prefix / name for name in ("bin", "lib", "lib64", "pyvenv.cfg"))
    if site.ENABLE_USER_SITE:
        yield Path(site.getusersitepackages())
    yield (link := Path(sys.executable))
    while link.is_symlink():
        yield (link := Path(os.path.normpath(link.parent / link.readlink())))


def _admins_paths(config: SpeConfig) -> list[Path]:
    resolver = [Path("/etc/resolv.conf").resolve()] if config.network else []
    return [*config.expose, *resolver]


def _outermost(paths: list[Path]) -> list[Path]:
    existing = set(filter(os.path.exists, paths))
    return sorted(path for path in existing if existing.isdisjoint(path.parents))
