"""The wheel, installed away from the checkout with only the libraries that it asks for."""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
from setuptools.config.pyprojecttoml import read_configuration

from sectorfs.base.version import VERSION
from tests.support.installing import ROOT, make_environment

ORDINARY = {"user": 2001, "group": 2001, "extra_groups": []}
THROUGH_THE_MOUNT = """
sector up --dir cluster --mount mnt --slaves 1 --detach
echo 'to be or not to be' >mnt/text
printf '%s\n' 'input = "text"' 'output = "out"' 'command = "wc -w"' >mnt/.jobs/count.toml
sphere wait mnt/.jobs/count.toml
cat mnt/out/* >result
"""
WITH_NO_MOUNT = """
sector up --dir cluster --slaves 1 --no-mount --detach
echo 'to be or not to be' >text
sector put text /text
printf '%s\n' 'input = "text"' 'output = "out"' 'command = "wc -w"' 'merge = true' >count.toml
sphere run count.toml
sector get /out result
"""


@pytest.fixture(scope="module")
def place(wheel):
    folder = Path(tempfile.mkdtemp(prefix="sector-"))  # where other uids may enter
    folder.chmod(0o755)
    make_environment(folder / "venv", wheel)
    yield folder
    shutil.rmtree(folder)


def result_of(script, place, name, **user):
    (home := place / name).mkdir()
    os.chown(home, user.get("user", -1), user.get("group", -1))
    environment = {
        "PATH": f"{place}/venv/bin:/usr/bin:/bin",
        "HOME": str(home),
        "SECTOR_CONFIG": f"{home}/cluster/client.toml",
    }
    script = f"trap 'sector down --dir cluster' EXIT\n{script}"
    command = ["timeout", "200", "bash", "-euc", script]
    subprocess.run(command, cwd=home, env=environment, check=True, **user)
    return (home / "result").read_text()


def test_it_holds_every_file_of_the_packages(wheel):
    packed = set(zipfile.ZipFile(wheel).namelist())
    for package in ("sectorfs", "sphered", "udfs"):
        for folder, _, names in os.walk(ROOT / package, followlinks=True):
            wanted = [name for name in names if not name.endswith((".pyc", ".so"))]
            assert {os.path.relpath(f"{folder}/{name}", ROOT) for name in wanted} <= packed
    assert not any(name.startswith(("tests", "contrib")) for name in packed)


def test_its_programs_run_a_job_from_the_spool(place):
    assert result_of(THROUGH_THE_MOUNT, place, "mounted") == "6\n"


@pytest.mark.needs_root
@pytest.mark.skipif(sys.base_prefix != "/usr", reason="needs a Python that all users may run")
def test_an_ordinary_user_runs_a_job_with_no_mount(place):
    assert result_of(WITH_NO_MOUNT, place, "ordinary", **ORDINARY) == "6\n"


def test_the_wheel_has_the_codes_version_and_the_changelog_starts_with_it(wheel):
    assert wheel.name.split("-")[1] == VERSION
    assert (ROOT / "CHANGELOG.md").read_text().startswith(f"# Changelog\n\n## {VERSION}\n")


def test_no_package_is_a_namespace_package():
    """An editable install would then look for modules in the current folder, which may hang."""
    settings = read_configuration(ROOT / "pyproject.toml")["tool"]["setuptools"]
    folders = [ROOT / name.replace(".", "/") for name in settings["packages"]]
    assert folders and all((folder / "__init__.py").exists() for folder in folders)
