"""The masters, the versions and the ending certificates, as `sector status` shows them."""

from collections import defaultdict
from typing import Any

import msgspec

from sectorfs.cli.common import table
from sectorfs.protocol.services import Roster, ServiceState
from sectorfs.wire.identity import Role

NAMES_SHOWN = 8  # in one row


def roster_as_json(roster: Roster) -> dict[str, Any]:
    """What the security server would have said is null, if it did not answer."""
    masters = [
        {"name": one.name, "state": one.state, "address": one.address, "version": one.version}
        for one in roster.services
        if one.role is Role.MASTER
    ]
    services = [
        {"role": one.role, "name": one.name, "state": one.state, "version": one.version}
        for one in roster.services
    ]
    return {
        "masters": masters,
        "services": services if roster.is_whole else None,
        "ending_certificates": msgspec.to_builtins(roster.ending) if roster.is_whole else None,
    }


def describe_roster(roster: Roster) -> str:
    masters = [
        (one.name, one.state, one.address or "-", one.version or "-")
        for one in roster.services
        if one.role is Role.MASTER
    ]
    groups = defaultdict[tuple[str, str], list[str]](list)
    for one in roster.services:
        if one.role is not Role.MASTER:
            version = "(down)" if one.state is ServiceState.DOWN else one.version
            groups[one.role, version].append(one.name)
    services = [(role, version, _some(names)) for (role, version), names in groups.items()]
    others = table([("SERVICE", "VERSION", "NAMES"), *services])
    if not roster.is_whole:
        others = "The security server does not answer, so standbys and versions are not known."
    return table([("MASTER", "STATE", "ADDRESS", "VERSION"), *masters]) + "\n\n" + others


def _some(names: list[str]) -> str:
    more = len(names) - NAMES_SHOWN
    return ", ".join(names[:NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
