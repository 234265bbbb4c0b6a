"""What NAME.status holds."""

import enum

import msgspec


class JobState(enum.StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


class StageStatus(msgspec.Struct):
    """The progress and counters of one stage."""

    name: str
    state: JobState = JobState.QUEUED
    progress: float = 0.0
    seconds: float = 0.0
    segments: int = 0
    done: int = 0
    resumed: int = 0  # of those done, the ones that had been committed before a take-over
    reused: int = 0  # likewise, the ones whose results an earlier run had left
    running: int = 0
    failed: int = 0
    attempts: int = 0
    duplicates: int = 0  # attempts at segments that lagged
    retries: int = 0  # after trouble with a host or a slave, or a failure that `retries` allows
    recomputed: int = 0  # segments whose output was lost
    bytes_read: int = 0
    bytes_local: int = 0  # read on a node that holds a copy
    bytes_written: int = 0
    cpu_seconds: float = 0.0  # of the segments that were done, and not reused
    peak_memory: int = 0  # bytes, of the largest of those
    nodes: dict[str, int] = {}  # segments done by each SPE host
    notes: list[str] = []


class JobStatus(msgspec.Struct):
    state: JobState = JobState.QUEUED
    progress: float = 0.0
    error: str | None = None
    output: str = ""
    run: int = 0  # a number that no other run has
    standing: bool = False  # it runs again when its input changes
    first_run: int = 0  # of a standing job, which has a run for each round; else 0
    waiting_for: list[str] = []  # the jobs of `after` that are not done
    spec_inode: int = 0  # of the file that it was submitted in
    submitted: float = 0.0  # Unix seconds, like the next two
    started: float | None = None
    ended: float | None = None
    earlier_stages: int = 0  # of a driver, that are no longer listed
    stages: list[StageStatus] = []
