"""Making a cluster, and issuing credentials on the host that has the security server's data."""

import time
from pathlib import Path

from sectorfs.auth.certificates import Issuer, new_key
from sectorfs.auth.credentials import read_identity, save_credentials
from sectorfs.auth.recovery import RecoveryKey
from sectorfs.errors import SectorError
from sectorfs.securityd import members
from sectorfs.securityd.state import FORMAT, SecurityState, StateFile, decode_state
from sectorfs.wire.identity import Role


def create_cluster(data: Path) -> str | None:
    """Returns the recovery key, which is stored nowhere; or None if `data` holds a cluster."""
    file = StateFile(data)
    if file.path.exists():
        return None
    key = RecoveryKey.generate()
    ca = Issuer(key.cluster, key.ca_key).own_certificate(time.time())
    file.create(SecurityState(FORMAT, key.cluster, key.ca_key, ca, key.public_key))
    return key.text()


def rebuild_state(key: RecoveryKey, sealed_state: bytes, data: Path) -> None:
    """Makes the security server's data folder again, from a policy's `sealed_state`."""
    StateFile(data).create(decode_state(key.unseal(sealed_state), "the backup"))


def issue_credentials(data: Path, role: Role, name: str, folder: Path) -> None:
    """Fills `folder`, unless what it holds is fresh. It never undoes a revocation."""
    file, now = StateFile(data), time.time()
    state = file.read()
    known = [one for one in state.members.values() if (one.role, one.name) == (role, name)]
    try:
        held = read_identity(folder)
    except SectorError:
        held = None
    if held and (held.cluster, held.role, held.name) == (state.cluster, role, name):
        all_revoked = all(member.revoked for member in known)  # or dropped long after that
        if now < held.renew_after or all_revoked:
            return
    reissue_credentials(data, role, name, folder)


def reissue_credentials(data: Path, role: Role, name: str, folder: Path) -> None:
    private_key, public_key = new_key()
    with StateFile(data).change() as state:
        member = members.find_member(state, role, name)
        lineage = member.lineage if member else members.new_lineage()
        issued = members.certify(state, role, name, lineage, public_key, time.time())
    save_credentials(folder, state.ca, private_key, issued)
