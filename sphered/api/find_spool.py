"""Choosing how to reach `.jobs`: through a mount if there is one, or else through the client."""

import errno
import os
from pathlib import Path

from sectorfs.base.config import ClientConfig
from sectorfs.base.locations import find_client_config
from sectorfs.errors import SectorError
from sphered.api.spool_folder import MountedSpool, SpoolFolder, is_mount


def find_spool(config: Path | None, near: Path | None = None) -> SpoolFolder:
    """Of the mount that `near` or we are in, unless `config` is given; else the configured one."""
    places = [] if config else [path.absolute() for path in (near, Path()) if path]
    for folder in (above for place in places for above in (place, *place.parents)):
        if is_mount(folder):
            return MountedSpool(folder)
    return configured_spool(config)


def configured_spool(config: Path | None) -> SpoolFolder:
    """Through the config's mount if that is mounted, and otherwise with its credentials."""
    settings = ClientConfig.load(find_client_config(config))
    if settings.mount and is_mount(settings.mount):
        return MountedSpool(settings.mount)
    if settings.mount and not os.access(settings.credentials, os.X_OK):
        raise SectorError(
            errno.EACCES,
            f"nothing is mounted at {settings.mount}, and the config's credentials are not yours: "
            "ask an admin to mount it, or run `sector login`",
        )
    # Imported here because the client is slow to load, and most commands have a mount.
    from sphered.api.unmounted import UnmountedSpool

    return UnmountedSpool(settings)


def find_mount(config: Path | None, near: Path | None = None) -> Path:
    spool = find_spool(config, near)
    if not (spool.mount and isinstance(spool, MountedSpool)):
        raise SectorError(errno.ENOENT, "this needs a mount: run `sector mount` first")
    return spool.mount
