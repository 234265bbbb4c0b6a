"""What an admin should act on, besides the health of the data."""

from collections.abc import Iterator, Mapping

from sectorfs.base.sizes import counted, format_size
from sectorfs.master.replicas.catalog import Cohort, Policy
from sectorfs.master.replicas.core import Core
from sectorfs.master.replicas.placement import durable_count, survives_a_host, wanted
from sectorfs.master.replicas.roster import hosts_of
from sectorfs.master.replicas.topology import UNLISTED
from sectorfs.protocol.cluster import Health
from sectorfs.protocol.namespace import ROOT_INO

Cohorts = Mapping[Health, list[Cohort]]


def warnings_of(core: Core, cohorts: Cohorts) -> list[str]:
    warnings = [warning for source in core.warning_sources for warning in source()]
    if core.store.backup_is_late:
        warnings.append(
            "the metadata's backup on the slaves is late: a restore would lack the latest "
            "changes, and deletions wait. The master's log says why"
        )
    quarantined = sum(slave.quarantined for slave in core.roster.slaves.values())
    warnings += [*_of_slaves(core), *_of_hosts(core, cohorts), *_of_policies(core, cohorts)]
    return warnings + quarantine_notices(core, quarantined)


def quarantine_notices(core: Core, copies: int) -> list[str]:
    notices = []
    if core.grants.is_behind:
        notices.append(
            "the master's database is behind the slaves: it is new, restored or an old copy. Data "
            "from before keeps its space, even if removed, until `sector fsck --purge`"
        )
    if copies:
        notices.append(
            f"{copies} copies are in quarantine, as the master's database does not know them. "
            "If it is the right database, `sector fsck --purge` deletes them. If not, stop the "
            "master, move the database away, and run `sector restore`"
        )
    return notices


def _of_slaves(core: Core) -> Iterator[str]:
    slaves = core.roster.slaves.values()
    if down := [slave.name for slave in slaves if not slave.up]:
        yield f"not connected: {', '.join(down)}. Start each, or `sector forget` it if it is gone"
    yield from (f"{s.name} takes no writes: {s.vitals.fault}" for s in slaves if s.vitals.fault)
    needed, able = durable_count(core.policies.of(ROOT_INO), core.roster), len(core.roster.writable)
    if able < needed:
        yield f"writes fail: each needs {needed} of the slaves, and {able} can take one"
    unlisted = [slave.name for slave in slaves if slave.location == UNLISTED]
    if 0 < len(unlisted) < len(slaves):
        yield f"the topology file does not place {', '.join(unlisted)}"


def _of_hosts(core: Core, cohorts: Cohorts) -> Iterator[str]:
    roster = core.roster
    hosts = hosts_of(roster.slaves.values())
    if len(hosts) == 1:
        if len(roster.slaves) > 1 and not roster.size.one_host_accepted:
            yield (
                f"all slaves are on the host {min(hosts)}, so losing it loses every copy. Add a "
                "slave on another host, or accept a single host with `sector shrink`"
            )
        return
    stuck = 0
    for cohort in (*cohorts[Health.MISPLACED], *cohorts[Health.UNDER_REPLICATED]):
        live = [slave for slave in roster.among(cohort.holders) if slave.up]
        if not survives_a_host([*live, *roster.writable], cohort.policy, roster):
            stuck += core.catalog.sizes[cohort]
    if stuck:
        yield f"{format_size(stuck)} has all its copies on one host, and no other can take one"


def _of_policies(core: Core, cohorts: Cohorts) -> Iterator[str]:
    slaves = core.roster.slaves.values()
    asked = {c.policy for c in (*cohorts[Health.MISPLACED], *cohorts[Health.UNDER_REPLICATED])}
    if (most := max((policy.replication for policy in asked), default=0)) > len(slaves):
        yield f"some files want {most} copies, and only {len(slaves)} slaves have joined"
    defaults = [policy for policy in (*asked, core.policies.of(ROOT_INO)) if not policy.replication]
    if slaves and defaults and (usual := wanted(Policy(), core.roster)) > len(slaves) >= most:
        yield (
            f"files want {usual} copies, and the cluster is down to {counted(len(slaves), 'slave')}"
            ". Add slaves, or accept fewer copies with `sector shrink`"
        )
    empty = {site for policy in asked for site in policy.sites} - {s.location.site for s in slaves}
    yield from (f"some files want a copy in {site}, which has no slave" for site in sorted(empty))
    if core.policies.is_walking():
        yield "a change of replication or sites is still being applied: files may lack copies"
