"""From a spec file's bytes to a checked Spec. Whatever the bytes, the only error is SpecError.

Size and nesting are checked before the text is parsed, so the cost is in proportion to its size.
"""

import datetime
import difflib
import json
import re
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec

from sectorfs.base.sizes import format_size, parse_size
from sphered.model.spec import (
    KEYS_FOR_ALL_STAGES,
    KEYS_FOR_FIRST_STAGE,
    KEYS_FOR_LAST_STAGE,
    SIZE_KEYS,
    Spec,
    SpecError,
    Stage,
)
from sphered.records.text import marked_encoding

MAX_SPEC_BYTES = 1 << 20
MAX_NESTING = 32
LEAST_MEMORY = 1 << 20

Table = dict[str, Any]
Parsed = TypeVar("Parsed", Spec, Stage)

JOB_KEYS = Spec.__struct_encode_fields__
STAGE_KEYS = Stage.__struct_encode_fields__
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_STRING_OR_COMMENT = re.compile(
    r'''"""(?:\\.|[^"\\]|"(?!""))*+"{0,5}|\'\'\'(?:[^']|'(?!''))*+'{0,5}'''
    r"""|"(?:\\.|[^"\\\n])*+"?|'[^'\n]*+'?|#[^\n]*+""",
    re.DOTALL,
)
_TOO_DEEP = f"the spec is nested deeper than the limit of {MAX_NESTING}"
_LIST_KEYS = ("input", "files", "with", "read", "keep", "after")


class _WrittenFloat(float):
    """A number that knows how it was written, since the version 3.10 is not 3.1 in a variable."""

    def __init__(self, text: str) -> None:
        self.text = text.replace("_", "")


def check_spec_size(size: int) -> None:
    if size > MAX_SPEC_BYTES:
        raise SpecError(
            f"the spec is {format_size(size)}, over the limit of {format_size(MAX_SPEC_BYTES)}: "
            "keep data in a file of its own, and name that in 'input' or 'files'"
        )


def parse_spec(content: bytes, file_name: str) -> Spec:
    check_spec_size(len(content))
    table = _known_keys(_read_table(content, file_name), (*JOB_KEYS, *STAGE_KEYS))
    params = table.get("params")
    if "output" not in table and isinstance(params, dict) and "output" in params:
        raise SpecError("the key 'output' stands under [params]: move it above that line")
    job = {key: value for key, value in table.items() if key in JOB_KEYS}
    shared = {key: value for key, value in table.items() if key not in JOB_KEYS}
    job["stage"] = _stages(job["stage"], shared) if "stage" in job else [_stage(shared)]
    if job["stage"] and (last := job["stage"][-1]).key and not last.app:
        # A bucket is sorted as it is read, so the last one needs a stage to read it.
        job["stage"].append(Stage("cat", name="sort", timeout=last.timeout, memory=last.memory))
    return _convert({key: _plain(key, value) for key, value in job.items()}, Spec)


def _read_table(content: bytes, file_name: str) -> Table:
    language = "JSON" if file_name.lower().endswith(".json") else "TOML"
    try:
        text = re.sub("\r\n?", "\n", content.decode(marked_encoding(content) or "utf-8"))
        text = text.removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise SpecError(f"line {line} of the spec is not UTF-8 text: save it as UTF-8") from None
    _check_nesting(text)
    try:
        if language == "JSON":
            table = json.loads(text, object_pairs_hook=_without_repeats, parse_float=_WrittenFloat)
        else:
            table = tomllib.loads(text, parse_float=_WrittenFloat)
    except ValueError as error:
        raise SpecError(f"the spec is not valid {language}: {error}{_hint(text, error)}") from None
    if not isinstance(table, dict):
        raise SpecError('the spec must be one JSON object, such as {"input": ...}')
    checked: Table = _sendable(table, 1)
    return checked


def _hint(text: str, error: ValueError) -> str:
    if "\0" in text:
        return ". Save it as UTF-8, not UTF-16"
    if isinstance(error, tomllib.TOMLDecodeError) and text.lstrip().startswith("{"):
        return ". The name of a spec in JSON ends in .json"
    # What stands in a comment or a whole string is not the cause.
    text = _STRING_OR_COMMENT.sub(_unless_whole, text)
    if re.search("[\u2018\u2019\u201c\u201d]", text):
        return ". It has curly quotes: type straight ones"
    if "\xa0" in text:
        return ". It has no-break spaces: type plain ones"
    if text.lstrip().startswith("```"):
        return ". Remove the ``` lines around it"
    if isinstance(error, json.JSONDecodeError) and re.search(r"^ *+//|#|,\s*+[]}]", text, re.M):
        return ". JSON allows no comments, and no comma after the last item"
    if isinstance(error, tomllib.TOMLDecodeError) and "Unescaped" in str(error):
        return ". Put text that has backslashes between ''' and '''"
    if isinstance(error, tomllib.TOMLDecodeError) and "Invalid value" in str(error):
        return '. Text goes in quotes, such as segment_size = "16M"'
    return ""


def _unless_whole(found: re.Match[str]) -> str:
    first, rest = found[0][0], found[0][1:]
    return first if first == "#" or rest.endswith(first) else found[0]


def _check_nesting(text: str) -> None:
    depth = dots = 0
    for mark in re.findall(r"[\[\]{}.,=\n]", _STRING_OR_COMMENT.sub("", text)):
        depth += (mark in "[{") - (mark in "]}")
        dots = dots + 1 if mark == "." else 0
        if max(depth, dots) > MAX_NESTING:
            raise SpecError(_TOO_DEEP)


def _without_repeats(pairs: list[tuple[str, Any]]) -> Table:
    table: Table = {}
    for key, value in pairs:
        if key in table:
            raise SpecError(f"the key {key[:80]!r} is given twice")
        table[key] = value
    return table


def _sendable(value: Any, depth: int) -> Any:
    """The value as it can travel to an SPE."""
    if depth > MAX_NESTING:
        raise SpecError(_TOO_DEEP)
    match value:
        case dict():
            return {_sendable(key, 0): _sendable(item, depth + 1) for key, item in value.items()}
        case list():
            return [_sendable(item, depth + 1) for item in value]
        case datetime.date() | datetime.time():
            return value.isoformat()
        case int() if not -(1 << 63) <= value < 1 << 64:
            raise SpecError("a number in the spec does not fit in 64 bits: put it in quotes")
        case str() if re.search("[\0\ud800-\udfff]", value):
            raise SpecError(f"{value[:80]!r} holds a NUL or a lone surrogate")
    return value


def _known_keys(table: Table, known: Sequence[str]) -> Table:
    spelled = [(re.sub("[- ]", "_", key.strip().lower()), value) for key, value in table.items()]
    for written, (key, _) in zip(table, spelled, strict=True):
        if key in known:
            continue
        if key in JOB_KEYS:
            raise SpecError(f"{key!r} is for the whole job: move it above the first [[stage]]")
        near = difflib.get_close_matches(key[:80], [*JOB_KEYS, *STAGE_KEYS], n=1)
        fix = f"did you mean {near[0]!r}?" if near else f"the keys are {', '.join(known)}"
        if {"udf", "app"} & {key for key, _ in spelled}:
            fix = f"if it is a parameter, put it below a [params] line. If not, {fix}"
        raise SpecError(f"unknown key {written[:80]!r}: {fix}")
    return {key: value for key, value in _without_repeats(spelled).items() if value is not None}


def _stages(tables: object, shared: Table) -> list[Stage]:
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise SpecError("'stage' must be a list of tables: start each one with [[stage]]")
    for key in shared:
        if key not in (*KEYS_FOR_ALL_STAGES, *KEYS_FOR_FIRST_STAGE, *KEYS_FOR_LAST_STAGE):
            raise SpecError(f"{key!r} belongs to one stage: move it below a [[stage]] line")
    stages = []
    for number, table in enumerate(tables, 1):
        applies = {
            *KEYS_FOR_ALL_STAGES,
            *(KEYS_FOR_FIRST_STAGE if number == 1 else ()),
            *(KEYS_FOR_LAST_STAGE if number == len(tables) else ()),
        }
        inherited = {key: value for key, value in shared.items() if key in applies}
        with _in_stage(number):
            stages.append(_stage(_known_keys(table, STAGE_KEYS), inherited))
    return stages


@contextmanager
def _in_stage(number: int) -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        raise SpecError(f"stage {number}: {error}") from None


def _stage(table: Table, inherited: Table | None = None) -> Stage:
    fields = {key: _plain(key, value) for key, value in (inherited or {}).items()}
    for key, written in table.items():
        above, value = fields.get(key), _plain(key, written)
        if key in ("files", "read") and isinstance(above, list) and isinstance(value, list):
            value = above + value
        elif key in ("params", "env") and isinstance(above, dict) and isinstance(value, dict):
            value = above | value
        fields[key] = value
    stage = _convert(fields, Stage)
    if 0 < stage.memory < LEAST_MEMORY:
        raise SpecError(f"memory = {stage.memory} is in bytes: write such as '512M' or '4G'")
    return stage


def _plain(key: str, value: Any) -> Any:
    """The one form of a value that people write in several."""
    match key, value:
        case ("ok_exit", int()) | ("key", str() | int()):
            return [value]
        case _, str() if key in _LIST_KEYS:
            return [value] if value or key != "with" else []
        case "env", dict():
            _refuse_keys_under(key, value, (*JOB_KEYS, *STAGE_KEYS))
            return {name: _variable(key, name, each) for name, each in value.items()}
        case "sweep", dict():
            return _sweep(value)
        case "env" | "sweep", _:
            fix = ", or name a venv or conda environment in 'environment'" * (key == "env")
            raise SpecError(f"{key!r} is a table: list variables below a [{key}] line{fix}")
        case "environment", dict():
            raise SpecError("'environment' is the path of a venv: variables go below an [env] line")
        case "tasks", 0:
            raise SpecError("'tasks' must be at least 1")
        case "records" | "engine", str():
            return "".join(value.lower().split())
        case _, str() if key in SIZE_KEYS:
            try:
                return parse_size(value)
            except ValueError as error:
                raise SpecError(f"{key}: {str(error)[-200:]}") from None
        case "records", int():
            raise SpecError(
                "'records' is a format, such as 'lines' or 'fixed:100': "
                "put an application's count of records below a [params] line"
            )
        case "timeout", str():
            if span := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *([smhd]?)", value.strip().lower()):
                return float(span[1]) * _SECONDS[span[2]]
            raise SpecError(f"timeout: {value[:80]!r} is not a time: write such as 90, '10m', '2h'")
        case "replication", 0:
            raise SpecError("'replication' must be at least 1")
    return _with_plain_floats(value)


def _with_plain_floats(value: Any) -> Any:
    match value:
        case dict():
            return {key: _with_plain_floats(item) for key, item in value.items()}
        case list():
            return [_with_plain_floats(item) for item in value]
    return float(value) if isinstance(value, float) else value


def _sweep(table: Table) -> dict[str, list[str]]:
    _refuse_keys_under("sweep", table, (*_LIST_KEYS, "ok_exit"))
    for name, values in table.items():
        if not isinstance(values, list):
            _refuse_keys_under("sweep", {name: values}, (*JOB_KEYS, *STAGE_KEYS))
            raise SpecError(
                f"[sweep]: {name[:80]!r} must be a list, such as [1, 2]. One value goes in [env]"
            )
    return {name: [_variable("sweep", name, each) for each in table[name]] for name in table}


def _refuse_keys_under(table_name: str, table: Table, keys: Sequence[str]) -> None:
    """In TOML, whatever follows a table's line belongs to that table."""
    for name in table:
        if name in keys:
            raise SpecError(
                f"the key {name!r} stands under [{table_name}]: move it above that line, "
                f"or write {name.upper()} if it is a variable"
            )


def _variable(table_name: str, name: str, value: Any) -> str:
    match value:
        case _WrittenFloat():
            return value.text
        case bool():
            return str(value).lower()
        case str() | int():
            return str(value)
    raise SpecError(f"[{table_name}]: a value of {name[:80]!r} is neither text nor a number")


def _convert(fields: Table, expected: type[Parsed]) -> Parsed:
    try:
        parsed = msgspec.convert(fields, expected, strict=False)
    except msgspec.ValidationError as error:
        complaint, _, key = str(error).partition(" - at `$.")
        raise SpecError(f"the key {key.rstrip('`')!r} has the wrong type: {complaint}") from None
    parsed.check()
    return parsed
