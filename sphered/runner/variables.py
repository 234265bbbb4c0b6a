"""The environment variables that a task's program gets."""

import contextlib
import json
import os
import site
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from sectorfs.errors import quoted
from sphered.model.protocol import Task
from sphered.runner.place import NUMBER
from sphered.runner.task_io import Failed

# Each of these libraries would otherwise start a thread for every core of the machine.
THREAD_COUNTS = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_NUM_THREADS"),
    *("NUMBA_NUM_THREADS", "POLARS_MAX_THREADS", "RAYON_NUM_THREADS", "GOMAXPROCS"),
    "PYTHON_CPU_COUNT",
)
_ACTIVATE = 'for script; do source "$script" >&2; done; exec /usr/bin/env -0'
_SET_BY_THE_SHELL = ("_", "PWD", "OLDPWD", "SHLVL")


def sizing_variables(cpus: int, memory: int) -> dict[str, str]:
    """Tells programs that size themselves by the machine what their share of it is."""
    return {
        **dict.fromkeys(("SPHERE_CPUS", *THREAD_COUNTS), str(cpus)),
        "SPHERE_MEMORY": str(memory),
        "JAVA_TOOL_OPTIONS": f"-XX:ActiveProcessorCount={cpus} -XX:MaxRAM={memory}",
    }


def enter_environment(environment: bytes, env: Mapping[str, str]) -> None:
    """Sets a stage's `environment` and `[env]` for this process and all that it starts."""
    if environment:
        _activate(Path(os.fsdecode(environment)))
    os.environ.update(_with_usual_path(env))


def import_from(environment: bytes) -> None:
    """Puts its packages first, for a UDF that runs in this process and not in its own Python."""
    top = Path(os.fsdecode(environment))
    if not (environment and (top / "bin" / "python").exists()):
        return
    version = "{}.{}".format(*sys.version_info)
    packages = top / "lib" / f"python{version}" / "site-packages"
    if not packages.is_dir():
        raise Failed(
            f"outside the sandbox a UDF runs in this Python, {version}, and the environment has "
            "another: try it confined"
        )
    before = list(sys.path)
    site.addsitedir(str(packages))
    sys.path[:] = [*(path for path in sys.path if path not in before), *before]


@contextlib.contextmanager
def task_variables(task: Task, *, with_number: bool) -> Iterator[None]:
    """Sets the variables that differ from one task to the next, for a block."""
    own = _with_usual_path(task.values) | ({NUMBER: str(task.number)} if with_number else {})
    before = {name: os.environ.get(name) for name in own}
    os.environ.update(own)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _with_usual_path(variables: Mapping[str, str]) -> dict[str, str]:
    """A spec's PATH adds to the usual one, in front unless it says where that goes."""
    if "PATH" not in variables:
        return dict(variables)
    usual = os.environ.get("PATH", os.defpath)
    folders = [usual if f in ("$PATH", "${PATH}") else f for f in variables["PATH"].split(":")]
    return {**variables, "PATH": ":".join(folders if usual in folders else [*folders, usual])}


def _activate(top: Path) -> None:
    python = top / "bin" / "python"
    if python.is_symlink() and not python.exists():  # or `python` would silently be another one
        raise Failed(
            f"the environment's Python, {quoted(os.path.realpath(python))}, is not on this node or "
            "is hidden from jobs. Make the venv with a Python in Sector or in /usr, or have an "
            "admin list that one in `expose`"
        )
    os.environ["PATH"] = f"{top / 'bin'}:{os.environ.get('PATH', os.defpath)}"
    for name in ("PYTHONPATH", "PYTHONHOME"):
        os.environ.pop(name, None)
    if (top / "pyvenv.cfg").exists():
        os.environ["VIRTUAL_ENV"] = str(top)
    if (top / "conda-meta").is_dir():
        os.environ |= {"CONDA_PREFIX": str(top), "CONDA_DEFAULT_ENV": str(top)}
        os.environ |= _conda_variables(top)
        _run_activation_scripts(sorted(top.glob("etc/conda/activate.d/*.sh")))


def _conda_variables(top: Path) -> dict[str, str]:
    """Returns the variables that an environment's packages and `conda env config vars` set."""
    variables: dict[str, str] = {}
    state = top / "conda-meta" / "state"
    for path in [*sorted(top.glob("etc/conda/env_vars.d/*")), *filter(Path.exists, [state])]:
        try:
            table = json.loads(path.read_bytes())
            table = table.get("env_vars", {}) if path == state else table
            variables |= {name: str(value) for name, value in table.items()}
        except (OSError, ValueError, AttributeError) as error:
            raise Failed(f"cannot read the variables in {quoted(str(path))}: {error}") from None
    return {name: value for name, value in variables.items() if value != "***unset***"}


def _run_activation_scripts(scripts: list[Path]) -> None:
    """Packages set such as JAVA_HOME and GDAL_DATA in them."""
    if not scripts:
        return
    command = ["bash", "-c", _ACTIVATE, "activate", *map(str, scripts)]
    printed = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE).stdout
    if not printed:
        raise Failed(f"a script in {quoted(str(scripts[0].parent))} has ended its shell")
    pairs = (os.fsdecode(line).partition("=") for line in printed.split(b"\0") if line)
    after = {name: value for name, _, value in pairs if name not in _SET_BY_THE_SHELL}
    os.environ.clear()
    os.environ.update(after)
