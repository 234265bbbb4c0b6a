"""The state of the cluster as a whole, worked out from cohorts and not from files."""

import errno
from collections.abc import Collection, Iterable

from sectorfs.errors import SectorError, quoted
from sectorfs.master.replicas.catalog import SCRATCH, Cohort
from sectorfs.master.replicas.files import sample_paths
from sectorfs.master.replicas.pacing import run_in_turns
from sectorfs.master.replicas.placement import health, survives_a_host, wanted
from sectorfs.master.replicas.registry import Slave
from sectorfs.master.replicas.state import ReplicaState
from sectorfs.master.replicas.warnings import warnings_of
from sectorfs.protocol.cluster import Amount, ClusterStatus, Health, Outage, SlaveStatus


def amount(state: ReplicaState, cohorts: Collection[Cohort]) -> Amount:
    counts, sizes = state.catalog.counts, state.catalog.sizes
    return Amount(sum(counts[c] for c in cohorts), sum(sizes[c] for c in cohorts))


def kept_cohorts(state: ReplicaState) -> list[Cohort]:
    return [cohort for cohort in state.catalog.counts if cohort.policy != SCRATCH]


async def by_health(state: ReplicaState) -> dict[Health, list[Cohort]]:
    found: dict[Health, list[Cohort]] = {level: [] for level in Health}

    def sort(cohort: Cohort) -> None:
        found[health(cohort, state.registry)].append(cohort)

    await run_in_turns(map(sort, kept_cohorts(state)))
    return found


def left_to_drain(state: ReplicaState, slave: Slave) -> list[Cohort]:
    """The cohorts that keep a drain from ending.

    A slave that is down cannot be trimmed, so for it, it is enough that others have all it had.
    """

    def is_elsewhere(cohort: Cohort) -> bool:
        others = [s for s in state.registry.among(cohort.holders) if s.up and not s.draining]
        is_enough = len(others) >= wanted(cohort.policy, state.registry)
        return is_enough and survives_a_host(others, cohort.policy, state.registry)

    held = (cohort for cohort in state.catalog.cohorts_on(slave.id) if cohort.policy != SCRATCH)
    return [cohort for cohort in held if slave.up or not is_elsewhere(cohort)]


def has_last_corrupt_copy(state: ReplicaState, slave: Slave) -> bool:
    """Whether a damaged copy on it is all that is left of something."""
    cohorts = {e.cohort for e in state.catalog.find_all(list(slave.backlog.corrupt)).values()}
    return any(health(cohort, state.registry) is Health.LOST for cohort in cohorts)


def is_drained(state: ReplicaState, slave: Slave) -> bool:
    if not slave.draining or (slave.up and slave.backlog.awaits_commits):
        return False
    return not left_to_drain(state, slave) and not has_last_corrupt_copy(state, slave)


def slave_statuses(state: ReplicaState) -> list[SlaveStatus]:
    def state_of(slave: Slave) -> str:
        if not slave.up:
            return "revoked" if slave.revoked else "down"
        if slave.draining:
            return "drained" if is_drained(state, slave) else "draining"
        if slave.vitals.fault:
            return "failing"
        return "up" if slave.room else "full"

    counts, sizes = state.catalog.held_counts, state.catalog.held_sizes
    return [
        SlaveStatus(s.info, state_of(s), s.vitals, counts[s.id], sizes[s.id], s.quarantined)
        for s in sorted(state.registry.slaves.values(), key=lambda s: (len(s.name), s.name))
    ]


async def status(state: ReplicaState, other_warnings: Iterable[str] = ()) -> ClusterStatus:
    cohorts = await by_health(state)
    amounts = {level: amount(state, found) for level, found in cohorts.items()}
    deleting = sum(len(slave.backlog.deletions) for slave in state.registry.slaves.values())
    copying = len(state.planner.in_flight)
    warnings = [*other_warnings, *warnings_of(state, cohorts)]
    trash = state.shortage.trash()
    return ClusterStatus(slave_statuses(state), amounts, copying, deleting, warnings, trash)


async def foresee_outage(state: ReplicaState, without: list[str], with_paths: bool) -> Outage:
    absent = {slave for place in without for slave in _slaves_at(state, place)}
    lost: list[Cohort] = []
    single: list[Cohort] = []

    def judge(cohort: Cohort) -> None:
        live = [slave for slave in state.registry.among(cohort.holders) if slave.up]
        left = sum(slave not in absent for slave in live)
        if left == 0:
            lost.append(cohort)
        elif left == 1 and wanted(cohort.policy, state.registry) > 1:
            single.append(cohort)

    await run_in_turns(map(judge, kept_cohorts(state)))
    return Outage(
        sorted(slave.name for slave in absent),
        amount(state, lost),
        amount(state, single),
        sample_paths(state, lost) if with_paths else [],
        sample_paths(state, single) if with_paths else [],
    )


def _slaves_at(state: ReplicaState, place: str) -> list[Slave]:
    slaves = state.registry.slaves.values()
    prefix = f"/{place.strip('/')}/".lower()
    found = [s for s in slaves if f"{s.location}/".lower().startswith(prefix)]
    found += state.registry.called(place) + state.registry.on_host(place)
    if not found:
        racks = ", ".join(sorted({str(slave.location) for slave in slaves})[:20])
        fix = f"name a slave, a host, a site, or one of {racks}"
        if not place.startswith("/"):
            fix = state.registry.suggestion_for(place) or fix
        raise SectorError(errno.ENOENT, f"no slave is at {quoted(place[:80])}: {fix}")
    return found
