"""The state of the cluster as a whole, worked out from cohorts and not from files."""

import errno
from collections.abc import Collection

from sectorfs.errors import SectorError, quoted
from sectorfs.master.replicas.catalog import SCRATCH, Cohort
from sectorfs.master.replicas.core import Core
from sectorfs.master.replicas.files import sample_paths
from sectorfs.master.replicas.pacing import run_in_turns
from sectorfs.master.replicas.placement import health, survives_a_host, wanted
from sectorfs.master.replicas.roster import Slave
from sectorfs.master.replicas.warnings import warnings_of
from sectorfs.protocol.cluster import Amount, Health, Outage, SlaveStatus, Status


def amount(core: Core, cohorts: Collection[Cohort]) -> Amount:
    counts, sizes = core.catalog.counts, core.catalog.sizes
    return Amount(sum(counts[c] for c in cohorts), sum(sizes[c] for c in cohorts))


def kept_cohorts(core: Core) -> list[Cohort]:
    return [cohort for cohort in core.catalog.counts if cohort.policy != SCRATCH]


async def by_health(core: Core) -> dict[Health, list[Cohort]]:
    found: dict[Health, list[Cohort]] = {state: [] for state in Health}

    def sort(cohort: Cohort) -> None:
        found[health(cohort, core.roster)].append(cohort)

    await run_in_turns(map(sort, kept_cohorts(core)))
    return found


def left_to_drain(core: Core, slave: Slave) -> list[Cohort]:
    """A slave that is down cannot be trimmed, so it is enough that others have all it had."""

    def is_elsewhere(cohort: Cohort) -> bool:
        others = [s for s in core.roster.among(cohort.holders) if s.up and not s.draining]
        is_enough = len(others) >= wanted(cohort.policy, core.roster)
        return is_enough and survives_a_host(others, cohort.policy, core.roster)

    held = (cohort for cohort in core.catalog.cohorts_on(slave.id) if cohort.policy != SCRATCH)
    return [cohort for cohort in held if slave.up or not is_elsewhere(cohort)]


def has_last_remains(core: Core, slave: Slave) -> bool:
    """Whether a damaged copy on it is all that is left of something."""
    cohorts = {e.cohort for e in core.catalog.find_all(list(slave.backlog.spoiled)).values()}
    return any(health(cohort, core.roster) is Health.LOST for cohort in cohorts)


def is_drained(core: Core, slave: Slave) -> bool:
    if not slave.draining or (slave.up and slave.backlog.awaits_commits):
        return False
    return not left_to_drain(core, slave) and not has_last_remains(core, slave)


def slave_statuses(core: Core) -> list[SlaveStatus]:
    def state_of(slave: Slave) -> str:
        if not slave.up:
            return "revoked" if slave.revoked else "down"
        if slave.draining:
            return "drained" if is_drained(core, slave) else "draining"
        if slave.vitals.fault:
            return "failing"
        return "up" if slave.room else "full"

    counts, sizes = core.catalog.held_counts, core.catalog.held_sizes
    return [
        SlaveStatus(s.info, state_of(s), s.vitals, counts[s.id], sizes[s.id], s.quarantined)
        for s in sorted(core.roster.slaves.values(), key=lambda s: (len(s.name), s.name))
    ]


async def status(core: Core) -> Status:
    cohorts = await by_health(core)
    amounts = {state: amount(core, found) for state, found in cohorts.items()}
    deleting = sum(len(slave.backlog.doomed) for slave in core.roster.slaves.values())
    copying = len(core.planner.in_flight)
    return Status(slave_statuses(core), amounts, copying, deleting, warnings_of(core, cohorts))


async def foresee_outage(core: Core, without: list[str], with_paths: bool) -> Outage:
    absent = {slave for place in without for slave in _slaves_at(core, place)}
    lost: list[Cohort] = []
    single: list[Cohort] = []

    def judge(cohort: Cohort) -> None:
        live = [slave for slave in core.roster.among(cohort.holders) if slave.up]
        left = sum(slave not in absent for slave in live)
        if left == 0:
            lost.append(cohort)
        elif left == 1 and wanted(cohort.policy, core.roster) > 1:
            single.append(cohort)

    await run_in_turns(map(judge, kept_cohorts(core)))
    return Outage(
        sorted(slave.name for slave in absent),
        amount(core, lost),
        amount(core, single),
        sample_paths(core, lost) if with_paths else [],
        sample_paths(core, single) if with_paths else [],
    )


def _slaves_at(core: Core, place: str) -> list[Slave]:
    slaves = core.roster.slaves.values()
    prefix = f"/{place.strip('/')}/".lower()
    found = [s for s in slaves if s.name == place or f"{s.location}/".lower().startswith(prefix)]
    found += core.roster.on_host(place)
    if not found:
        racks = ", ".join(sorted({str(slave.location) for slave in slaves})[:20])
        raise SectorError(
            errno.ENOENT,
            f"no slave is at {quoted(place[:80])}: name a slave, a host, a site, or one of {racks}",
        )
    return found
