"""Reading and writing the TOML files that configure services and clients."""

import difflib
import errno
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar, get_args, get_type_hints

import msgspec
import tomli_w

from sectorfs.base.atomic import write_atomically
from sectorfs.errors import SectorError

ANY_LOCAL_PORT = "127.0.0.1:0"
MAX_CONFIG_BYTES = 1 << 20

Addresses = Annotated[list[str], msgspec.Meta(min_length=1)]  # each is HOST:PORT
Seconds = Annotated[float, msgspec.Meta(gt=0)]

_ADDRESS = re.compile(r"(?:[\w.-]+|\[[\w:.%-]+\]):([0-9]{1,5})")
_TYPES = {
    "str": "text in quotes",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "array": "a list in [brackets]",
    "object": "a table",
}


class BadConfig(SectorError):
    """A config that cannot be used. A service exits with a status that prevents its restart."""

    def __init__(self, message: str) -> None:
        super().__init__(errno.EINVAL, message)


class TomlFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A TOML file whose keys are this class's fields. Relative paths start at its folder."""

    @classmethod
    def load(cls, path: Path) -> Self:
        def to_path(expected: type, value: Any) -> Path:
            if not isinstance(value, str) or not value or "\0" in value:
                raise TypeError("Expected a path in quotes")
            return path.absolute().parent / os.path.expanduser(value)

        table = read_toml(path)
        try:
            return msgspec.convert(table, cls, dec_hook=to_path)
        except ValueError as error:
            raise BadConfig(f"{path}: {explain(error, cls, table)}") from error

    def save(self, path: Path) -> None:
        write_atomically(path, tomli_w.dumps(msgspec.to_builtins(self, enc_hook=str)).encode())


class Config(TomlFile, frozen=True, kw_only=True):
    """What the configs of all services and clients share."""

    metrics: str = ANY_LOCAL_PORT  # where a daemon answers Prometheus; "" for nowhere

    @classmethod
    def load(cls, path: Path) -> Self:
        config = super().load(path)
        for key in ("listen", "masters", "security", "metrics"):
            value = getattr(config, key, "")
            if value == []:
                raise BadConfig(f"{path}: the key {key!r} is empty: list the master's HOST:PORT")
            for address in value if isinstance(value, list) else filter(None, [value]):
                if not (match := _ADDRESS.fullmatch(address)) or int(match[1]) > 65535:
                    raise BadConfig(
                        f"{path}: the key {key!r} has {address[:80]!r}: write HOST:PORT, "
                        "such as 10.1.0.1:7501 or [fd00::1]:7501"
                    )
        return config


AnyConfig = TypeVar("AnyConfig", bound=Config)


class ClientConfig(Config, frozen=True):
    """The keys of client.toml."""

    masters: Addresses  # of the master and of its standbys
    credentials: Path
    security: str = ""  # HOST:PORT of the security server, which renews the certificate
    mount: Path | None = None  # where this host usually mounts the cluster
    deadline: Seconds = 60.0  # how long a call is retried before it fails with EIO


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise BadConfig(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise BadConfig(f"{path} is not UTF-8 text: save it as that") from error
    if len(text) > MAX_CONFIG_BYTES:
        raise BadConfig(f"{path} is over {MAX_CONFIG_BYTES} characters, too large for a config")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        # Name the line's key but not its value, which may hold a password.
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().split("\n")[-1]
        key = re.match(r"\s*([\w-]{1,80})\s*[=:]", line)
        raise BadConfig(
            f"{path}: {f'at the key {key[1]!r}: ' if key else ''}{error}: write each key once, as "
            'key = "text", key = 12 or key = ["a", "b"], with plain spaces and straight quotes'
        ) from error


def explain(error: ValueError, expected: type[msgspec.Struct], table: dict[str, Any]) -> str:
    """Rewords msgspec's validation error in terms of the file's keys."""
    text = str(error)
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", text, re.DOTALL):
        if isinstance(table.get(unknown[1]), dict):
            return f"unknown section {unknown[1]!r}: remove its heading, as keys stand at the top"
        keys = expected.__struct_fields__
        near = difflib.get_close_matches(unknown[1].lower(), keys, n=1)
        fix = f"did you mean {near[0]!r}?" if near else f"the keys are {', '.join(keys)}"
        return f"unknown key {unknown[1]!r}: {fix}"
    if missing := re.fullmatch(r"Object missing required field `(.*)`", text):
        return f"the key {missing[1]!r} is missing: add it"
    if not (wrong := re.fullmatch(r"(.*) - at `\$\.(\w+)(.*)`", text, re.DOTALL)):
        return text
    complaint, key, item = wrong.groups()
    if complaint.startswith("Invalid enum value"):
        wanted = " or ".join(f'"{one}"' for one in get_args(get_type_hints(expected)[key]))
    else:
        wanted = re.sub(r"^Expected |, got .*| \| null", "", complaint).replace(" | ", " or ")
        wanted = re.sub("|".join(_TYPES), lambda name: _TYPES[name[0]], wanted).replace("`", "")
    return f"{'an item of ' if item else ''}the key {key!r} is wrong: write {wanted}"
