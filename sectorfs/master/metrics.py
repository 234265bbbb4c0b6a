"""What a master tells Prometheus. A standby says only that it is not serving."""

from collections import Counter

from sectorfs.base.metrics import Metric
from sectorfs.master.replicas import overview
from sectorfs.master.roster import RosterService
from sectorfs.master.term import Term
from sectorfs.protocol.services import Roster, ServiceState
from sectorfs.wire.identity import Role

SLAVE_STATES = ("up", "full", "failing", "draining", "drained", "down", "revoked")


def serving(is_serving: bool) -> list[Metric]:
    return [Metric("master_serving", "1 if it answers clients, 0 if it stands by", is_serving)]


async def of_term(term: Term, services: RosterService) -> list[Metric]:
    roster = await services.current()
    of_copies = await _of_copies(term, len(roster.warnings))
    return [*of_copies, *_of_slaves(term), *_of_services(roster), *_of_metadata(term)]


async def _of_copies(term: Term, more_warnings: int) -> list[Metric]:
    state = term.replicas.state
    status = await term.replicas.status()
    extents = {health: amount.extents for health, amount in status.health.items()}
    sizes = {health: amount.size for health, amount in status.health.items()}
    slaves = state.registry.slaves.values()
    return [
        Metric("extents", "Extents in each state of health", extents, ("health",)),
        Metric("data_bytes", "Their size, counting one copy", sizes, ("health",)),
        Metric("trash_files", "Files in the trash", status.trash.files),
        Metric("trash_bytes", "Their size, counting one copy", status.trash.size),
        Metric("copies_in_flight", "Copies being made", status.copying),
        Metric("copies_to_delete", "Copies that wait to be deleted", status.deleting),
        Metric(
            "warnings", "Warnings that `sector status` gives", len(status.warnings) + more_warnings
        ),
        Metric(
            "copies_quarantined",
            "Copies that the database does not know",
            sum(slave.quarantined for slave in slaves),
        ),
    ]


def _of_slaves(term: Term) -> list[Metric]:
    statuses = overview.slave_statuses(term.replicas.state)
    states = Counter(dict.fromkeys(SLAVE_STATES, 0))
    states.update(status.state for status in statuses)
    connected = {
        (status.info.name, status.info.location): status.state not in ("down", "revoked")
        for status in statuses
    }
    total, free = term.replicas.space()
    return [
        Metric("slaves", "Slaves in each state", states, ("state",)),
        Metric("slave_connected", "1 if the master hears it", connected, ("slave", "location")),
        Metric("capacity_bytes", "The cluster's size, as df shows it", total),
        Metric("free_bytes", "What is free of that", free),
    ]


def _of_services(roster: Roster) -> list[Metric]:
    masters = Counter[str]({state: 0 for state in ServiceState if state != ServiceState.RUNNING})
    masters.update(one.state for one in roster.services if one.role is Role.MASTER)
    running = {(one.role, one.name, one.version): 1 for one in roster.services if one.version}
    return [
        Metric("masters", "Masters in each state", masters, ("state",)),
        Metric("service_info", "1 for each running service", running, ("role", "name", "version")),
    ]


def _of_metadata(term: Term) -> list[Metric]:
    store = term.store
    lag = store.committed - store.backup_position
    return [
        Metric("inodes", "Files, folders and links", term.tree.count),
        Metric("sessions", "Mounts and other clients", len(term.sessions.by_id)),
        Metric("evictions_total", "Clients that admins have evicted", term.clients.evictions),
        Metric("metadata_commits_total", "Commits to the database", store.committed),
        Metric("backup_lag_commits", "Commits that the slaves' backup lacks", lag),
    ]
