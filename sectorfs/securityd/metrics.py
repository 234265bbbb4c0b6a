"""What the security server tells Prometheus."""

from collections import Counter

from sectorfs.base.metrics import Metric
from sectorfs.securityd.state import StateFile


async def of_state(file: StateFile) -> list[Metric]:
    state = file.read()
    members = [member for member in state.members.values() if not member.revoked]
    by_age = sorted(members, key=lambda member: member.expires)
    return [
        Metric("accounts", "Accounts", len(state.accounts)),
        Metric(
            "members",
            "Services and hosts whose certificates are not revoked",
            Counter(member.role for member in members),
            ("role",),
        ),
        Metric(
            "member_expiry_timestamp_seconds",
            "When the latest certificate of each ends",
            {(member.role, member.name): member.expires for member in by_age},
            ("role", "name"),
        ),
    ]
