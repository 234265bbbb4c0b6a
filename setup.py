"""Builds the mount's C extension. Everything else is in pyproject.toml."""

import shlex
import subprocess

from setuptools import Extension, setup


def libfuse_flags(kind: str) -> list[str]:
    try:
        return shlex.split(subprocess.check_output(["pkg-config", kind, "fuse3"], text=True))
    except (OSError, subprocess.CalledProcessError):
        raise SystemExit(
            "libfuse's headers are missing: apt-get install gcc libfuse3-dev pkg-config python3-dev"
        ) from None


hooks = Extension(
    "sectorfs.mount.kernel._hooks",
    ["sectorfs/mount/kernel/_hooks.c"],
    depends=["sectorfs/mount/kernel/_new_requests.h", "sectorfs/mount/kernel/_replies.h"],
    extra_compile_args=libfuse_flags("--cflags"),
    library_dirs=libfuse_flags("--variable=libdir"),
    libraries=["fuse3", "dl"],
)
setup(ext_modules=[hooks])
