"""Finding things in the trash of a mounted cluster, and doing without it."""

import os
import shutil
import time

from sectorfs.protocol.namespace import ROOT_INO, TRASH_XATTR, SetXattr
from sectorfs.protocol.sessions import Caller


def turn_trash_off(folder):
    """For a test that expects the space of what it removes below the folder to come back."""
    os.setxattr(folder, "user.sector.trash", b"0")


async def turn_trash_off_without_a_mount(cluster):
    async with cluster.client() as client:
        await client.call(SetXattr(Caller(os.geteuid(), os.getegid()), ROOT_INO, TRASH_XATTR, b"0"))


def empty_trash(mount):
    for day in (mount / ".trash").iterdir():
        shutil.rmtree(day)


def in_trash(mount, path):
    """Where today's trash has what was at `path`, which lies in the mount."""
    return mount / ".trash" / time.strftime("%F", time.gmtime()) / path.relative_to(mount)


def stay_within_a_day(seconds=60):
    """Sleeps past midnight (UTC), if that is near."""
    if (left := -time.time() % 86400) < seconds:
        time.sleep(left + 1)
