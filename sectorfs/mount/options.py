"""The options of `sector mount -o`."""

import errno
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


def parse_options(given: Iterable[str]) -> list[str]:
    known = [option for choice in CHOICES for option in choice]
    options = [option.strip() for each in given for option in each.split(",") if option.strip()]
    for option in options:
        if option not in known:
            raise SectorError(
                errno.EINVAL, f"unknown mount option {option!r}: the options are {', '.join(known)}"
            )
    return options


def kernel_options(given: list[str], *, root: bool, account: bool) -> set[str]:
    """An account's mount is private, since whoever uses it acts as the account. The kernel cannot
    check its permissions, which are not those of the local user; the master does."""
    wishes = ["allow_other"] * (root and not account) + given
    options = {"noatime"} if account else {"noatime", "default_permissions"}
    for choice in CHOICES:
        options.add(next((wish for wish in reversed(wishes) if wish in choice), choice[0]))
    return options - {"noallow_other"}
