"""The real connection to the kernel: mounting, reading requests, and unmounting."""

import errno
from collections.abc import Callable
from pathlib import Path

from sectorfs.mount.kernel.patches import has_request, hooks, patch_pyfuse3, require_hooks

# isort: split
# The patches must be loaded before pyfuse3.
import pyfuse3
import trio

from sectorfs.base.mounts import SUBTYPE
from sectorfs.base.tasks import open_background
from sectorfs.errors import SectorError, quoted
from sectorfs.mount.kernel import point
from sectorfs.mount.kernel.notices import NoticeQueue
from sectorfs.protocol.namespace import Attr

IDLE_WORKERS = 8  # each new one would fault in a buffer of its own
MAX_WORKERS = 256


class FuseConnection:
    """The `Kernel` of a real mount. pyfuse3 allows a process only one."""

    def __init__(self, folder: Path) -> None:
        patch_pyfuse3()
        self.device = ""
        self._folder = folder
        self._notices = NoticeQueue()
        self._initialised = trio.Event()
        # These are not wrapped in methods, since some are called for every request.
        self.request_detail = hooks.detail
        self.request_pid = hooks.pid
        self.has_request = has_request
        self.watch_probes = hooks.watch_probes
        self.drop_pages = self._notices.drop_pages
        self.drop_name = self._notices.drop_name
        self.reply_listed = pyfuse3.readdir_reply
        self.reply_error = hooks.reply_error
        self.reply_lock = hooks.reply_lock
        self.reply_offset = hooks.reply_offset
        self.reply_count = hooks.reply_count
        self.reply_flags = hooks.reply_flags
        self.reply_ioctl_done = hooks.reply_ioctl_done
        self.add_birth_time = hooks.add_birth_time

    def drop_attributes(self, ino: int) -> bool:
        try:
            pyfuse3.invalidate_inode(ino, attr_only=True)
        except OSError:
            return False
        return True

    def mount(
        self,
        operations: pyfuse3.Operations,
        submit: Callable[[str, int, tuple[int, ...]], None],
        interrupt: Callable[[int], None],
        known_acls: dict[int, Attr | None],
        options: set[str],
    ) -> None:
        """`submit` gets the requests that come through the hooks, and `interrupt` their signals."""
        operations.init = self._initialised.set  # type: ignore[method-assign]
        # With ACLs the kernel checks permissions, which it must not do on an account's mount.
        operations.enable_acl = "default_permissions" in options
        hooks.attach(submit, interrupt, known_acls)
        try:
            pyfuse3.init(operations, str(self._folder), options | {f"subtype={SUBTYPE}"})
        except RuntimeError:  # libfuse has printed the reason
            raise SectorError(errno.EIO, f"cannot mount on {quoted(str(self._folder))}") from None
        require_hooks()
        self.device = str(point.device_at(self._folder))

    async def serve(self, on_ready: Callable[[], None], on_unmounted: Callable[[], None]) -> None:
        """Answers requests and sends notices until it is cancelled."""

        async def answer_requests() -> None:
            await pyfuse3.main(IDLE_WORKERS, MAX_WORKERS)
            on_unmounted()

        async with open_background() as nursery:
            nursery.start_soon(answer_requests)
            await self._initialised.wait()
            point.widen_read_ahead(self.device)
            on_ready()
            await self._notices.run()

    def close(self) -> None:
        # After a lazy unmount, the folder may hold another mount by now.
        pyfuse3.close(unmount=str(point.device_at(self._folder)) == self.device)
