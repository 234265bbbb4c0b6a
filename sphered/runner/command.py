"""Running a command on a segment."""

import contextlib
import fcntl
import os
import select
import signal
import subprocess
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from sectorfs.base import linux
from sphered.model.protocol import Command
from sphered.records.formats import FormatKind
from sphered.records.splitting import in_blocks, with_last_newline
from sphered.records.stored import LARGEST_READ
from sphered.runner.charset import Charset
from sphered.runner.folders import TaskFolders
from sphered.runner.inputs import Content, Joined
from sphered.runner.shell import instrumented, require_success, shell_variables
from sphered.runner.task_io import Failed
from sphered.udf import Output

LARGEST_FILE_INPUT = 256 << 20  # a larger one is piped, unless $SPHERE_INPUT is wanted
SHORTEST_PAUSE, LONGEST_PAUSE = 0.0002, 0.02
LARGEST_SCRIPT = 1 << 20
SECONDS_FOR_STRAGGLERS = 5


def run_command(
    command: Command,
    content: Content,
    companions: list[Content],
    out: Output,
    folders: TaskFolders,
    *,
    keeps: bool,
) -> None:
    """Runs a shell command on one segment, and writes what it prints to `out`.

    `keeps` says that the stage publishes files from the working directory.
    """
    script = folders.script(instrumented(command.text).encode())
    variables = {
        **shell_variables(command, folders.private, folders.memory),
        "SPHERE_NAME": os.fsdecode(content.stored.name),
        "SPHERE_OUTDIR": str(out.folder),
    }
    charset = Charset(command, content)
    folder = folders.new_folder("input")
    with contextlib.ExitStack() as stack:
        is_small = content.extent.end - content.extent.start <= _largest_file(folders)
        stdin: IO[bytes] | Iterable[bytes]
        if isinstance(content, Joined):
            variables["SPHERE_INPUT"] = str(content.save_in(folder))
            stdin = charset.previewed(content.chunks())
        elif (is_small and not content.is_converted) or _wants_file(command, folders.files):
            path = stack.enter_context(_as_file(content, folder, folders, charset))
            variables["SPHERE_INPUT"] = str(path)
            stdin = stack.enter_context(path.open("rb"))
        else:
            stdin = charset.previewed(_chunks_for_command(content))
        # After the input, since a tool distrusts an index that is older than its file.
        for number, companion in enumerate(companions, 1):
            variables[f"SPHERE_WITH_{number}"] = str(companion.save_beside(folder))
            variables.setdefault("SPHERE_WITH", variables["SPHERE_WITH_1"])
        variables |= charset.variables(folders)
        status = _run(script, stdin, {**os.environ, **variables}, out, keeps)
    require_success(command, status, folders.private)


def _largest_file(folders: TaskFolders) -> int:
    return min(folders.room // 4 or LARGEST_FILE_INPUT, LARGEST_FILE_INPUT)


def _is_sorted_first(content: Content) -> bool:
    return content.given.is_bucket and content.format.kind is not FormatKind.FILE


def _chunks_for_command(content: Content) -> Iterator[bytes]:
    if _is_sorted_first(content):
        yield content.header
        yield from in_blocks(content.rows_by_key())
    else:
        yield from content.chunks()


def _wants_file(command: Command, files: Path) -> bool:
    def may_name_it(path: Path) -> bool:
        if path.stat().st_size > LARGEST_SCRIPT:
            return os.access(path, os.X_OK)
        return b"SPHERE_INPUT" in path.read_bytes()

    attachments = filter(Path.is_file, files.rglob("*"))
    return "SPHERE_INPUT" in command.text or any(map(may_name_it, attachments))


@contextlib.contextmanager
def _as_file(
    content: Content, folder: Path, folders: TaskFolders, charset: Charset
) -> Iterator[Path]:
    """Writes over the last segment's file, since fresh pages cost far more than the copy."""
    path = folder / content.base_name
    with contextlib.suppress(FileNotFoundError):
        folders.spare_file.rename(path)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), "wb", LARGEST_READ) as file:
        if _is_sorted_first(content):
            for block in _chunks_for_command(content):
                charset.watching(file).write(block)
        else:
            content.copy_to(charset.watching(file))
        file.truncate()
    before = path.stat()
    yield path
    with contextlib.suppress(OSError):
        if path.lstat()[:4] == before[:4] and before.st_size <= _largest_file(folders):
            path.rename(folders.spare_file)


def _run(
    script: Path,
    stdin: IO[bytes] | Iterable[bytes],
    environment: dict[str, str],
    out: Output,
    keeps: bool,
) -> int:
    all_ended, held_by_all = os.pipe()
    file = stdin if hasattr(stdin, "fileno") else None
    with open(all_ended, "rb") as ended:
        with open(held_by_all, "wb"):
            shell = subprocess.Popen(
                ["bash", script],
                stdin=file.fileno() if file else subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environment,
                pass_fds=[held_by_all],
                process_group=0,
            )
        feeder = _Feeder(shell, () if file else stdin)
        try:
            assert shell.stdout
            with shell.stdout:
                _collect(shell.stdout.fileno(), all_ended, out)
            status = shell.wait()
            finished = select.select([ended], [], [], SECONDS_FOR_STRAGGLERS)[0]
        finally:
            _kill(shell)
            shell.wait()
    feeder.finish()
    if not finished and (keeps or any(out.folder.iterdir())):
        raise Failed(
            "the command left processes running, which may still be writing its files: "
            "end it with `wait`"
        )
    return status


def _kill(shell: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(shell.pid, signal.SIGKILL)


def _widen(pipe: int) -> None:
    with contextlib.suppress(PermissionError):  # the user's allowance of pipe pages is used up
        fcntl.fcntl(pipe, linux.F_SETPIPE_SZ, LARGEST_READ)


class _Feeder(threading.Thread):
    """Writes a segment to the command's standard input, while the caller reads its output."""

    def __init__(self, shell: subprocess.Popen[bytes], chunks: Iterable[bytes]) -> None:
        super().__init__(daemon=True)
        self._shell = shell
        self._chunks = chunks
        self._failure: Exception | None = None
        if shell.stdin:
            self.start()

    def run(self) -> None:
        assert self._shell.stdin
        try:
            with self._shell.stdin as pipe:
                _widen(pipe.fileno())
                pipe.writelines(self._chunks)
        except BrokenPipeError:
            pass
        except Exception as error:
            self._failure = error
            _kill(self._shell)

    def finish(self) -> None:
        if self._shell.stdin:
            self.join()
        if self._failure:
            raise self._failure


def _collect(pipe: int, all_ended: int, out: Output) -> None:
    def chunks() -> Iterator[bytes]:
        # Most programs write 4 KiB at a time. Waking for each would cost more than they do.
        pause, capacity = SHORTEST_PAUSE, fcntl.fcntl(pipe, linux.F_GETPIPE_SZ)
        while chunk := os.read(pipe, capacity):
            yield chunk
            if len(chunk) < capacity // 4:
                select.select([all_ended], [], [], pause)
                pause = min(2 * pause, LONGEST_PAUSE)
            else:
                pause = max(pause / 4, SHORTEST_PAUSE)

    _widen(pipe)
    if out.buckets:
        out.write_stream(with_last_newline(chunks()))
    else:
        for chunk in chunks():
            out.write(memoryview(chunk))
