"""Reading and writing the TOML files that configure services and clients."""

import difflib
import errno
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import msgspec
import tomli_w

from sectorfs.errors import SectorError

SYSTEM_CONFIG_FOLDER = Path("/etc/sector")

Addresses = Annotated[list[str], msgspec.Meta(min_length=1)]  # each is HOST:PORT


class Config(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A config file's keys. A relative Path is taken from the file's folder."""

    @classmethod
    def load(cls, path: Path) -> Self:
        def to_path(expected: type, value: Any) -> Path:
            if not isinstance(value, str):
                raise TypeError("Expected a path in quotes")
            return path.absolute().parent / Path(value).expanduser()

        try:
            table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
            return msgspec.convert(table, cls, dec_hook=to_path)
        except OSError as error:
            raise SectorError(errno.EINVAL, f"cannot read {path}: {error.strerror}") from error
        except ValueError as error:
            raise SectorError(errno.EINVAL, f"{path}: {explain(error, cls)}") from error

    def save(self, path: Path) -> None:
        write_atomically(path, tomli_w.dumps(msgspec.to_builtins(self, enc_hook=str)).encode())


AnyConfig = TypeVar("AnyConfig", bound=Config)


class ClientConfig(Config, frozen=True):
    masters: Addresses  # of the master and of its standbys
    credentials: Path
    security: str = ""  # HOST:PORT of the security server, which renews the certificate
    mount: Path | None = None  # where this host usually mounts the cluster
    deadline: float = 60.0  # seconds that a call keeps trying before it fails with EIO


def explain(error: ValueError, expected: type[msgspec.Struct]) -> str:
    """A parser's or validator's complaint, in terms of the file's keys."""
    text = str(error)
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", text):
        keys = expected.__struct_fields__
        near = difflib.get_close_matches(unknown[1].lower(), keys, n=1)
        fix = f"did you mean {near[0]!r}?" if near else f"the keys are {', '.join(keys)}"
        return f"unknown key {unknown[1]!r}: {fix}"
    if missing := re.fullmatch(r"Object missing required field `(.*)`", text):
        return f"the key {missing[1]!r} is missing: add it"
    return text.replace(" - at `$.", " for the key `")


def user_config_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "sector"


def default_local_folder() -> Path:
    """Where `sector up` keeps its cluster, unless told otherwise."""
    if os.geteuid() == 0:
        return Path("/var/lib/sector-local")
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "sector"


def find_client_config(given: Path | None = None) -> Path:
    if given:
        return given
    if named := os.environ.get("SECTOR_CONFIG"):
        return Path(named)
    usual = [user_config_folder(), default_local_folder(), SYSTEM_CONFIG_FOLDER]
    for folder in usual:
        if os.path.exists(folder / "client.toml"):
            return folder / "client.toml"
    raise SectorError(
        errno.ENOENT,
        f"there is no client.toml in {', '.join(map(str, usual))}: "
        "pass --config, set SECTOR_CONFIG, or start one with `sector up`",
    )


def write_atomically(path: Path, content: bytes, mode: int = 0o644) -> None:
    """After a crash the file holds its old content or the new, and never had a wider mode."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
