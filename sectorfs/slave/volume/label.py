"""Whose store a folder is. The label is kept twice, so one bad sector does not cost the disk."""

import contextlib
import errno
import fcntl
import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import msgspec

from sectorfs.base.atomic import sync_folder, write_atomically
from sectorfs.errors import SectorError
from sectorfs.slave.volume.records import is_salt_of, stored_headers
from sectorfs.slave.volume.store_id import StoreIdFile

log = logging.getLogger(__name__)

STORE_VERSION = 1
LABEL_FILES = ("store.json", "store.copy.json")

Value = TypeVar("Value")


class Label(msgspec.Struct, frozen=True):
    """The content of `store.json`."""

    version: int
    cluster: str
    slave: str
    id: bytes
    salt: int  # keeps the content of a user's file from passing for a record


def is_labelled(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in LABEL_FILES)


def is_empty(folder: Path) -> bool:
    """Whether a new store may be made in it."""
    return all(name.startswith((".", "lost+found")) for name in os.listdir(folder))


def owner_of(folder: Path) -> tuple[str, str]:
    """The cluster and the slave that a store's label names."""
    label = _read_copies(folder)[0]
    return label.cluster, label.slave


class LockedFolder:
    """Locks a store's folder for as long as this process lives, and reads or makes its label."""

    def __init__(self, folder: Path, id_file: StoreIdFile, cluster: str, slave: str) -> None:
        self.folder = folder
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._descriptor = os.open(folder, os.O_RDONLY)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if is_labelled(folder):
                self.label = _read_label(folder, id_file, cluster, slave)
                with contextlib.suppress(OSError):  # a disk that takes no writes is still read
                    self.repair_label()
            else:
                self.label = _new_label(folder, cluster, slave)
                for name in LABEL_FILES:
                    write_atomically(folder / name, _encode(self.label), 0o600)
            id_file.record(self.label.id, folder)
        except BlockingIOError:
            raise SectorError(errno.EBUSY, f"another slave is using {folder}: stop it") from None
        except SectorError:
            raise
        except OSError as error:
            raise SectorError(errno.EIO, f"cannot use the store in {folder}: {error}") from error

    def is_in_place(self) -> bool:
        """False once the store has been removed, unmounted or swapped for another."""
        return is_labelled(self.folder) and os.path.samestat(
            os.fstat(self._descriptor), self.folder.stat()
        )

    def repair_label(self) -> None:
        for name in LABEL_FILES:
            if _content(path := self.folder / name) != (text := _encode(self.label)):
                write_atomically(path, text, 0o600)
                log.warning("%s was damaged or missing, and has been written again", path)


def _encode(label: Label) -> bytes:
    return msgspec.json.encode(label) + b"\n"


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _new_label(folder: Path, cluster: str, slave: str) -> Label:
    if not is_empty(folder):
        raise SectorError(
            errno.ENOTEMPTY,
            f"{folder} holds files but no {LABEL_FILES[0]}: give the slave an empty folder",
        )
    sync_folder(folder.parent)
    return Label(STORE_VERSION, cluster, slave, os.urandom(16), int.from_bytes(os.urandom(6)))


def _read_label(folder: Path, id_file: StoreIdFile, cluster: str, slave: str) -> Label:
    """Where the two copies differ, something outside the label settles each field.

    The credentials settle the names, the store id file settles the id, and the salt is the one that
    the stored records were made with.
    """
    copies = _read_copies(folder)
    if cluster not in {copy.cluster for copy in copies} or slave not in {c.slave for c in copies}:
        raise SectorError(
            errno.EINVAL,
            f"the store in {folder} belongs to {copies[0].slave!r} of cluster {copies[0].cluster}, "
            f"not to {slave!r} of cluster {cluster}: check the keys 'data' and 'credentials'",
        )

    def settle(values: Iterable[Value], is_right: Callable[[Value], bool]) -> Value:
        candidates = list(dict.fromkeys(values))
        for value in candidates:
            if len(candidates) == 1 or is_right(value):
                return value
        raise SectorError(
            errno.EIO,
            f"{' and '.join(LABEL_FILES)} in {folder} differ, and nothing shows which is sound: "
            "move one of them away, and swap them if the slave is then refused",
        )

    def fits_the_records(salt: int) -> bool:
        has_none = next(stored_headers(folder), None) is None
        return has_none or any(is_salt_of(header, salt) for header in stored_headers(folder))

    store_id = settle((copy.id for copy in copies), id_file.names)
    salt = settle((copy.salt for copy in copies), fits_the_records)
    return Label(STORE_VERSION, cluster, slave, store_id, salt)


def _read_copies(folder: Path) -> list[Label]:
    """Those that can be read, and at least one."""
    copies: list[Label] = []
    newer, problem = [], ""
    for name in LABEL_FILES:
        try:
            fields = msgspec.json.decode((folder / name).read_bytes(), type=dict)
            if fields["version"] > STORE_VERSION:
                newer.append(fields)
            else:
                copies.append(msgspec.convert(fields, Label))
        except (OSError, ValueError, msgspec.DecodeError, KeyError, TypeError) as error:
            problem = f"cannot read {folder / name}: {error}"
    for fields in newer:
        # A later release would change more than the number, so that alone is a flipped bit.
        if {**fields, "version": STORE_VERSION} not in msgspec.to_builtins(copies):
            raise SectorError(
                errno.EPROTO,
                f"the store in {folder} has version {fields['version']}, and this program reads "
                f"{STORE_VERSION}: install a newer release",
            )
    if not copies:
        raise SectorError(errno.EIO, problem)
    return copies
