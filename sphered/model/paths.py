"""What a path that starts with `./` or `../` is relative to: the folder that its spec came from."""

# On a spec in `.jobs`: that folder's path from the root, or an absolute one if it is not in Sector.
# A spec without it comes from the root.
ORIGIN = b"user.sphere.origin"


def is_dotted(path: str) -> bool:
    return path.partition("/")[0] in (".", "..")
