"""A host whose Python and checkout lie in a private home folder, with and without root."""

import importlib.util
import os
import shutil
import subprocess
import sysconfig
import tempfile
import venv
from pathlib import Path

import pytest

from sectorfs.base import apparmor

USER = 61235 if os.geteuid() == 0 else os.geteuid()
OURS = ("sectorfs", "sphered")
THEIRS = (
    "attr attrs cachetools idna msgpack msgspec outcome sniffio sortedcontainers tomli_w trio "
    "xxhash zstandard"
)


def copy_package(name, folder):
    source = Path(importlib.util.find_spec(name).origin).parent
    shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns("_tests"))


@pytest.fixture(scope="module")
def home():
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        venv.create(home, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": name}))
        for package in THEIRS.split():
            copy_package(package, packages)
        for package in OURS:
            copy_package(package, home / "checkout")
        (packages / "editable.pth").write_text(f"{home}/checkout")
        (home / "checkout" / "notes").write_text("private")
        shutil.copy(Path(__file__).with_name("lone_host.py"), home)
        yield home


def run(home, command, *, host, job, **variables):
    shutil.rmtree(home / "data", ignore_errors=True)
    os.chown(home, host, -1)
    ids = {"user": host, "group": host, "extra_groups": []} if host != os.geteuid() else {}
    arguments = [home / "bin" / "python", "lone_host.py", home, str(job), command]
    environment = {"PATH": os.defpath, **variables}
    try:
        done = subprocess.run(
            arguments, cwd=home, env=environment, text=True, capture_output=True, timeout=120, **ids
        )
    except PermissionError:
        pytest.skip("other users cannot run this Python")
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("host", [pytest.param(0, marks=pytest.mark.needs_root), USER])
def test_a_job_runs_and_sees_nothing_else_of_the_home(home, host):
    look = f"ls {home}/lone_host.py {home}/checkout 2>&- || true"
    command = f"id -u; {look}; python -c 'import sphered'"
    said = run(home, f"{command}; sleep 0.3", host=host, job=USER)
    assert said.split("\n") == [str(USER), " heard of [7]", ""]


def test_a_host_without_root_refuses_other_users(home):
    assert "cannot run the jobs of uid 5: start it as root" in run(home, "id", host=USER, job=5)


def test_without_bubblewrap_nothing_runs_and_the_host_says_why(home):
    said = run(home, "echo ran", host=USER, job=USER, PATH=str(home / "bin"))
    assert said.startswith("bubblewrap is missing: apt-get install bubblewrap")


@pytest.mark.skipif(apparmor.restricts_user_namespaces(), reason="the remedy is another here")
def test_a_refusal_of_namespaces_is_passed_on_with_the_remedy(home):
    (home / "broken").mkdir()
    (home / "broken" / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions' >&2; exit 1")
    (home / "broken" / "bwrap").chmod(0o755)
    said = run(home, "echo ran", host=USER, job=USER, PATH=f"{home}/broken:{os.defpath}")
    assert "bwrap: No permissions" in said
    assert "user.max_user_namespaces" in said
