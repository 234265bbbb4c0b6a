"""What `--archive` keeps too: owners, whole modes, ACLs, xattrs, policies and hard links.

On a local disk a policy is an ordinary xattr under its own name, such as `user.sector.sites`.
"""

import contextlib
import stat
from dataclasses import dataclass

from sectorfs.client.transfer.sides import FileInfo, Side
from sectorfs.protocol.namespace import ACL_XATTR

_PLACEMENT = (b"user.sector.replication", b"user.sector.sites")
_OWNER_MAY_EDIT = stat.S_IRUSR | stat.S_IWUSR


@dataclass(frozen=True, slots=True)
class AttributeCopy:
    """Gives a target all the attributes of its source."""

    source: Side
    target: Side

    async def begin_folder(self, info: FileInfo, source: bytes, target: bytes) -> None:
        """Sets the placement first, so that the bytes go to the right sites from the start."""
        wanted = await self.source.xattrs(source, info)
        for name in _PLACEMENT:
            if name in wanted:
                with contextlib.suppress(OSError):  # `finish` will report it
                    await self.target.set_xattr(target, name, wanted[name])

    async def finish(self, info: FileInfo, source: bytes, target: bytes) -> OSError | None:
        """Sets all that it can, and returns the first failure. The content is kept anyway."""
        is_link, failure = stat.S_ISLNK(info.mode), None
        found = await self.target.info(target, follow=not is_link)
        mode, is_touched = stat.S_IMODE(info.mode), False
        if (found.uid, found.gid) != (info.uid, info.gid):
            try:
                await self.target.set_owner(target, info.uid, info.gid, follow=not is_link)
            except PermissionError as error:
                # The copy is somebody else's, so it must not run with their rights.
                mode &= ~(stat.S_ISUID | stat.S_ISGID)
                failure = OSError(error.errno, f"cannot give it to {info.uid}:{info.gid}: not root")
            is_touched = True
        if is_link:
            await self.target.set_link_time(target, info.mtime)
            return failure
        wanted = await self.source.xattrs(source, info)
        there = await self.target.xattrs(target, found)
        if wanted != there:
            failures = await self._set_xattrs(target, found, wanted, there)
            if ACL_XATTR in failures:  # the mode could admit those whom the ACL keeps out
                mode &= ~(stat.S_IRWXG | stat.S_IRWXO)
            failure, is_touched = next(iter(failures.values()), failure), True
        if is_touched or (stat.S_IMODE(found.mode), found.mtime) != (mode, info.mtime):
            await self.target.set_mode_and_time(target, mode, info.mtime)
        return failure

    async def _set_xattrs(
        self, path: bytes, found: FileInfo, wanted: dict[bytes, bytes], there: dict[bytes, bytes]
    ) -> dict[bytes, OSError]:
        if found.mode & _OWNER_MAY_EDIT != _OWNER_MAY_EDIT:
            mode = stat.S_IMODE(found.mode) | _OWNER_MAY_EDIT
            await self.target.set_mode_and_time(path, mode, found.mtime)
        failures = {}
        # The ACL goes last, since it may take away the owner's right to set the others.
        for name in sorted([*(there.keys() - wanted.keys()), *wanted], key=ACL_XATTR.__eq__):
            if wanted.get(name) != there.get(name):
                try:
                    await self.target.set_xattr(path, name, wanted.get(name))
                except OSError as error:
                    what = f"cannot set {name.decode(errors='replace')}: {error.strerror}"
                    failures[name] = OSError(error.errno, what)
        return failures
