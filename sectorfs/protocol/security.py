"""The security server's requests: logging in, joining, administration, and the master's policy."""

import enum

from sectorfs.wire.identity import Role
from sectorfs.wire.messages import Message, Request, Row

MAX_AUDIT_PAGE = 500
MAX_AUDIT_TEXT = 1000


class Account(Message, frozen=True):
    """A user who logs in with a password, and that user's rights."""

    name: str
    uid: int
    gid: int
    groups: tuple[int, ...] = ()
    read: tuple[str, ...] = ("/",)  # folders; modes still apply inside them
    write: tuple[str, ...] = ("/",)  # these may be read too
    jobs: bool = True
    addresses: tuple[str, ...] = ()  # ranges that it may log in from; none means any
    lineage: int = 0  # that its certificates must have; a new one ends every login


class Member(Message, frozen=True):
    """A service or host that was given a certificate."""

    role: Role
    name: str
    lineage: int  # shared by the certificate and all its renewals
    expires: int
    revoked: bool = False


class Policy(Message, frozen=True):
    """All that a master needs to decide without the security server."""

    version: int
    cluster: str
    accounts: list[Account]
    barred_uids: list[int]  # of removed accounts
    accounts_required: bool  # users of trusted hosts need an account too
    slave_ranges: list[str]  # none means any
    revoked: list[int]  # lineages
    key_generation: int  # grows when a slave is revoked
    recovery_public_key: bytes
    sealed_state: bytes  # from which `ca.rebuild_state` makes the server's data folder
    revoked_slaves: list[str] = []  # the names that have not joined again
    revoked_masters: list[int] = []  # those of `revoked` that were masters
    named_gids: list[int] = []  # of the groups that the cluster manages


class WatchPolicy(Request[Policy | None], frozen=True):
    """Says that `version` is in force. Answers with another, or after some seconds with None."""

    version: int = -1
    stored: int = -1  # the version in the master's database


class Revoked(Message, frozen=True):
    """The lineages of the revoked certificates, as of one version of the policy."""

    version: int
    lineages: list[int]
    masters: list[int] = []  # those of them that were masters


class WatchRevoked(Request[Revoked], frozen=True):
    """To the master or the security server.

    Answers once the policy differs from `version`, or after some seconds.
    """

    version: int = -1
    release: str = ""  # the caller's version of Sector, which `sector status` shows


class Event(enum.StrEnum):
    LOGIN = "login"
    REFUSAL = "refusal"
    CHANGE = "change"
    JOB = "job"


class AuditEntry(Row, frozen=True):
    time: float
    event: Event
    who: str
    what: str


class ReportAudit(Request[None], frozen=True):
    entries: list[AuditEntry]


class AuditPage(Message, frozen=True):
    entries: list[AuditEntry]  # the newest first
    before: int | None = None  # asks for the next page


class ReadAudit(Request[AuditPage], frozen=True):
    limit: int
    event: Event | None = None
    containing: str = ""
    before: int | None = None


class GetCa(Request[bytes], frozen=True):
    """The CA's certificate, for a newcomer to check against a fingerprint."""


class Issued(Message, frozen=True):
    """A new certificate."""

    role: Role
    name: str
    certificate: bytes
    renew_after: int


class Enrolled(Message, frozen=True):
    """What a newcomer gets for a password or a token."""

    masters: list[str]
    certificates: list[Issued]  # in the order of the request's keys
    revoked_masters: list[int] = []  # lineages


class Login(Request[Enrolled], frozen=True):
    name: str
    password: str
    public_key: bytes


class Join(Request[Enrolled], frozen=True):
    secret: bytes
    public_keys: list[bytes]  # one for each role that the token stands for


class Renew(Request[Issued], frozen=True):
    public_key: bytes


class Applied(Message, frozen=True):
    """The answer to a change, which is stored by then."""

    in_force: bool  # a master has confirmed it; otherwise it applies when one next connects


class ChangePassword(Request[Applied], frozen=True):
    """Ends the account's logins, so it is sent without a certificate."""

    name: str
    old: str
    new: str


class AddAccount(Request[Applied], frozen=True):
    account: Account
    password: str


class ChangeAccount(Request[Applied], frozen=True):
    """None leaves a field as it is."""

    name: str
    gid: int | None = None
    groups: tuple[int, ...] | None = None
    read: tuple[str, ...] | None = None
    write: tuple[str, ...] | None = None
    jobs: bool | None = None
    addresses: tuple[str, ...] | None = None
    password: str | None = None
    end_logins: bool = False  # a new password ends them too


class RemoveAccount(Request[Applied], frozen=True):
    name: str


class ChangeRules(Request[Applied], frozen=True):
    accounts_required: bool | None = None
    slave_ranges: list[str] | None = None
    unbar_uid: int | None = None


class MakeToken(Request[bytes], frozen=True):
    """Answers with the secret of a Join."""

    role: Role
    name: str
    seconds: int


class Revoke(Request[Applied], frozen=True):
    """Revokes the certificates and unused tokens of that name, in one role or in all."""

    name: str
    role: Role | None = None


class Overview(Message, frozen=True):
    """The accounts, rules and members, for an admin."""

    accounts: list[Account]
    barred_uids: list[int]
    accounts_required: bool
    slave_ranges: list[str]
    members: list[Member]


class GetOverview(Request[Overview], frozen=True):
    pass
