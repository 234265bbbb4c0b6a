"""Reading a run's spec, and waiting for the jobs that its `after` names."""

import os
from typing import NamedTuple

import trio

from sectorfs.base.sizes import counted
from sectorfs.client.session.client import FOREVER
from sectorfs.errors import quoted
from sectorfs.protocol.jobs import ClaimRun, SpecRun
from sectorfs.protocol.namespace import GetAttr
from sectorfs.protocol.pipelines import AwaitJobs
from sphered.jobs.matching import JobPaths
from sphered.jobs.reporter import JobReporter
from sphered.model.parse import check_spec_size, parse_spec
from sphered.model.spec import Spec

QUICK_TO_PARSE = 16 << 10


class SubmittedSpec(NamedTuple):
    spec: Spec
    text: bytes


async def read_spec(run: SpecRun, namespace: JobPaths) -> SubmittedSpec:
    attr = await namespace.client.call(GetAttr(run.owner, run.spec))
    check_spec_size(attr.size)
    text = await namespace.read(run.spec, 0, attr.size)
    await namespace.client.call(ClaimRun(run.id))  # a run that lasts has the text that was read
    name = os.fsdecode(run.file_name)
    if len(text) <= QUICK_TO_PARSE:
        return SubmittedSpec(parse_spec(text, name), text)
    return SubmittedSpec(await trio.to_thread.run_sync(parse_spec, text, name), text)


async def wait_for_jobs(
    run: SpecRun, spec: Spec, namespace: JobPaths, reporter: JobReporter
) -> None:
    """Returns once all are done, or raises the reason why they will not be."""
    names, pending = [os.fsencode(name) for name in spec.after], list[bytes]()
    while True:
        request = AwaitJobs(run.id, names, pending)
        before, pending = pending, await namespace.client.call(request, seconds=FOREVER)
        reporter.status.waiting_for = [name.decode(errors="replace") for name in pending]
        if not pending:
            return
        if not before:
            others = f" and {counted(len(pending) - 1, 'other job')}" if pending[1:] else ""
            reporter.say(f"waiting for {quoted(pending[0])}{others}")
