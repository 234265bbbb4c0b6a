"""Taking a slave out of the cluster without giving up any data."""

import errno

from sectorfs.base.sizes import counted, format_size
from sectorfs.errors import SectorError
from sectorfs.master.replicas.catalog import SCRATCH, Cohort
from sectorfs.master.replicas.overview import (
    amount,
    has_last_corrupt_copy,
    is_drained,
    left_to_drain,
)
from sectorfs.master.replicas.placement import survives_a_host, wanted
from sectorfs.master.replicas.registry import Slave, hosts_of
from sectorfs.master.replicas.state import ReplicaState
from sectorfs.protocol.cluster import AdminProgress
from sectorfs.protocol.disks import FIRST_DISK


def joint_progress(state: ReplicaState, slaves: list[Slave]) -> AdminProgress:
    each = [drain_progress(state, slave) for slave in slaves]
    problems = [problem for progress in each for problem in progress.problems]
    finished = bool(problems) or all(progress.finished for progress in each)
    hosts = hosts_of(slaves)
    staying = [s for s in state.registry.slaves.values() if s.domain in hosts and not s.draining]
    notes = []
    for host in sorted(hosts_of(staying)):
        names = sorted(state.registry.exact_name(each) for each in staying if each.domain == host)
        verb = "stay" if len(names) > 1 else "stays"
        notes.append(f"{', '.join(names)} on the same host, {host}, {verb} in use")
    return AdminProgress(0, sum(progress.total for progress in each), finished, problems, notes)


def drain_progress(state: ReplicaState, slave: Slave) -> AdminProgress:
    if not slave.draining:
        return AdminProgress(0, 0, True, [f"{slave.name} is not being drained"])
    left = left_to_drain(state, slave)
    obstacle = _obstacle(state, slave, left) if left else ""
    if has_last_corrupt_copy(state, slave):
        obstacle = (
            "it has the only copy of some data, which is damaged. Save what can be read of the "
            "files in .cluster/lost, and remove them"
        )
    problems = [f"{slave.name} cannot be emptied: {obstacle}"] if obstacle else []
    finished = bool(obstacle) or is_drained(state, slave)
    return AdminProgress(0, amount(state, left).size, finished, problems)


def check_forgettable(state: ReplicaState, slave: Slave) -> None:
    name, host = state.registry.exact_name(slave), slave.host_name
    if slave.up and not is_drained(state, slave):
        refusal = f"{name} is in use: run `sector drain {name} --wait` first"
        if name != host:
            refusal += f". {host} means all of its disks, and {host}:{FIRST_DISK} only the first"
        raise SectorError(errno.EBUSY, refusal)
    last = [cohort for cohort in state.catalog.cohorts_on(slave.id) if _is_stranded(state, cohort)]
    if last:
        raise SectorError(
            errno.EBUSY,
            f"{name} has {format_size(amount(state, last).size)} of which no other live "
            "slave has a copy: bring it back, or give that data up with --force",
        )


def _is_stranded(state: ReplicaState, cohort: Cohort) -> bool:
    return cohort.policy != SCRATCH and not any(s.up for s in state.registry.among(cohort.holders))


def _obstacle(state: ReplicaState, slave: Slave, left: list[Cohort]) -> str:
    others = [s for s in state.registry.slaves.values() if not s.draining and not s.gone]
    most = max(wanted(cohort.policy, state.registry) for cohort in left)
    if most > len(others):
        return (
            f"its data wants {most} copies, and {counted(len(others), 'slave')} would be left. "
            "Add a slave, lower user.sector.replication, or accept a smaller cluster with "
            "`sector shrink`"
        )
    for cohort in left:
        able = [s for s in others if s.id in cohort.holders or s.writable or not s.up]
        if able and not survives_a_host(able, cohort.policy, state.registry):
            return (
                f"all copies of some data would be on the host {able[0].domain}. Add a slave or "
                "make room on another host, or accept a single host with `sector shrink`"
            )
    site = slave.location.site
    is_last_in_site = all(other.location.site != site for other in others)
    if is_last_in_site and any(site in cohort.policy.sites for cohort in left):
        return f"files want a copy in {site}. Add a slave there, or change user.sector.sites"
    if slave.gone and any(_is_stranded(state, cohort) for cohort in left):
        return "it is down, and has the only copy of some data. Start it"
    if state.planner.is_idle and all(other.up for other in others):
        for cohort in left:
            lacking = [s for s in others if s.id not in cohort.holders]
            is_short = len(others) - len(lacking) < wanted(cohort.policy, state.registry)
            room = sum(other.room for other in lacking if other.willing)
            if is_short and room < state.catalog.sizes[cohort]:
                return "the other slaves have no room for its data. Delete files, or add a slave"
    return ""
