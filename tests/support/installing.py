"""Building the project, and installing it away from the checkout with no network."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "-q", "--disable-pip-version-check"]
GIT = ["git", "-C", ROOT, "-c", f"safe.directory={ROOT}"]  # root may test another user's clone
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
SOURCES = ("sectorfs", "sphered", "udfs", "contrib/systemd")
BUILD_FILES = ("pyproject.toml", "setup.py", "README.md")


def build_wheel(folder):
    """By way of an sdist, so that a file that either of them lacks is missed."""
    source, built = folder / "source", shutil.ignore_patterns("__pycache__", "*.so")
    for name in SOURCES:
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=built)
    for name in BUILD_FILES:
        shutil.copy(ROOT / name, source)
    build = "import setuptools.build_meta as backend; backend.build_sdist('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    shutil.rmtree(source)
    (sdist,) = folder.glob("*.tar.gz")
    subprocess.run([*PIP, "wheel", *OFFLINE, "-w", folder, sdist], check=True)
    (wheel,) = folder.glob("*.whl")
    return wheel


def file_at(commit, name):
    """From git's history. None in a shallow clone or an unpacked archive, which lack the commit."""
    if not shutil.which("git"):
        return None
    done = subprocess.run([*GIT, "show", f"{commit}:{name}"], capture_output=True, text=True)
    return None if done.returncode else done.stdout


def build_wheel_at(commit, folder):
    (source := folder / "source").mkdir()
    archive = subprocess.check_output([*GIT, "archive", commit, *SOURCES, *BUILD_FILES])
    subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
    subprocess.run([*PIP, "wheel", *OFFLINE, "-w", folder, source], check=True)
    (wheel,) = folder.glob("*.whl")
    return wheel


def make_environment(place, wheel):
    """A virtual environment with the wheel, and only the libraries that the wheel asks for."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", place], check=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": place}))
    for library in _needed_by("sector-sphere").values():
        for file in library.files:
            if ".." not in file.parts and file.locate().exists():
                (packages / file).parent.mkdir(parents=True, exist_ok=True)
                _link_or_copy(file.locate(), packages / file)
    subprocess.run([*PIP, "--python", place / "bin/python", "install", *OFFLINE, wheel], check=True)


def _needed_by(name):
    found = {}
    for wanted in map(Requirement, importlib.metadata.requires(name) or []):
        if not wanted.marker or wanted.marker.evaluate({"extra": ""}):
            library = importlib.metadata.distribution(wanted.name)
            found |= {library.name: library, **_needed_by(wanted.name)}
    return found


def _link_or_copy(source, target):
    try:
        os.link(source, target)
    except OSError:  # another file system
        shutil.copy2(source, target)
