"""Getting past lost slaves and hosts: trying again, and computing again what has been lost."""

import errno
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from sectorfs.errors import Fenced, SectorError
from sphered.jobs.concurrency import map_at_once
from sphered.jobs.errors import JobFailure
from sphered.jobs.streams import Content, Span, WorkFile, size_of, slices_of, window
from sphered.jobs.workspace import Workspace

PATIENCE = 90.0  # seconds of fruitless tries; longer than a slave takes to restart
LEAST_TRIES = 4
MOST_TRIES = 100
PROBE_SECONDS = 3.0
CHUNK = 8 << 20
REMADE_AT_ONCE = 1024
FINAL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EPERM, errno.EMSGSIZE)
PASSING_ERRORS = (errno.EIO, errno.EHOSTUNREACH, errno.EAGAIN, errno.EKEYEXPIRED)

Value = TypeVar("Value")


async def persist(
    workspace: Workspace,
    what: str,
    needs: Content,
    action: Callable[[], Awaitable[Value]],
    note_retry: Callable[[SectorError], object] = lambda error: None,
) -> Value:
    """Runs `action`, which reads `needs`, until it succeeds or there is no more hope."""
    deadline = None
    tries = 0
    while True:
        try:
            if tries:
                await find_losses(workspace, needs(), thorough=tries % 3 == 0)
            if await _remake_lost(needs):
                deadline = None
            return await action()
        except (JobFailure, Fenced):
            raise
        except SectorError as error:
            tries += 1
            deadline = deadline or trio.current_time() + PATIENCE
            if error.errno == errno.ENOSPC:
                raise JobFailure(f"{what}: there is no space left: {error}", error.errno) from error
            if error.errno in FINAL_ERRORS:
                raise JobFailure(f"{what}: {error}", error.errno) from error
            if tries >= MOST_TRIES or (tries >= LEAST_TRIES and trio.current_time() > deadline):
                raise _gave_up(what, tries, error) from error
            note_retry(error)
        await _pause(tries)


async def outlast(what: str, action: Callable[[], Awaitable[Value]]) -> Value:
    """Like `persist`, for a file that cannot be computed again. Other errors pass through."""
    deadline, tries = trio.current_time() + PATIENCE, 0
    while True:
        try:
            return await action()
        except SectorError as error:
            if isinstance(error, JobFailure) or error.errno not in PASSING_ERRORS:
                raise
            if (tries := tries + 1) >= LEAST_TRIES and trio.current_time() > deadline:
                raise _gave_up(what, tries, error) from error
        await _pause(tries)


def _gave_up(what: str, tries: int, error: SectorError) -> JobFailure:
    return JobFailure(
        f"{what}: gave up after {tries} tries: {error}. See `sector status`", errno.EIO
    )


async def _pause(tries: int) -> None:
    await trio.sleep(min(0.02 * 2**tries, 3.0))


async def read(workspace: Workspace, what: str, content: Content) -> bytes:
    return await persist(workspace, what, content, lambda: workspace.read(content()))


async def find_losses(workspace: Workspace, spans: list[Span], *, thorough: bool = False) -> bool:
    """Marks the files that cannot be read and can be computed again. Says if there are any.

    One byte from each set of holders finds dead slaves. `thorough` reads all, to find bad copies.
    """
    await workspace.locate(spans, since=trio.current_time() - 0.1)
    samples: dict[object, tuple[Span, list[WorkFile]]] = {}
    for span in spans:
        if not span.file.remake or span.file.lost:
            continue
        if thorough:
            samples[span] = span, [span.file]
            continue
        for each in slices_of([span], span.start):
            byte = Span(span.file, each.position, 1)
            samples.setdefault(frozenset(each.slaves), (byte, []))[1].append(span.file)

    async def probe(sample: tuple[Span, list[WorkFile]]) -> None:
        if not await _is_readable(workspace, sample[0], PROBE_SECONDS * (10 if thorough else 1)):
            for file in sample[1]:
                file.lost = True

    await map_at_once(probe, list(samples.values()), 4 if thorough else 256)
    return any(span.file.lost for span in spans)


async def _is_readable(workspace: Workspace, span: Span, seconds: float) -> bool:
    try:
        for start in range(0, size_of([span]), CHUNK):
            with trio.fail_after(seconds):
                await workspace.read(window([span].copy, start, start + CHUNK)())
    except (SectorError, trio.TooSlowError):
        return False
    return True


async def _remake_lost(needs: Content) -> bool:
    lost = {span.file: span.file.remake for span in needs() if span.file.lost}
    remakes = [remake for remake in lost.values() if remake]
    if remakes:
        await map_at_once(lambda remake: remake(), remakes, REMADE_AT_ONCE)
    return bool(remakes)
