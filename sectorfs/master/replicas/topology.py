"""The topology file: which site and rack each address or slave is in."""

import errno
import ipaddress
import logging
import re
from pathlib import Path
from typing import NamedTuple

from sectorfs.auth.rules import parse_host
from sectorfs.errors import SectorError, quoted
from sectorfs.master.meta.store.store import Store
from sectorfs.protocol.topology import PlacedSlave, TopologyInForce

log = logging.getLogger(__name__)

MAX_TOPOLOGY_BYTES = 1 << 20
Network = ipaddress.IPv4Network | ipaddress.IPv6Network


class Location(NamedTuple):
    site: str
    rack: str

    def __str__(self) -> str:
        return f"/{self.site}/{self.rack}"


UNLISTED = Location("default", "default")


def canonical(host: str) -> str:
    """One spelling for each address or name."""
    try:
        return str(parse_host(host))
    except ValueError:
        return host.lower()


class Topology:
    """Maps names and addresses to locations.

    A slave's name comes before its address, and a narrower range before a wider one.
    """

    def __init__(self, text: str = "") -> None:
        """Raises ValueError, naming the line."""
        self.locations: dict[str | Network, Location] = {}
        spellings: dict[str, str] = {}
        for number, line in enumerate(text.splitlines(), 1):
            if not (fields := re.findall(r"""[^\s,;"']+""", line.partition("#")[0])):
                continue
            try:
                subject, location = _parse_line(fields)
                if self.locations.setdefault(subject, location) != location:
                    raise ValueError(f"{fields[0]} is already at {self.locations[subject]}")
                for place in (f"/{location.site}", str(location)):
                    if (earlier := spellings.setdefault(place.lower(), place)) != place:
                        raise ValueError(f"{place} is spelled {earlier} above: use one spelling")
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from None
        ranges = (subject for subject in self.locations if not isinstance(subject, str))
        self._prefixes = sorted({network.prefixlen for network in ranges}, reverse=True)

    def listed(self, subject: str) -> Location | None:
        """By a line for that very name or address, and not for a range around it."""
        try:
            return self.locations.get(ipaddress.ip_network(subject))
        except ValueError:
            return self.locations.get(subject.lower())

    def locate(self, host: str, name: str = "") -> Location | None:
        if listed := self.listed(name) or self.listed(host):
            return listed
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return None
        address = getattr(address, "ipv4_mapped", None) or address
        for prefix in self._prefixes:
            if prefix <= address.max_prefixlen:
                network = ipaddress.ip_network((address, prefix), strict=False)
                if found := self.locations.get(network):
                    return found
        return None


def _parse_line(fields: list[str]) -> tuple[str | Network, Location]:
    place = re.fullmatch(r"/?([\w.-]+)/([\w.-]+)/?", fields[-1])
    if len(fields) != 2 or not place:
        raise ValueError(
            f"cannot read {quoted(' '.join(fields)[:80])}: write an address, a range or a slave's "
            "name, then /site/rack, or start the line with #"
        )
    subject, location = fields[0], Location(*place.groups())
    if not re.fullmatch(r"[\d.]+|.*[:/*].*", subject):
        return subject.lower(), location
    try:
        return ipaddress.ip_network(subject, strict=False), location
    except ValueError:
        raise ValueError(
            f"{quoted(subject[:80])} is not an address or a range such as 10.1.0.0/16"
        ) from None


class TopologyFile:
    """Follows the file. The last good text is kept in the store, so it outlasts a restart."""

    def __init__(self, path: Path | None, store: Store) -> None:
        self.warning = ""
        self._path = path
        self._store = store
        kept = store.setting("topology") if path else None
        self._text = self._last_read = (kept or b"").decode()
        self.topology = Topology(self._text)
        self.reload(settled=True)
        if self.warning and kept is None:
            raise SectorError(errno.EINVAL, self.warning)

    def in_force(self, slaves: list[PlacedSlave]) -> TopologyInForce:
        lines = {str(subject): str(place) for subject, place in self.topology.locations.items()}
        return TopologyInForce(self._text, lines, slaves, self.warning)

    def reload(self, *, settled: bool = False) -> bool:
        """Returns whether the topology changed.

        A new text counts only once it has been read twice, since it may be half saved.
        """
        if self._path is None:
            return False
        try:
            if self._path.stat().st_size > MAX_TOPOLOGY_BYTES:
                raise ValueError("it is over the limit of 1 MiB: use address ranges")
            text = self._path.read_text(encoding="utf-8-sig", errors="replace")  # as in a comment
            if "\0" in text:
                raise ValueError("it is UTF-16, or not text: save it as UTF-8")
            earlier, self._last_read = self._last_read, text
            if text == self._text:
                self.warning = ""
            if text == self._text or not (settled or text == earlier):
                return False
            topology = Topology(text)
            if self.topology.locations and not topology.locations:
                raise ValueError("it lists nothing")
        except (OSError, ValueError) as error:
            why = getattr(error, "strerror", None) or error
            warning = f"the topology file {self._path} is not used: {why}"
            if warning != self.warning:
                log.warning("%s", warning)
            self.warning = warning
            return False
        self._store.set_setting("topology", text.encode())
        self.topology, self._text, self.warning = topology, text, ""
        log.info("read the topology from %s", self._path)
        return True
