"""Warm sandboxes, started only when a task finds none of its user's idle."""

import contextlib
import math
from collections.abc import AsyncIterator
from typing import NoReturn

import trio

from sectorfs.errors import SectorError
from sphered.spe.config import SpeConfig
from sphered.spe.sandbox.sandbox import Sandbox, Tenancy, User

IDLE_SECONDS = 600.0
SPARE_SANDBOXES = 4  # idle, beyond one for each slot: for drivers and other users
MOST_MAPPED = 600 << 20  # of all the sandboxes' boxes, in the host's own address space
WATCH_INTERVAL = 0.5


class Pool:
    def __init__(self, config: SpeConfig, nursery: trio.Nursery) -> None:
        self._config = config
        self._nursery = nursery
        self._all: set[Sandbox] = set()
        self._idle: dict[Sandbox, float] = {}  # since when, the longest idle first
        self._clearing: dict[Sandbox, trio.Event] = {}

    @contextlib.asynccontextmanager
    async def lease(self, user: User, tenancy: Tenancy) -> AsyncIterator[Sandbox]:
        """A sandbox with a process for this tenancy, or with none. A failure ends that process."""
        sandbox = await self._take(user, tenancy)
        try:
            if sandbox.job and sandbox.job.tenancy != tenancy:
                await sandbox.end_job()
            yield sandbox
        except BaseException:
            self._start_clearing(sandbox)
            raise
        self._rest(sandbox)

    def end_job(self, job: str) -> None:
        for sandbox in list(self._idle):
            if sandbox.job and sandbox.job.tenancy.job == job:
                self._start_clearing(sandbox)

    async def run(self) -> NoReturn:
        """Closes what has long been idle, and watches jobs whose threads outlast their tasks."""
        try:
            while True:
                await trio.sleep(WATCH_INTERVAL)
                for sandbox in list(self._idle):
                    await self._inspect(sandbox)
        finally:
            for sandbox in list(self._all):
                await self._close(sandbox)

    async def _inspect(self, sandbox: Sandbox) -> None:
        idle_for = trio.current_time() - self._idle.get(sandbox, math.inf)
        if idle_for > IDLE_SECONDS:
            await self._close(sandbox)
        elif idle_for > WATCH_INTERVAL and sandbox.job:
            excess = await sandbox.excess(with_files=True)
            if excess and sandbox in self._idle:
                self._start_clearing(sandbox)

    async def _take(self, user: User, tenancy: Tenancy) -> Sandbox:
        def fitness(sandbox: Sandbox) -> tuple[bool, bool, float]:
            fits = sandbox.job is not None and sandbox.job.tenancy == tenancy
            return fits, sandbox.job is None, self._idle[sandbox]

        while True:
            if idle := [sandbox for sandbox in self._idle if sandbox.user == user]:
                del self._idle[best := max(idle, key=fitness)]
                if best.is_alive:
                    return best
                await self._close(best)
            elif soon := [done for each, done in self._clearing.items() if each.user == user]:
                await soon[0].wait()
            else:
                return await self._start(user)

    async def _start(self, user: User) -> Sandbox:
        self._all.add(sandbox := Sandbox(self._config, user))
        try:
            await sandbox.start()
        except BaseException:
            await self._close(sandbox)
            raise
        return sandbox

    def _rest(self, sandbox: Sandbox) -> None:
        self._idle[sandbox] = trio.current_time()
        if sum(each.boxes_in_use for each in self._all) > MOST_MAPPED:
            sandbox.unmap_boxes()
        if len(self._idle) > self._config.slots + SPARE_SANDBOXES:
            del self._idle[oldest := next(iter(self._idle))]
            self._nursery.start_soon(self._close, oldest)

    def _start_clearing(self, sandbox: Sandbox) -> None:
        self._idle.pop(sandbox, None)
        self._clearing[sandbox] = trio.Event()
        self._nursery.start_soon(self._clear, sandbox)

    async def _clear(self, sandbox: Sandbox) -> None:
        try:
            if sandbox.job:
                await sandbox.end_job()
            self._rest(sandbox)
        except SectorError:
            await self._close(sandbox)
        finally:
            self._clearing.pop(sandbox).set()

    async def _close(self, sandbox: Sandbox) -> None:
        self._idle.pop(sandbox, None)
        if sandbox in self._all:
            self._all.remove(sandbox)
            await sandbox.close()
