"""What a host and the processes in its sandbox say to each other, as frames on Unix sockets."""

from pathlib import Path

from sectorfs.wire.messages import Message
from sphered.model.protocol import Task
from sphered.runner.task_io import Chunk, TaskOutcome

SCRATCH = Path("/tmp")
SHARED_MEMORY = Path("/dev/shm")
FILES = Path("/sphere/files")
PROGRESS_BYTES = 8  # after the outbox and the inbox: a double, for the host to read at will
OWN_MEMORY = 32 << 20  # for the runner's buffers, on top of a job's limit
MAX_INLINE = 64 << 10  # so few bytes go inside a message, which saves waiting for an answer


class SandboxReady(Message, frozen=True, tag=True):
    """From the parent, when it has started. It comes with the sandbox's /proc."""


class Fork(Message, frozen=True, tag=True):
    """To the parent. It comes with the new process's socket, and the pipe for its log."""

    python: bool  # it will run Python or C, and not only commands
    memory: int
    cpus: int
    processes: int
    scratch: int
    environment: bytes = b""
    env: dict[str, str] = {}

    @property
    def needs_new_python(self) -> bool:
        """A Python reads its library's place and many variables only as it starts."""
        return self.python and bool(self.environment or self.env)


class Stop(Message, frozen=True, tag=True):
    """To the parent: kill the job's processes, if there are any."""


class Ended(Message, frozen=True, tag=True):
    """From the parent: the job's processes are all gone, and its scratch space is empty."""

    status: int  # negative for a signal


class StartTask(Message, frozen=True, tag=True):
    task: Task
    evictions: int  # of in-memory objects, since the host started
    inputs: dict[int, bytes] = {}  # whole sources, by id


class FetchInput(Message, frozen=True, tag=True):
    source: int
    start: int
    end: int
    offset: int


class Push(Message, frozen=True, tag=True):
    chunks: list[Chunk]


class PushInline(Message, frozen=True, tag=True):
    """It gets no answer."""

    chunks: list[Chunk]
    outbox: bytes  # a copy of its start


class GetObject(Message, frozen=True, tag=True):
    """The answer comes with a descriptor, if the object is there."""

    name: bytes
    lasting: bool


class UsedObject(Message, frozen=True, tag=True):
    """It makes an object the last to be evicted, and gets no answer."""

    name: bytes
    lasting: bool


class KeepObject(Message, frozen=True, tag=True):
    """It comes with a descriptor."""

    name: bytes
    lasting: bool


class Call(Message, frozen=True, tag=True):
    body: bytes


class HostReply(Message, frozen=True, tag=True):
    body: bytes = b""
    errno: int = 0
    error: str = ""


FromJob = FetchInput | Push | PushInline | GetObject | UsedObject | KeepObject | Call | TaskOutcome
