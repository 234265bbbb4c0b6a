"""The environment variables that a spec sets, in `[env]` and `[sweep]`."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence

MAX_VARIABLES = 1000
MAX_ENV_BYTES = 100_000  # Linux refuses a single variable of 128 KiB
MAX_SWEEP_BYTES = 8000  # for one task, since many tasks travel in one message

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,254}")
_OURS = re.compile(r"SPHERE_.*|__sphere.*")
# A command would see the shell's own value of these, or run in a shell that they have changed.
_THE_SHELLS = re.compile(
    r"_|BASH|BASH_\w+|BASHOPTS|BASHPID|DIRSTACK|EPOCHREALTIME|EPOCHSECONDS|EUID|FUNCNAME|GROUPS"
    r"|HISTCMD|IFS|LINENO|OLDPWD|OPTERR|OPTIND|PIPESTATUS|PPID|PS[124]|PWD|S?RANDOM|SECONDS"
    r"|SHELLOPTS|SHLVL|UID"
)


def check_variables(env: Mapping[str, str], sweep: Mapping[str, Sequence[str]]) -> None:
    """Raises ValueError unless every task would get exactly these values."""
    if len(env) + len(sweep) > MAX_VARIABLES:
        raise ValueError(f"[env] and [sweep] may set {MAX_VARIABLES:,} variables")
    for table, name in [*(("env", name) for name in env), *(("sweep", name) for name in sweep)]:
        if not _NAME.fullmatch(name):
            raise ValueError(
                f"[{table}]: {name[:80]!r} cannot name a variable: "
                "use letters, digits and _, with no digit first"
            )
        if _OURS.fullmatch(name) or _THE_SHELLS.fullmatch(name):
            setter = "Sphere" if _OURS.fullmatch(name) else "bash"
            raise ValueError(f"[{table}]: {setter} sets {name} itself: choose another name")
    for name, values in sweep.items():
        if name in env:
            raise ValueError(f"{name} is in both [env] and [sweep]: remove one")
        if not values:
            raise ValueError(f"[sweep]: {name} has no values, so there would be no task")
    _check_values("env", {name: [value] for name, value in env.items()}, MAX_ENV_BYTES)
    _check_values("sweep", sweep, MAX_SWEEP_BYTES)


def _check_values(table: str, variables: Mapping[str, Sequence[str]], most: int) -> None:
    if any("\0" in value for values in variables.values() for value in values):
        raise ValueError(f"[{table}]: a variable cannot hold a NUL")
    longest = (max(len(value.encode()) for value in values) for values in variables.values())
    if sum(longest) + sum(map(len, variables)) > most:
        raise ValueError(
            f"[{table}] may give a task {most:,} bytes: "
            "keep more in a file, and name that in `read`"
        )


def count_combinations(sweep: Mapping[str, Sequence[str]]) -> int:
    return math.prod(map(len, sweep.values())) if sweep else 0


def combinations(sweep: Mapping[str, Sequence[str]]) -> Iterator[dict[str, str]]:
    """Each task's values. The last name's value changes fastest, as in nested loops."""
    for values in itertools.product(*sweep.values()):
        yield dict(zip(sweep, values, strict=True))


def describe_values(values: Mapping[str, str]) -> str:
    """What follows a task's number in a message."""
    listed = ", ".join(f"{name}={value[:40]!r}" for name, value in values.items())
    return f" ({listed[:400]})" if values else ""
