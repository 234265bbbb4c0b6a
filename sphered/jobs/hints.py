"""What only sphered can add to a program's failure, since it sees Sector's files."""

import contextlib
import re
import shlex
import stat

from sectorfs.errors import SectorError, quoted
from sphered.jobs.matching import JobPaths

MOST_LOOKUPS = 8
# As Python and the coreutils write it, with the name in quotes or between colons.
_QUOTED = re.compile(r"""['"\u2018`]([^'"\u2019\n]{1,500})['"\u2019]""")
_BARE = re.compile(r"([^\s:'\"]{1,500}):? \(?No such file", re.IGNORECASE)


async def missing_file_hint(namespace: JobPaths, failure: str) -> str:
    """A further line, if the program has missed a file that is in Sector."""
    lines = [line for line in failure.split("\n") if "no such file or dir" in line.lower()]
    paths = [path for line in lines for path in _QUOTED.findall(line) + _BARE.findall(line)]
    for path in [start + each for each in paths[-MOST_LOOKUPS:] for start in ("", "./")]:
        with contextlib.suppress(SectorError, UnicodeError):
            names = (await namespace.split(path))[1]
            if names and (found := await namespace.find(b"/".join(names))):
                kind = "folder" if stat.S_ISDIR(found.mode) else "file"
                return (
                    f"\nA job does not see the mount: list the {kind} {quoted(path)} in `files`, "
                    f"and it is in the working directory as {quoted(names[-1])}. "
                    "Or list it in `read`, and it is at its path in the mount."
                )
    return ""


def try_command(spec: bytes, stage: int, segment: int, default_sizes: list[int]) -> str:
    """A line that says how to run a failed segment by hand. Stages count from 1."""
    words = ["sphere", "try", spec.decode(errors="replace")]
    words += ["--stage", str(stage)] if stage > 1 else []
    words += ["--segment", str(segment)]
    words += ["--cuts", ",".join(map(str, default_sizes))] if any(default_sizes) else []
    return f"\nTo repeat it: {shlex.join(words)}"
