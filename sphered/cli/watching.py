"""Waiting for a job to end, with a progress bar on a terminal."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

import click

from sectorfs.base.sizes import counted
from sectorfs.errors import quoted
from sphered.cli.awaited import AwaitedRun
from sphered.model.status import JobState, JobStatus

REDRAW_SECONDS = 0.2
HINT_AFTER = 10.0


def polls(run: AwaitedRun, timeout: float | None) -> Iterator[None]:
    """Goes round until the run has ended."""
    job, began = run.job, time.monotonic()
    hinted = False
    while not run.outcome():
        waited = time.monotonic() - began
        if timeout is not None and waited > timeout:
            raise click.ClickException(f"{quoted(job.name)} has not ended in {timeout:g} s")
        if waited > HINT_AFTER and not job.has("status"):
            if not (job.spec and job.spool.exists(job.spec)):
                raise click.ClickException(f"the job {quoted(job.name)} has been removed")
            if not hinted:
                click.echo(
                    f"{quoted(job.name)} has not been taken up. It will be once its spec is "
                    "closed and not empty, and sphered is running.",
                    err=True,
                )
            hinted = True
        yield
        time.sleep(min(0.005 + waited / 50, REDRAW_SECONDS))


def wait_for(run: AwaitedRun, timeout: float | None, later: list[AwaitedRun]) -> bool:
    """Says how the run ended, on standard error, and returns whether it is done.

    The `later` runs are looked at meanwhile, since their names may be used again once they end.
    """
    job, drawn = run.job, time.monotonic()
    with _progress_bar(job.name) as draw:
        for _ in polls(run, timeout):
            if time.monotonic() - drawn >= REDRAW_SECONDS:
                for other in later:
                    other.outcome()
                if draw:
                    draw(job.status())
                drawn = time.monotonic()
    status = run.outcome()
    assert status
    if status.state is JobState.DONE:
        click.echo(f"{quoted(job.name)} {_summary(status)}", err=True)
        return True
    verb = "was" if status.state is JobState.CANCELLED else "failed:"
    reason = status.error or "no room was left to say why"
    click.echo(f"{quoted(job.name)} {verb} {reason}", err=True)
    return False


def _summary(status: JobStatus) -> str:
    text = "is done"
    if status.ended:
        text += f" after {status.ended - status.submitted:.2f} s"
    if reused := sum(stage.reused for stage in status.stages):
        text += f", with {counted(reused, 'segment')} reused"
    if skipped := sum(stage.failed for stage in status.stages):
        text += f", with {counted(skipped, 'segment')} skipped (see its .skipped file)"
    return f"{text}: {quoted(status.output)}" if status.output else text


@contextlib.contextmanager
def _progress_bar(name: str) -> Iterator[Callable[[JobStatus], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    with tqdm(total=1.0, desc=quoted(name), bar_format=layout, leave=False) as bar:

        def draw(status: JobStatus) -> None:
            bar.n, doing = status.progress, str(status.state)
            if status.waiting_for:
                doing = f"after {quoted(status.waiting_for[0])}"
            if status.stages:
                stage = status.stages[-1]
                doing = f"{stage.name}: {stage.done}/{stage.segments} segments"
            bar.set_postfix_str(doing)

        yield draw
