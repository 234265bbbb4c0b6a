"""Where copies belong, and how well the ones that exist are placed. Nothing here changes state."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import xxhash

from sectorfs.master.replicas.catalog import DEFAULT_COPIES, SCRATCH, Cohort, ReplicaPolicy
from sectorfs.master.replicas.registry import Slave, SlaveRegistry, hosts_of
from sectorfs.master.replicas.topology import Location
from sectorfs.protocol.cluster import Health

DURABLE_COPIES = 2
BUSY_LOAD = 16  # transfers at once
SAME_HOST, SAME_RACK, SAME_SITE, FAR = range(4)


class Affinity(NamedTuple):
    """What decides between slaves that would spread the copies equally well."""

    seed: bytes = b""  # the same for all extents of a file, so that they go the same way
    preferred: Collection[int] = ()  # slaves with the rest of the file


class RepairStep(NamedTuple):
    """The next thing to do for an extent: a copy to `target`, or else dropping `surplus`."""

    chosen: list[Slave]  # where it should end up
    target: Slave | None
    surplus: list[Slave]


def wanted(policy: ReplicaPolicy, registry: SlaveRegistry) -> int:
    """The number of copies that the policy asks for in this cluster."""
    count = policy.replication or min(DEFAULT_COPIES, registry.size.slaves)
    return max(count, len(policy.sites), 1)


def durable_count(policy: ReplicaPolicy, registry: SlaveRegistry) -> int:
    """The copies that must be on disk before a write is acknowledged."""
    return 1 if policy.replication == 1 or registry.size.slaves < 2 else DURABLE_COPIES


def distance(slave: Slave, host: str, location: Location) -> int:
    if slave.location.site != location.site:
        return FAR
    if slave.is_at(host):
        return SAME_HOST
    return SAME_RACK if slave.location == location else SAME_SITE


def weighted_hash(slave: Slave, seed: bytes) -> float:
    """Weighted rendezvous hashing, in which the lowest value wins.

    A slave's chance grows with its room, and falls with its load.
    """
    chance = (xxhash.xxh3_64_intdigest(seed, slave.id) + 1) / 2**64
    return -math.log(chance) * (1 + slave.vitals.load / BUSY_LOAD) / (slave.room + 1)


def read_order(holders: Iterable[Slave], host: str, location: Location, seed: bytes) -> list[Slave]:
    """The reader's own site first; within it, the nearest slave that is not busy."""

    def rank(slave: Slave) -> tuple[int, ...]:
        away = distance(slave, host, location)
        busy = slave.vitals.load >= BUSY_LOAD or bool(slave.vitals.fault)
        return not slave.up, away == FAR, busy, away, xxhash.xxh3_64_intdigest(seed, slave.id)

    return sorted(holders, key=rank)


def write_order(
    slaves: Iterable[Slave],
    host: str,
    location: Location,
    policy: ReplicaPolicy,
    affinity: Affinity,
    first: Slave | None = None,
) -> list[Slave]:
    """The nearest slave, then the rest of the writer's site, by preference in another rack.

    One slave of every host comes before a second slave of any.
    """

    def rank(slave: Slave, taken: Location | None = None) -> tuple[float, ...]:
        away = distance(slave, host, location)
        return (
            slave is not first,
            away == FAR,
            away == FAR and slave.location.site not in policy.sites,
            slave.id not in affinity.preferred,
            slave.location == taken,
            away,
            weighted_hash(slave, affinity.seed),
        )

    nearest, *rest = sorted(slaves, key=rank)
    rest.sort(key=lambda slave: rank(slave, nearest.location))
    taken: Counter[str] = Counter()

    def turn(slave: Slave) -> int:
        taken[slave.domain] += 1
        return taken[slave.domain]

    return sorted([nearest, *rest], key=turn)


def spread(ranked: Sequence[Slave], count: int, sites: Collection[str] = ()) -> list[Slave]:
    """The best `count` slaves that cover `sites`, then the most hosts, sites and racks."""
    chosen: list[Slave] = []
    taken_sites: set[str] = set()
    taken_racks: set[Location] = set()
    taken_hosts: set[str] = set()

    def new_site(slave: Slave) -> bool:
        return slave.location.site not in taken_sites

    def wanted_site(slave: Slave) -> bool:
        return slave.location.site in sites and new_site(slave)

    def new_rack(slave: Slave) -> bool:
        return slave.location not in taken_racks

    def new_slave(slave: Slave) -> bool:
        return slave not in chosen

    # Each gain is sought on other hosts first, in case the topology splits a host.
    rounds = [(wanted_site, True), (wanted_site, False)]
    rounds += [(new, apart) for apart in (True, False) for new in (new_site, new_rack, new_slave)]
    for adds_something, apart in rounds:
        for slave in ranked:
            if len(chosen) == count:
                return chosen
            if adds_something(slave) and not (apart and slave.domain in taken_hosts):
                chosen.append(slave)
                taken_sites.add(slave.location.site)
                taken_racks.add(slave.location)
                taken_hosts.add(slave.domain)
    return chosen


def survives_a_host(
    slaves: Iterable[Slave], policy: ReplicaPolicy, registry: SlaveRegistry
) -> bool:
    """Whether they are on two hosts, unless the policy or the cluster's size allows only one."""
    return len(hosts_of(slaves)) >= min(
        DURABLE_COPIES, wanted(policy, registry), registry.size.hosts
    )


def is_well_placed(
    slaves: Collection[Slave], policy: ReplicaPolicy, registry: SlaveRegistry
) -> bool:
    """Whether there are enough, in the wanted sites, and no other slave would spread them more."""
    count = wanted(policy, registry)
    racks = {slave.location for slave in slaves}
    sites = {rack.site for rack in racks}
    hosts = hosts_of(slaves)
    return (
        len(slaves) >= count
        and sites.issuperset(policy.sites)
        and (len(sites) >= count or registry.open_sites <= sites)
        and (len(racks) >= count or registry.open_racks <= racks)
        and (len(hosts) >= count or registry.open_hosts <= hosts)
        and survives_a_host(slaves, policy, registry)
    )


def health(cohort: Cohort, registry: SlaveRegistry) -> Health:
    if cohort.policy == SCRATCH:
        return Health.HEALTHY
    live = [slave for slave in registry.among(cohort.holders) if slave.up]
    if not live:
        return Health.LOST
    if len(live) < wanted(cohort.policy, registry):
        return Health.UNDER_REPLICATED
    staying = [slave for slave in live if not slave.draining]
    return Health.HEALTHY if is_well_placed(staying, cohort.policy, registry) else Health.MISPLACED


def next_step(
    cohort: Cohort,
    registry: SlaveRegistry,
    newcomers: Iterable[Slave],
    affinity: Affinity,
    destinations: Collection[int] = (),
) -> RepairStep | None:
    """Copies come before trims, and a trim leaves the wanted count on slaves that are up.

    A holder that is down still counts during the grace period. `newcomers` may be sent a copy.
    The `destinations` of a move come before the present holders, if the spread is as good.
    """
    holders = registry.among(cohort.holders)
    live = [slave for slave in holders if slave.up]
    if not live or cohort.policy == SCRATCH:
        return None

    def rank(slave: Slave) -> tuple[float, ...]:
        return (
            slave.id not in destinations,
            slave.id not in cohort.holders,
            not slave.up or bool(slave.vitals.fault),
            slave.id not in affinity.preferred,
            weighted_hash(slave, affinity.seed),
        )

    count, sites = wanted(cohort.policy, registry), cohort.policy.sites
    staying = [slave for slave in holders if not slave.gone and not slave.draining]
    chosen = spread(sorted({*staying, *newcomers}, key=rank), count, sites)
    if target := next((slave for slave in chosen if slave not in holders), None):
        return RepairStep(chosen, target, [])
    if len(chosen) < count or not all(slave.up for slave in chosen):
        return None
    uncovered = set(sites) - {slave.location.site for slave in chosen}
    surplus = [s for s in live if s not in chosen and s.location.site not in uncovered]
    if not survives_a_host(chosen, cohort.policy, registry):
        surplus = [slave for slave in surplus if slave.domain in hosts_of(chosen)]
    return RepairStep(chosen, None, surplus) if surplus else None
