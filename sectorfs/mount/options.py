"""The options of `sector mount -o`."""

import errno
import os
import re
from collections.abc import Iterable

from sectorfs.errors import SectorError

# Each pair is a choice; "noallow_other" alone is ours, and means no option at all.
CHOICES = [
    ("rw", "ro"),
    ("nosuid", "suid"),
    ("nodev", "dev"),
    ("exec", "noexec"),
    ("async", "sync"),
    ("noallow_other", "allow_other"),
]
REMOUNT = "remount"
SOURCE = "fsname="  # and the name that `df` and `mount` show. A backslash escapes a comma
USUAL_SOURCE = "sector"


def parse_options(given: Iterable[str]) -> list[str]:
    known = [*(option for choice in CHOICES for option in choice), REMOUNT]
    parts = (part.strip() for each in given for part in re.findall(r"(?:\\.|[^,])+", each))
    options = list(filter(None, parts))
    for option in options:
        if option == SOURCE:
            raise SectorError(errno.EINVAL, f"the mount option {SOURCE} needs a name")
        if option not in known and not option.startswith(SOURCE):
            listed = ", ".join([*known, f"{SOURCE}NAME"])
            raise SectorError(
                errno.EINVAL, f"unknown mount option {option!r}: the options are {listed}"
            )
    return options


def source_option(name: str) -> str:
    return SOURCE + re.sub(r"[\\,]", r"\\\g<0>", name)


def kernel_options(given: list[str], *, root: bool, account: bool) -> set[str]:
    """An account's mount is private, since whoever uses it acts as the account. The kernel cannot
    check its permissions, which are not those of the local user; the master does."""
    wishes = ["allow_other"] * (root and not account) + given
    options = {"noatime"} if account else {"noatime", "default_permissions"}
    for choice in CHOICES:
        options.add(next((wish for wish in reversed(wishes) if wish in choice), choice[0]))
    names = [wish.removeprefix(SOURCE) for wish in wishes if wish.startswith(SOURCE)]
    name = re.sub(r"\\(.)", r"\1", names[-1]) if names else USUAL_SOURCE
    # pyfuse3 takes only ASCII, and libfuse reads octal escapes.
    options.add(SOURCE + "".join(f"\\{byte:03o}" for byte in os.fsencode(name)))
    return options - {"noallow_other"}
