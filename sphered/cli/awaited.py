"""One run of a job, as opposed to whichever run has the job's name by now.

It is known by its spec's inode and text until its status appears, and from then on by its number.
All the rounds of a standing job count as one run.
"""

import contextlib

import msgspec

from sphered.api.spool_folder import FileStat
from sphered.cli.spooled import SpooledJob
from sphered.model.status import JobState, JobStatus

REPLACED = "replaced by a later job of the same name"
ENDED = (JobState.DONE, JobState.FAILED, JobState.CANCELLED)


class AwaitedRun:
    """Follows one submission of a spec, even if another takes its name meanwhile."""

    def __init__(
        self, job: SpooledJob, spec: FileStat | None, text: bytes, *, may_grow: bool = False
    ) -> None:
        self.job = job
        self._spec = spec
        self._text = text
        self._may_grow = may_grow  # the spec may have been read while it was being written
        self._number = 0
        self._outcome: JobStatus | None = None

    @classmethod
    def current(cls, job: SpooledJob) -> "AwaitedRun":
        spec, text = job.spool.stat(job.spec) if job.spec else None, b""
        if job.spec and not job.has("status"):
            with contextlib.suppress(OSError):
                text = job.spool.read(job.spec)
        run = cls(job, spec, text, may_grow=True)
        run.outcome()
        return run

    def outcome(self) -> JobStatus | None:
        """Its last status, once it has ended. One that was replaced counts as cancelled."""
        self._outcome = self._outcome or self._look()
        return self._outcome

    def forget_outcome(self) -> None:
        """For a standing job, which may end once more."""
        self._outcome = None

    def _look(self) -> JobStatus | None:
        job = self.job
        # In this order, since a later run clears the earlier one's files as its spec arrives.
        has_ended = job.ending()
        if self._number and not has_ended and self._spec_now() == self._spec:
            return None
        status = job.status()
        if not self._is_own(status):
            return self._earlier_status() or JobStatus(JobState.CANCELLED, error=REPLACED)
        self._number = self._number or status.first_run or status.run
        if not (has_ended and status.state in ENDED):
            return None
        if status.state is not JobState.DONE and not status.error:
            status.error = (job.read("failed") or b"").decode(errors="replace").rstrip()
        return status

    def _is_own(self, status: JobStatus) -> bool:
        if status.run and self._number:
            return self._number in (status.run, status.first_run)
        if status.run and self._spec and status.spec_inode != self._spec.inode:
            return False
        spec = self._spec_now()
        if spec is None or spec == self._spec:
            return True
        if self._spec is None or spec.inode != self._spec.inode:
            return bool(status.run)
        assert self.job.spec
        with contextlib.suppress(FileNotFoundError, PermissionError):
            text = self.job.spool.read(self.job.spec)
            return text.startswith(self._text) if self._may_grow else text == self._text
        return True

    def _spec_now(self) -> FileStat | None:
        return self.job.spool.stat(self.job.spec) if self.job.spec else None

    def _earlier_status(self) -> JobStatus | None:
        with contextlib.suppress(FileNotFoundError, PermissionError, msgspec.DecodeError):
            status = msgspec.json.decode(
                self.job.spool.read(self.job.earlier_status), type=JobStatus
            )
            is_of_spec = self._spec and status.spec_inode == self._spec.inode
            if status.state in ENDED and (
                status.run == self._number if self._number else is_of_spec
            ):
                return status
        return None
