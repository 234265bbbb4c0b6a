"""Which hosts move data between sites without the kernel's settings for it."""

from sectorfs.master.replicas.registry import Slave, SlaveRegistry
from sectorfs.wire.identity import Peer, Role
from sectorfs.wire.tuning import Sysctl

NAMES_SHOWN = 10


class UntunedHosts:
    """Warns of hosts that lack the settings.

    They matter to all slaves if the slaves span sites, and to both ends of a long link.
    """

    def __init__(self, registry: SlaveRegistry, seconds: float) -> None:
        self._registry = registry
        self._seconds = seconds  # for which a link is remembered
        self._slaves: dict[int, float] = {}  # when each last served a long link
        self._clients: dict[str, tuple[float, tuple[Sysctl, ...]]] = {}  # by name

    def note_long_link(
        self, peer: Peer, untuned: tuple[Sysctl, ...], slave: int, now: float
    ) -> None:
        self._slaves[slave] = now
        # Slaves report in their heartbeats. An account's machine is not the admin's to tune.
        if peer.role not in (Role.SLAVE, Role.ACCOUNT):
            self._clients[peer.name] = (now, untuned)

    def warnings(self, now: float) -> list[str]:
        since = now - self._seconds
        self._slaves = {slave: when for slave, when in self._slaves.items() if when > since}
        self._clients = {name: seen for name, seen in self._clients.items() if seen[0] > since}
        slaves = self._registry.slaves.values()
        spans_sites = len({slave.location.site for slave in slaves if not _is_local(slave)}) > 1
        lacks = {name: untuned for name, (_, untuned) in self._clients.items()}
        for slave in slaves:
            if slave.up and (spans_sites or slave.id in self._slaves):
                lacks[slave.name] = slave.vitals.untuned
        if not (names := sorted(name for name in lacks if lacks[name])):
            return []
        more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
        sysctls = [sysctl for sysctl in Sysctl if any(sysctl in each for each in lacks.values())]
        return [
            f"transfers between sites are slowed by {', '.join(sysctls)} on the hosts of "
            f"{', '.join(names[:NAMES_SHOWN])}{more}. Run `sector install` there, which allows "
            "4 MiB socket buffers and BBR"
        ]


def _is_local(slave: Slave) -> bool:
    """The sites of `sector up` are all on loopback."""
    return slave.info.host.startswith("127.") or slave.info.host in ("::1", "localhost")
