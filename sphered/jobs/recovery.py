"""Getting past lost slaves and hosts: trying again, and computing again what has been lost."""

import dataclasses
import errno
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from sectorfs.dataplane.retry import Retry
from sectorfs.errors import Fenced, SectorError
from sphered.jobs.concurrency import map_at_once
from sphered.jobs.streams import Content, Span, WorkFile, size_of, slices_of, window
from sphered.jobs.workspace import Workspace
from sphered.model.errors import JobFailure
from sphered.model.retries import JOB_RETRIES

MOST_TRIES = 100
PROBE_SECONDS = 3.0
CHUNK = 8 << 20
REMADE_AT_ONCE = 1024
FINAL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EPERM, errno.EMSGSIZE)
_RETRIES = dataclasses.replace(JOB_RETRIES, most_tries=MOST_TRIES, applies_to=lambda error: True)

Value = TypeVar("Value")


async def retry_recovering(
    workspace: Workspace,
    what: str,
    needs: Content,
    action: Callable[[], Awaitable[Value]],
    note_retry: Callable[[SectorError], object] = lambda error: None,
) -> Value:
    """Runs `action`, which reads `needs`, and after a failure first computes again what is lost."""
    retry = Retry(_RETRIES, what)
    made_progress = True
    while True:
        try:
            if retry.tries:
                await find_losses(workspace, needs(), thorough=retry.tries % 3 == 0)
            made_progress |= await _remake_lost(needs)
            return await action()
        except (JobFailure, Fenced):
            raise
        except SectorError as error:
            if error.errno == errno.ENOSPC:
                raise JobFailure(f"{what}: there is no space left: {error}", error.errno) from error
            if error.errno in FINAL_ERRORS:
                raise JobFailure(f"{what}: {error}", error.errno) from error
            if made_progress:  # only time that is spent in vain counts against the limit
                retry.restart_clock()
                made_progress = False
            retry.failed(error)
            note_retry(error)
        await retry.pause()


async def read(workspace: Workspace, what: str, content: Content) -> bytes:
    return await retry_recovering(workspace, what, content, lambda: workspace.read(content()))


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
