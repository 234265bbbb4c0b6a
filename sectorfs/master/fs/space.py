"""A session's requests about where bytes go. `replicas` decides the answers."""

from dataclasses import dataclass

from sectorfs.master.fs.access import Access
from sectorfs.master.fs.quotas.uncommitted import UncommittedLimit
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas.service import Replicas
from sectorfs.master.sessions.session import SessionState
from sectorfs.master.sessions.sessions import USER_ROLES
from sectorfs.protocol.extents import CloseGrant, Grant, OpenGrant, Place, Placement, RenewGrant
from sectorfs.protocol.namespace import GetSpace, Space
from sectorfs.wire.identity import Role
from sectorfs.wire.tls import require_role


@dataclass
class SpaceRequests:
    """Checks who asks for a grant, a placement or the free space, and passes that on."""

    tree: Tree
    access: Access
    replicas: Replicas
    uncommitted: UncommittedLimit

    def open_grant(self, request: OpenGrant, session: SessionState) -> Grant:
        require_role(session.peer, *USER_ROLES)
        grant = self.replicas.open_grant(session.id)
        if request.job_owner is not None and session.peer.role is Role.SPHERED:
            self.uncommitted.note_job_grant(grant.id, request.job_owner)
        return grant

    def renew_grant(self, request: RenewGrant, session: SessionState) -> Grant:
        return self.replicas.renew_grant(session.id, request.id)

    def close_grant(self, request: CloseGrant, session: SessionState) -> None:
        self.replicas.close_grant(session.id, request.id)

    def place(self, request: Place, session: SessionState) -> Placement:
        inode = self.access.user(session, request.caller).reach(request.ino)
        host = session.peer.host
        return self.replicas.place(inode.ino, host, request.near, request.replication, request.name)

    def get_space(self, request: GetSpace, session: SessionState) -> Space:
        return Space(*self.replicas.space(), self.tree.count)
