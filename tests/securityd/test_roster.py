"""What `sector status` learns of services and certificates, and the warnings that follow."""

from types import SimpleNamespace
from unittest import mock

from sectorfs.auth.certificates import DAY
from sectorfs.auth.credentials import LINEAGE_BITS
from sectorfs.master.roster import MOST_NAMED, roster_warnings
from sectorfs.protocol.security import Member
from sectorfs.securityd.roster import RosterKeeper
from sectorfs.wire.identity import Peer, Role

NOW = 1_700_000_000


class Members:
    def __init__(self):
        self.keeper = RosterKeeper("head")
        self.state = SimpleNamespace(members={})

    def add(self, role, name, *versions, days=100, revoked=False):
        """Returns a connection for each version."""
        lineage = len(self.state.members) + 1
        self.state.members[lineage] = Member(role, name, lineage, int(NOW + days * DAY), revoked)
        connections = [mock.Mock(peer=Peer(role, name, lineage << LINEAGE_BITS)) for _ in versions]
        for connection, version in zip(connections, versions, strict=True):
            self.keeper.note_version(connection, version)
        return connections

    def shown(self):
        roster = self.keeper.roster(self.state, {}, NOW)
        services = [(one.name, one.state, one.version) for one in roster.services]
        return services, list(roster_warnings(roster, NOW))


def test_a_master_that_could_not_take_over_is_a_warning():
    members = Members()
    members.add(Role.MASTER, "retired", revoked=True)
    [connection] = members.add(Role.MASTER, "second", "1.0")
    services, [warning] = members.shown()
    assert services == [("second", "not ready", "1.0")] and "could not take over" in warning
    members.keeper.note_standby(connection)
    assert members.shown() == ([("second", "standby", "1.0")], [])
    members.keeper.forget(connection)
    services, [warning] = members.shown()
    assert services == [("second", "down", "")]
    assert "sector cert revoke second --role master" in warning


def test_services_of_different_versions_are_a_warning_and_mounts_are_not():
    members = Members()
    members.add(Role.HOST, "laptop", "0.9")
    members.add(Role.SPE, "node1")
    members.add(Role.SLAVE, "node1", "1.0", "1.0")
    assert members.shown() == ([("node1", "running", "1.0"), ("node1", "down", "")], [])
    members.add(Role.SLAVE, "node2", "1.0", "1.1", "1\nWarning: fake")
    [warning] = members.shown()[1]
    assert "different versions: 1.0, 1.1, unknown." in warning


def test_certificates_that_end_within_two_weeks_are_warnings_with_the_soonest_first():
    members = Members()
    for name, days in (("fresh", 14.1), ("soon", 13.9), ("today", 0.5), ("past", -1)):
        members.add(Role.HOST, name, days=days)
    members.add(Role.HOST, "revoked", days=1, revoked=True)
    assert [warning.partition(".")[0] for warning in members.shown()[1]] == [
        "the certificate of the host past has expired",
        "the certificate of the host today expires in less than a day",
        "the certificate of the host soon expires in 13 days",
    ]
    for number in range(100):
        members.add(Role.HOST, f"node{number}", days=2)
    warnings = members.shown()[1]
    assert len(warnings) == MOST_NAMED + 1 and warnings[-1].startswith("95 more")
