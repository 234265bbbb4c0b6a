"""What an admin should act on, besides the health of the data."""

from collections.abc import Iterator, Mapping

from sectorfs.base.sizes import counted, format_size
from sectorfs.master.replicas.catalog import Cohort, ReplicaPolicy
from sectorfs.master.replicas.placement import durable_count, survives_a_host, wanted
from sectorfs.master.replicas.registry import hosts_of
from sectorfs.master.replicas.state import ReplicaState
from sectorfs.master.replicas.topology import UNLISTED
from sectorfs.protocol.cluster import Health
from sectorfs.protocol.namespace import ROOT_INO

Cohorts = Mapping[Health, list[Cohort]]


def warnings_of(state: ReplicaState, cohorts: Cohorts) -> list[str]:
    warnings = list(state.store.warnings.values())
    if state.store.backup_is_late:
        warnings.append(
            "the metadata's backup on the slaves is late: a restore would lack the latest "
            "changes, and deletions wait. The master's log says why"
        )
    quarantined = sum(slave.quarantined for slave in state.registry.slaves.values())
    warnings += [*_of_slaves(state), *_of_hosts(state, cohorts), *_of_policies(state, cohorts)]
    return warnings + quarantine_notices(state, quarantined)


def quarantine_notices(state: ReplicaState, copies: int) -> list[str]:
    notices = []
    if state.grants.is_behind:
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


def _of_slaves(state: ReplicaState) -> Iterator[str]:
    slaves = state.registry.slaves.values()
    if down := [state.registry.exact_name(slave) for slave in slaves if not slave.up]:
        yield f"not connected: {', '.join(down)}. Start each, or `sector forget` it if it is gone"
    for slave in slaves:
        if slave.vitals.fault:
            yield f"{state.registry.exact_name(slave)} takes no writes: {slave.vitals.fault}"
    needed, able = (
        durable_count(state.policies.of(ROOT_INO), state.registry),
        len(state.registry.writable),
    )
    if able < needed:
        yield f"writes fail: each needs {needed} of the slaves, and {able} can take one"
    unlisted = [slave.host_name for slave in slaves if slave.location == UNLISTED]
    if 0 < len(unlisted) < len(slaves):
        yield f"the topology file does not place {', '.join(dict.fromkeys(unlisted))}"


def _of_hosts(state: ReplicaState, cohorts: Cohorts) -> Iterator[str]:
    registry = state.registry
    hosts = hosts_of(registry.slaves.values())
    if len(hosts) == 1:
        if len(registry.slaves) > 1 and not registry.size.one_host_accepted:
            yield (
                f"all slaves are on the host {min(hosts)}, so losing it loses every copy. Add a "
                "slave on another host, or accept a single host with `sector shrink`"
            )
        return
    stuck = 0
    for cohort in (*cohorts[Health.MISPLACED], *cohorts[Health.UNDER_REPLICATED]):
        live = [slave for slave in registry.among(cohort.holders) if slave.up]
        if not survives_a_host([*live, *registry.writable], cohort.policy, registry):
            stuck += state.catalog.sizes[cohort]
    if stuck:
        yield f"{format_size(stuck)} has all its copies on one host, and no other can take one"


def _of_policies(state: ReplicaState, cohorts: Cohorts) -> Iterator[str]:
    slaves = state.registry.slaves.values()
    asked = {c.policy for c in (*cohorts[Health.MISPLACED], *cohorts[Health.UNDER_REPLICATED])}
    if (most := max((policy.replication for policy in asked), default=0)) > len(slaves):
        yield f"some files want {most} copies, and only {len(slaves)} slaves have joined"
    defaults = [
        policy for policy in (*asked, state.policies.of(ROOT_INO)) if not policy.replication
    ]
    if (
        slaves
        and defaults
        and (usual := wanted(ReplicaPolicy(), state.registry)) > len(slaves) >= most
    ):
        yield (
            f"files want {usual} copies, and the cluster is down to {counted(len(slaves), 'slave')}"
            ". Add slaves, or accept fewer copies with `sector shrink`"
        )
    empty = {site for policy in asked for site in policy.sites} - {s.location.site for s in slaves}
    yield from (f"some files want a copy in {site}, which has no slave" for site in sorted(empty))
    if state.policies.is_walking():
        yield "a change of replication or sites is still being applied: files may lack copies"
