"""A node's cache of libraries, scripts and reference files, by content. Users share nothing."""

import os
from pathlib import Path
from typing import NamedTuple

import trio

from sectorfs.base.sizes import format_size
from sectorfs.base.tasks import open_tasks
from sectorfs.dataplane.extents import new_buffer
from sectorfs.errors import quoted
from sphered.model.protocol import Attachment
from sphered.runner.task_io import WINDOW, Failed
from sphered.spe.fetching import Fetcher
from sphered.spe.sandbox.sandbox import Sandbox, SandboxUser

FETCHED_AT_ONCE = 8
LEAST_COST = 16 << 10  # bounds the number of files


class _Key(NamedTuple):
    user: SandboxUser
    content: bytes
    mode: int


def is_plain_path(name: bytes) -> bool:
    """Whether it is relative, and stays below where it starts."""
    steps = name.split(b"/")
    odd = b"\0" in name or len(name) > 1024 or max(map(len, steps)) > 255
    return not odd and {b"", b".", b".."}.isdisjoint(steps)


class AttachmentCache:
    """A sandbox gets hard links, so dropping a file from here never takes it from a job."""

    def __init__(self, folder: Path, budget: int) -> None:
        self._folder = folder
        self._budget = budget
        self._held: dict[_Key, tuple[Path, int]] = {}  # with its cost; the least lately used first
        self._used = 0
        self._fetching: dict[_Key, trio.Event] = {}

    async def link_into(self, sandbox: Sandbox, wanted: list[Attachment], fetcher: Fetcher) -> None:
        size = sum(attachment.source.size for attachment in wanted)
        if size > self._budget:
            raise Failed(
                f"its libraries and `files` come to {format_size(size)}, and this node's "
                f"`file_cache` is {format_size(self._budget)}"
            )
        remaining = iter({attachment.name: attachment for attachment in wanted}.values())

        async def work() -> None:
            for attachment in remaining:
                await trio.lowlevel.checkpoint()
                cached = await self._get(attachment, sandbox, fetcher)
                _link(cached, sandbox.folder / "files", attachment.name)

        async with open_tasks() as nursery:
            for _ in wanted[:FETCHED_AT_ONCE]:
                nursery.start_soon(work)

    async def _get(self, attachment: Attachment, sandbox: Sandbox, fetcher: Fetcher) -> Path:
        source = attachment.source
        key = _Key(sandbox.user, source.key or os.urandom(16), attachment.mode & 0o777 | 0o400)
        while key in self._fetching:
            await self._fetching[key].wait()
        if key in self._held:
            self._held[key] = self._held.pop(key)
            return self._held[key][0]
        cost = max(source.size, LEAST_COST)
        self._used += cost
        while self._used > self._budget and self._held:
            dropped, freed = self._held.pop(next(iter(self._held)))
            dropped.unlink()
            self._used -= freed
        path = self._folder / os.urandom(16).hex()
        self._fetching[key] = trio.Event()
        try:
            await _download(attachment, path, fetcher)
            sandbox.give_to_user(path)
            path.chmod(key.mode)
            self._held[key] = (path, cost)
        except BaseException:
            path.unlink(missing_ok=True)
            self._used -= cost
            raise
        finally:
            self._fetching.pop(key).set()
        return path


def _link(cached: Path, root: Path, name: bytes) -> None:
    """The folders stay the host's own, so that nobody can plant a symlink in them."""
    if not is_plain_path(name):
        raise Failed(f"{quoted(name)} cannot stand in a working directory")
    path = Path(os.fsdecode(name))
    try:
        for folder in reversed(path.parents[:-1]):
            (root / folder).mkdir(exist_ok=True)
            (root / folder).chmod(0o755)
        os.link(cached, root / path)
    except (FileExistsError, NotADirectoryError):
        raise Failed(f"{quoted(name)} clashes with another of `files`") from None


async def _download(attachment: Attachment, path: Path, fetcher: Fetcher) -> None:
    size = attachment.source.size
    buffer = new_buffer(min(size, WINDOW))
    with path.open("wb") as file:
        for start in range(0, size, WINDOW):
            window = buffer[: size - start]
            await fetcher.read(attachment.source.id, start, window, counted=False)
            await trio.to_thread.run_sync(file.write, window)
