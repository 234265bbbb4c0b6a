"""`sector cert`, `allow-slaves` and `audit`: which hosts are trusted, and what has happened."""

import contextlib
import time
from datetime import datetime
from pathlib import Path

import click
import msgspec

from sectorfs.auth.credentials import fingerprint, read_ca
from sectorfs.cli.common import config_option, json_option, load_client_config, table
from sectorfs.cli.security import apply, ask_security
from sectorfs.errors import SectorError
from sectorfs.protocol import security as protocol
from sectorfs.protocol.security import AuditEntry, Event, Member
from sectorfs.wire.identity import Role
from sectorfs.wire.tls import Credentials

MEMBER_ROLE = click.Choice(
    [role.value for role in Role if role not in (Role.ACCOUNT, Role.ANONYMOUS)], False
)


def _local_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")


def _standing(member: Member) -> str:
    if member.revoked:
        return "revoked"
    return "expired" if member.expires < time.time() else "valid"


@click.group()
def cert() -> None:
    """List, revoke and issue the certificates of services and hosts."""


@cert.command("list")
@json_option
@config_option
def list_certificates(as_json: bool, config: Path | None) -> None:
    """Show the certificates.

    \b
    sector cert list --json
    """
    members = ask_security(config, protocol.GetOverview()).members
    columns = ("role", "name", "state", "expires")
    rows = sorted((one.role, one.name, _standing(one), _local_time(one.expires)) for one in members)
    if as_json:
        click.echo(msgspec.json.encode([dict(zip(columns, row, strict=True)) for row in rows]))
    else:
        click.echo(table([tuple(map(str.upper, columns)), *rows]))


@cert.command()
@click.argument("name")
@click.option("--role", type=MEMBER_ROLE, help="Default: every role that has this name.")
@config_option
def revoke(name: str, role: str | None, config: Path | None) -> None:
    """Revoke a host's certificates and unused tokens, at once.

    A slave's data stops counting and is copied again from the others. To retire a slave that you
    still trust, run `sector drain` first.

    \b
    sector cert revoke node2
    """
    from sectorfs.auth.revoked_masters import RevokedMasters

    apply(config, protocol.Revoke(name, Role(role) if role else None), f"Revoked {name}.")
    # This host's next command must know, even if the security server is down by then.
    with contextlib.suppress(SectorError):  # it may have revoked itself
        masters = ask_security(config, protocol.WatchRevoked()).masters
        RevokedMasters(Credentials(load_client_config(config).credentials)).add(masters)


@cert.command()
@click.argument("role", type=MEMBER_ROLE)
@click.argument("name")
@click.argument("folder", type=click.Path(path_type=Path, file_okay=False))
@click.option(
    "--data",
    type=click.Path(path_type=Path, file_okay=False),
    default="/var/lib/sector/security",
    show_default=True,
    help="The security server's data folder.",
)
def issue(role: str, name: str, folder: Path, data: Path) -> None:
    """On the security server's host, write credentials into FOLDER without a token.

    This is the way back in when the admin's certificate has expired, or the master's on this
    host. Any other host whose certificate has expired joins again, with `sector token`.

    \b
    sudo sector cert issue admin head /var/lib/sector/credentials/admin
    sudo sector cert issue master head /var/lib/sector/credentials/master
    """
    import os

    from sectorfs.securityd.audit import AuditLog
    from sectorfs.securityd.ca import reissue_credentials

    reissue_credentials(data, Role(role), name, folder)
    with contextlib.closing(AuditLog(data)) as log:
        who = f"uid {os.getuid()} on the security server's host"
        log.record(Event.CHANGE, who, f"issued a certificate to the {role} {name}")
    click.echo(f"Wrote the credentials of the {role} {name} to {folder}")


@cert.command("fingerprint")
@config_option
def show_fingerprint(config: Path | None) -> None:
    """Print the CA's fingerprint, which a first `sector login` needs.

    \b
    sector cert fingerprint
    """
    click.echo(fingerprint(read_ca(load_client_config(config).credentials)))


@click.command("allow-slaves")
@click.argument("ranges", nargs=-1)
@json_option
@config_option
def allow_slaves(ranges: tuple[str, ...], as_json: bool, config: Path | None) -> None:
    """Show or replace the address ranges that slaves and SPE hosts may connect from.

    \b
    sector allow-slaves 10.1.0.0/16 10.2.0.0/16
    sector allow-slaves any
    """
    if not ranges:
        allowed = ask_security(config, protocol.GetOverview()).slave_ranges
        click.echo(msgspec.json.encode(allowed) if as_json else "\n".join(allowed) or "any")
        return
    if as_json:
        raise click.UsageError("--json is for showing the ranges: give none with it")
    request = protocol.ChangeRules(slave_ranges=[] if ranges == ("any",) else list(ranges))
    apply(config, request, f"Slaves may connect from: {' '.join(ranges)}")


@click.command()
@click.argument("text", default="")
@click.option(
    "--event", type=click.Choice([event.value for event in Event], False), help="Only this kind."
)
@click.option(
    "--last", "-n", type=click.IntRange(1), default=100, show_default=True, help="How many."
)
@json_option
@config_option
def audit(text: str, event: str | None, last: int, as_json: bool, config: Path | None) -> None:
    """Show the latest logins, refusals, admin changes and jobs, or those that contain TEXT.

    \b
    sector audit --event refusal ana
    """
    entries: list[AuditEntry] = []
    before = None
    while len(entries) < last:
        request = protocol.ReadAudit(
            last - len(entries), Event(event) if event else None, text, before
        )
        page = ask_security(config, request)
        entries += page.entries
        if (before := page.before) is None:
            break
    for entry in reversed(entries):
        if as_json:
            click.echo(msgspec.json.encode(msgspec.structs.asdict(entry)))
        else:
            click.echo(f"{_local_time(entry.time)} {entry.event:7} {entry.who}: {entry.what}")
