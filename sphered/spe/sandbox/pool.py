"""Warm sandboxes, started only when a task finds none of its user's idle."""

import compileall
import contextlib
import functools
import os
import sys
from collections.abc import AsyncIterator

import trio

from sphered.spe.config import SpeConfig
from sphered.spe.sandbox.confinement import Bind, package_folders, require_free
from sphered.spe.sandbox.sandbox import ProcessKey, Sandbox, SandboxUser

IDLE_SECONDS = 600.0
SPARE_SANDBOXES = 4  # idle, beyond one for each slot: for drivers and other users
MOST_MAPPED = 600 << 20  # of all the sandboxes' buffers, in the host's own address space


@functools.cache
def _compile_packages() -> None:
    """Sandboxes cannot save bytecode, so in a checkout every job would compile its imports."""
    for folder in package_folders():
        if os.access(folder, os.W_OK) and not sys.dont_write_bytecode:
            compileall.compile_dir(folder, quiet=2)


class SandboxPool:
    """Keeps idle sandboxes, and gives each task the one that needs the least preparation."""

    def __init__(self, config: SpeConfig, nursery: trio.Nursery) -> None:
        self._config = config
        self._nursery = nursery
        self._all: set[Sandbox] = set()
        self._idle: dict[Sandbox, trio.CancelScope] = {}  # the longest idle first
        self._clearing: dict[Sandbox, trio.Event] = {}

    @contextlib.asynccontextmanager
    async def lease(
        self, user: SandboxUser, key: ProcessKey, view: tuple[Bind, ...] = (), *, for_driver: bool
    ) -> AsyncIterator[Sandbox]:
        """A sandbox with a process for this tenancy, or with none. A failure ends that process."""
        sandbox = await self._take(user, key, view, for_driver)
        try:
            if sandbox.job and not sandbox.job.serves(key):
                await sandbox.end_job()
            yield sandbox
        except BaseException:
            self._start_clearing(sandbox)
            raise
        self._mark_idle(sandbox)

    def end_job(self, job: str) -> None:
        for sandbox in list(self._idle):
            if sandbox.job and sandbox.job.key.job == job:
                self._start_clearing(sandbox)

    async def run(self) -> None:
        try:
            await trio.sleep_forever()
        finally:
            for sandbox in list(self._all):
                await self._close(sandbox)

    async def _watch_idle(self, sandbox: Sandbox, idling: trio.CancelScope) -> None:
        """Closes a sandbox that stays idle, or in which a job's leftover threads pass a limit."""
        with idling, trio.move_on_after(IDLE_SECONDS), contextlib.suppress(OSError):
            await (sandbox.watch(sandbox.job) if sandbox.job else trio.sleep_forever())
        if not idling.cancel_called:
            await self._close(sandbox)

    async def _take(
        self, user: SandboxUser, key: ProcessKey, view: tuple[Bind, ...], for_driver: bool
    ) -> Sandbox:
        def is_usable(sandbox: Sandbox) -> bool:
            return (sandbox.user, sandbox.view) == (user, view)

        def fits(sandbox: Sandbox) -> bool:
            return sandbox.job is not None and sandbox.job.serves(key)

        def fitness(sandbox: Sandbox) -> tuple[bool, bool, int]:
            # Segments go where segments have been, or all sandboxes' buffers would fill in time.
            filled = -sandbox.buffers.bytes_in_use if for_driver else sandbox.buffers.bytes_in_use
            return fits(sandbox), sandbox.job is None, filled

        while True:
            if idle := [each for each in self._idle if is_usable(each)]:
                self._unmark_idle(best := max(reversed(idle), key=fitness))
                if best.is_alive:
                    return best
                await self._close(best)
            elif soon := [done for each, done in self._clearing.items() if is_usable(each)]:
                await soon[0].wait()
            else:
                return await self._start(user, view)

    async def _start(self, user: SandboxUser, view: tuple[Bind, ...]) -> Sandbox:
        require_free(self._config, view)
        await trio.to_thread.run_sync(_compile_packages)
        self._all.add(sandbox := Sandbox(self._config, user, view))
        try:
            await sandbox.start()
        except BaseException:
            await self._close(sandbox)
            raise
        return sandbox

    def _mark_idle(self, sandbox: Sandbox) -> None:
        self._idle[sandbox] = trio.CancelScope()
        self._nursery.start_soon(self._watch_idle, sandbox, self._idle[sandbox])
        if sum(each.buffers.bytes_in_use for each in self._all) > MOST_MAPPED:
            sandbox.buffers.unmap()
        if len(self._idle) > self._config.slots + SPARE_SANDBOXES:
            self._unmark_idle(oldest := next(iter(self._idle)))
            self._nursery.start_soon(self._close, oldest)

    def _unmark_idle(self, sandbox: Sandbox) -> None:
        if sandbox in self._idle:
            self._idle.pop(sandbox).cancel()

    def _start_clearing(self, sandbox: Sandbox) -> None:
        self._unmark_idle(sandbox)
        self._clearing[sandbox] = trio.Event()
        self._nursery.start_soon(self._clear, sandbox)

    async def _clear(self, sandbox: Sandbox) -> None:
        try:
            if sandbox.job:
                await sandbox.end_job()
            self._mark_idle(sandbox)
        except OSError:
            await self._close(sandbox)
        finally:
            self._clearing.pop(sandbox).set()

    async def _close(self, sandbox: Sandbox) -> None:
        self._unmark_idle(sandbox)
        if sandbox in self._all:
            self._all.remove(sandbox)
            await sandbox.close()
