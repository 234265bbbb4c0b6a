"""Rules for the paths in a spec that need no look at the file system."""

import itertools
import operator

# A path that starts with `./` or `../` is relative to the folder that its spec came from. This
# xattr of the spec holds its path from the root, or an absolute path if it is not in Sector.
# A spec without it comes from the root.
ORIGIN = b"user.sphere.origin"


def is_dotted(path: str) -> bool:
    return path.partition("/")[0] in (".", "..")


def common_folder(paths: list[bytes]) -> bytes:
    """The longest prefix of all the paths that ends in a slash."""
    first, last = min(paths, default=b""), max(paths, default=b"")
    same = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, first, last)))
    prefix = first[:same]
    return prefix[: prefix.rfind(b"/") + 1]
