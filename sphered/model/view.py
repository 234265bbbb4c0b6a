"""A view: the files of Sector that a stage sees, for its `environment` and `read`.

A view is made of images. Each large folder is an image of its own, so that it is pinned and fetched
again only when it changes. The first image holds all the rest, and the folders that the others are
mounted on. A pinned image is one file: its manifest, and then its files' bytes in that order.
"""

import stat

from sectorfs.wire.messages import Row

FOLDER = stat.S_IFDIR | 0o755


class ImageEntry(Row, frozen=True, gc=False):
    """A file, folder or symlink. A manifest lists them by path, so each follows its folder."""

    path: bytes  # from Sector's root, or in a manifest from the image's top
    mode: int
    size: int = 0  # this and the next three are 0 but for a file, and together name its content
    mtime: int = 0
    ino: int = 0
    version: int = 0
    target: bytes = b""  # of a symlink
