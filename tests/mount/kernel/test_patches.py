"""The mount patches only those releases of pyfuse3 whose internals have been checked."""

import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

from sectorfs.mount.kernel.patches import KNOWN_PYFUSE3

MOUNT_WITH_VERSION = """
import sys
from sectorfs.mount.kernel import patches
patches.pyfuse3.__version__ = sys.argv.pop(1)
from sectorfs.cli.main import main
main()
"""


def test_the_mount_refuses_an_unknown_pyfuse3(cluster):
    point = cluster.home / "unknown pyfuse3"
    arguments = ["-c", MOUNT_WITH_VERSION, "3.50.0", "mount", point]
    done = cluster.run(sys.executable, *arguments, check=False)
    assert done.returncode == 1
    assert "cannot mount with pyfuse3 3.50.0" in done.stderr and done.stderr.count("\n") == 1
    assert not point.exists()


def test_pip_installs_exactly_the_releases_that_the_mount_knows():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    (wanted,) = [one for one in map(Requirement, project["dependencies"]) if one.name == "pyfuse3"]
    series = [f"{major}.{minor}" for major in range(2, 6) for minor in range(20)]
    for patch in (0, 9):
        allowed = [each for each in series if f"{each}.{patch}" in wanted.specifier]
        assert allowed == list(KNOWN_PYFUSE3)
