"""Whose store a folder is, and the witness that tells a vanished store from a new slave.

The label lies in the store. The witness lies beside the slave's credentials, so that it remains
when a disk is not mounted.
"""

import errno
import fcntl
import os
from pathlib import Path

import msgspec

from sectorfs.config import sync_folder, write_atomically
from sectorfs.errors import SectorError

STORE_VERSION = 1
LABEL_FILES = ("store.json", "store.copy.json")  # so that one bad sector does not cost the disk
WITNESS_FILE = "store-id"


class Label(msgspec.Struct, frozen=True):
    version: int
    cluster: str
    slave: str
    id: bytes
    salt: int  # keeps the content of a user's file from passing for a record


def has_vanished(folder: Path, witness: Path) -> bool:
    return witness.exists() and not is_labelled(folder)


def is_labelled(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in LABEL_FILES)


def claim_store(folder: Path, witness: Path, cluster: str, slave: str) -> Label:
    """Locks the store for as long as this process lives, making it first if there is none."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        label = _read_label(folder) if is_labelled(folder) else _new_label(folder, cluster, slave)
        _check(label, folder, cluster, slave)
        text = msgspec.json.encode(label) + b"\n"
        for name in LABEL_FILES:
            _keep(folder / name, text)
        _keep(witness, label.id.hex().encode() + b"\n")
    except BlockingIOError:
        raise SectorError(errno.EBUSY, f"another slave is using {folder}: stop it") from None
    except SectorError:
        raise
    except OSError as error:
        raise SectorError(errno.EIO, f"cannot use the store in {folder}: {error}") from error
    return label


def _keep(path: Path, content: bytes) -> None:
    if not path.exists() or path.read_bytes() != content:
        write_atomically(path, content, 0o600)


def _new_label(folder: Path, cluster: str, slave: str) -> Label:
    if any(not name.startswith((".", "lost+found")) for name in os.listdir(folder)):
        raise SectorError(
            errno.ENOTEMPTY,
            f"{folder} holds files but no {LABEL_FILES[0]}: give the slave an empty folder",
        )
    sync_folder(folder.parent)
    return Label(STORE_VERSION, cluster, slave, os.urandom(16), int.from_bytes(os.urandom(6)))


def _read_label(folder: Path) -> Label:
    problem: Exception | None = None
    for name in LABEL_FILES:
        try:
            fields = msgspec.json.decode((folder / name).read_bytes(), type=dict)
            if fields["version"] > STORE_VERSION:
                break
            return msgspec.convert(fields, Label)
        except (OSError, ValueError, KeyError, TypeError) as error:
            problem = error
    else:
        raise SectorError(errno.EIO, f"cannot read {folder / LABEL_FILES[0]}: {problem}")
    raise SectorError(
        errno.EPROTO,
        f"the store in {folder} has version {fields['version']}, and this program reads "
        f"{STORE_VERSION}: install a newer release",
    )


def _check(label: Label, folder: Path, cluster: str, slave: str) -> None:
    if (label.cluster, label.slave) != (cluster, slave):
        raise SectorError(
            errno.EINVAL,
            f"the store in {folder} belongs to {label.slave!r} of cluster {label.cluster}, not to "
            f"{slave!r} of cluster {cluster}: check the keys 'data' and 'credentials'",
        )
