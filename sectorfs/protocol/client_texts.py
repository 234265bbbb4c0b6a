"""The texts that show clients to people: their files in `.cluster`, and `user.sector.holders`."""

import os
import time
from collections.abc import Sequence

from sectorfs.errors import quoted
from sectorfs.protocol.clients import ClientDetails, ClientState, ClientSummary, FileUse
from sectorfs.protocol.files import LOCK_END, Lock, LockKind

MOST_DETAILS = 4  # of each kind, on one holder's line
UNKNOWN = "unknown"


def describe_client(details: ClientDetails) -> str:
    """A line for each fact, and then one for each lock, lease and open file."""
    client, process = details.summary, details.summary.process
    started = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(client.started))
    facts: list[tuple[str, object]] = [
        ("id", client.id),
        ("state", describe_state(client)),
        ("host", one_line(process.host)),
        ("address", client.address),
        ("user", one_line(process.user)),
        ("certificate", client.certificate),
        ("program", one_line(process.program)),
        ("pid", process.pid or ""),
        *([("mount", one_line(client.mount_point))] if client.mount_point else []),
        ("version", one_line(process.version)),
        ("started", started if client.started else ""),
    ]
    for name in ("requests", "bytes_read", "bytes_written"):
        facts.append((name, getattr(details.traffic, name, "")))
    facts += [("lock", f"{_lock(each.lock)}: {one_line(each.path)}") for each in details.locks]
    facts += [("lease", f"{each.kind}: {one_line(each.path)}") for each in details.leases]
    facts += [("open", f"{_use(each.use)}: {one_line(each.path)}") for each in details.files]
    if details.not_shown:
        facts.append(("not_shown", details.not_shown))
    return "".join(f"{name}: {UNKNOWN if value == '' else value}\n" for name, value in facts)


def describe_state(client: ClientSummary) -> str:
    if client.state is ClientState.AWAY:
        return f"away, {client.seconds_left:.0f} s left"
    return client.state


def describe_holder(client: ClientSummary, locks: Sequence[Lock], uses: Sequence[FileUse]) -> str:
    """One line of `user.sector.holders`."""
    holdings = _first_few([_lock(lock) for lock in locks], "locks")
    holdings += _first_few([f"open for {_use(use)}" for use in uses], "opens")
    host = one_line(client.process.host or client.address or UNKNOWN)
    state = "" if client.state is ClientState.CONNECTED else f" ({client.state})"
    return f"{client.id} {host}{state}: {'; '.join(holdings)}\n"


def one_line(name: bytes | str) -> str:
    """The name as it is or, if it could break or fake a line, in quotes."""
    text = os.fsdecode(name)
    return text if text.isprintable() and not text.startswith(("'", '"')) else quoted(text)


def _first_few(texts: list[str], what: str) -> list[str]:
    rest = len(texts) - MOST_DETAILS
    return texts if rest <= 1 else [*texts[:MOST_DETAILS], f"{rest} more {what}"]


def _lock(lock: Lock) -> str:
    words = "exclusive" if lock.kind is LockKind.EXCLUSIVE else "shared"
    words += " flock" if lock.flock else " fcntl lock"
    if (lock.start, lock.end) != (0, LOCK_END):
        words += f" of bytes {lock.start}-{'end' if lock.end == LOCK_END else lock.end - 1}"
    return words + _pid(lock.pid)


def _use(use: FileUse) -> str:
    purpose = "writing" if use.writable else "reading" if use.is_certain else "reading or prefetch"
    return f"{purpose}, uid {use.uid}{_pid(use.pid)}"


def _pid(pid: int) -> str:
    return f", pid {pid}" if pid else ""
