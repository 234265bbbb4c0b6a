"""The functions that run in Dask's own processes. Only they import Dask."""

import copy
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import msgspec

from sectorfs.wire.framing import pack
from sectorfs.wire.messages import Message
from sphered.dask.messages import WorkerInvitation, WorkerList

TOPIC = "sphere"  # of Dask's event log
MAX_COMPLAINT = 1000
REST_SECONDS = 10.0  # before a host that has ended is started again


class HostSettings(Message, frozen=True):
    """What a worker tells its host."""

    invitation: WorkerInvitation
    name: str
    rank: int
    slots: int
    folder: str
    settings: dict[str, Any]


async def recruit(invitation: WorkerInvitation, dask_scheduler: Any) -> bytes:
    """On the scheduler: gives each worker a task that runs a host, unless it has one."""
    workers = sorted(dask_scheduler.workers.values(), key=lambda worker: str(worker.name))
    ends = [
        end for end in dask_scheduler.get_events(TOPIC) if end[1]["invitation"] == invitation.id
    ]
    resting = {event["address"] for when, event in ends if abs(time.time() - when) < REST_SECONDS}
    # With no worker, a task that waits makes an adaptive cluster start one.
    addresses = [worker.address for worker in workers] or [""]
    wanted = {
        key: (address, rank)
        for rank, address in enumerate(addresses)
        if (key := ("sphere-host", invitation.id, address)) not in dask_scheduler.tasks
        and address not in resting
    }
    if wanted:
        await _submit(dask_scheduler, invitation, wanted)
    complaints = {event["name"]: event["complaint"] for _, event in ends}
    return pack(WorkerList([str(worker.name) for worker in workers], complaints))


async def _submit(
    scheduler: Any, invitation: WorkerInvitation, wanted: dict[Any, tuple[str, int]]
) -> None:
    import distributed

    security = copy.copy(scheduler.security)  # it need not have a client's key beside its own
    security.tls_client_cert = security.tls_scheduler_cert
    security.tls_client_key = security.tls_scheduler_key
    options = {"asynchronous": True, "set_as_default": False, "security": security}
    async with distributed.Client(scheduler.address, **options) as client:
        for key, (address, rank) in wanted.items():
            # Bound loosely, or the task of a worker that is gone would wait for it for ever.
            place = {"workers": [address], "allow_other_workers": True} if address else {}
            task = client.submit(run_host, invitation, address, rank, key=key, **place)
            distributed.fire_and_forget(task)


def run_host(invitation: WorkerInvitation, address: str, rank: int) -> None:
    """On a worker: runs a host until sphered dismisses it."""
    import dask.config
    from distributed import get_worker

    worker: Any = get_worker()
    if worker.address != address:
        return
    name, slots = str(worker.name), worker.state.nthreads
    with tempfile.TemporaryDirectory(prefix="sphere-", dir=worker.local_directory) as folder:
        given = dask.config.get("sphere", {})
        settings = {key.replace("-", "_"): value for key, value in given.items()}
        complaint = _run_process(HostSettings(invitation, name, rank, slots, folder, settings))
    event = {"invitation": invitation.id, "address": address, "name": name, "complaint": complaint}
    worker.log_event(TOPIC, event)


def _run_process(setup: HostSettings) -> str:
    """Apart from the worker, so that other tasks' hold on the GIL cannot silence its heartbeats."""
    command = [sys.executable, "-m", "sphered.dask.host"]
    with (Path(setup.folder) / "log").open("w+", errors="replace") as log:
        with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log, bufsize=0) as host:
            assert host.stdin  # it stays open, and so tells the host that the worker lives
            host.stdin.write(msgspec.json.encode(setup) + b"\n")
            status = host.wait()
        log.seek(0)
        last_words = log.read().strip().rpartition("\n")[2][-MAX_COMPLAINT:]
    return (last_words or f"its host ended with status {status}") if status else ""
