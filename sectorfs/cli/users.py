"""`sector user`: the accounts of a cluster."""

import os
import pwd
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import click
import msgspec

from sectorfs.auth.credentials import fingerprint, read_ca
from sectorfs.cli.common import config_option, json_option, load_client_config, table
from sectorfs.cli.groups import group_numbers
from sectorfs.cli.quotas import quota_options, set_quota, usage
from sectorfs.cli.security import (
    Command,
    apply,
    ask_security,
    read_secret,
    secret_option,
    security_address,
)
from sectorfs.protocol import security as protocol


@click.group()
def user() -> None:
    """Add, change and remove accounts, and give users quotas.

    An account's folders and its right to run jobs also bind users with its uid on trusted hosts.
    Changes apply at once, to live sessions too.
    """


user.add_command(usage)


def account_options(command: Command) -> Command:
    options = [
        click.option("--gid", metavar="GROUP", help="The primary group's number or name."),
        click.option("--groups", metavar="A,B", help="Further groups; '' for none."),
        click.option(
            "--read", multiple=True, metavar="FOLDER", help="A folder that it may read, or 'none'."
        ),
        click.option(
            "--write",
            multiple=True,
            metavar="FOLDER",
            help="A folder that it may read and write, or 'none'. An account that has "
            "folders gets no others; modes still apply inside them.",
        ),
        click.option("--jobs/--no-jobs", default=None, help="The right to run jobs."),
        click.option(
            "--from",
            "addresses",
            multiple=True,
            metavar="RANGE",
            help="An address or range that it may log in from, or 'any'.",
        ),
        config_option,
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _fields(
    config: Path | None,
    gid: str | None,
    groups: str | None,
    read: Sequence[str],
    write: Sequence[str],
    jobs: bool | None,
    addresses: Sequence[str],
) -> dict[str, Any]:
    """The fields of an account that the options name."""
    fields: dict[str, Any] = {}
    if gid is not None:
        (fields["gid"],) = group_numbers(config, [gid])
    if groups is not None:
        fields["groups"] = group_numbers(config, groups.replace(",", " ").split())
    for right, folders in (("read", read), ("write", write)):
        if list(folders) == ["none"]:
            fields[right] = ()
        elif folders:
            mount = load_client_config(config).mount
            fields[right] = tuple(_from_root(folder, mount) for folder in folders)
    if jobs is not None:
        fields["jobs"] = jobs
    if addresses:
        fields["addresses"] = () if list(addresses) == ["any"] else tuple(addresses)
    return fields


def _restricting(fields: dict[str, Any]) -> dict[str, Any]:
    """For an account that has the whole tree, which its first folders must take away."""
    if fields.get("read") or fields.get("write"):
        return {"read": (), "write": (), **fields}
    return fields


def _from_root(folder: str, mount: Path | None) -> str:
    """A path is as seen through the mount, or from the cluster's root."""
    path = PurePosixPath(folder)
    if not path.is_absolute():  # neither "." nor an unset variable may come to mean everything
        raise click.UsageError(f"{folder!r} is not a whole path: write such as /projects/sky")
    if mount and path.is_relative_to(mount):
        path = path.relative_to(mount)
    return str("/" / path)


def _local_user(name: str) -> dict[str, Any]:
    try:
        entry = pwd.getpwnam(name)
    except KeyError:
        raise click.UsageError(f"this host has no user {name!r}: give --uid") from None
    groups = set(os.getgrouplist(name, entry.pw_gid)) - {0, entry.pw_gid}
    return {"uid": entry.pw_uid, "gid": entry.pw_gid, "groups": tuple(sorted(groups))}


@user.command()
@click.argument("name")
@click.option("--uid", type=int, help="Default: that of this host's user NAME, with its groups.")
@secret_option("password")
@quota_options
@account_options
def add(
    name: str,
    uid: int | None,
    password_file: Path | None,
    quota: int | None,
    file_quota: int | None,
    **options: Any,
) -> None:
    """Add an account. By default only modes restrict it, and it may run jobs.

    \b
    sector user add ana --uid 2001 --write /home/ana --read /data --from 10.1.0.0/16
    """
    ids = _local_user(name) if uid is None else {"uid": uid, "gid": uid}
    account = protocol.Account(name, **ids | _restricting(_fields(**options)))
    config = load_client_config(options["config"])
    pin = fingerprint(read_ca(config.credentials))
    apply(
        options["config"],
        protocol.AddAccount(account, read_secret("Password", password_file, new=True)),
        f"Added {name}, who can now log in with:\n"
        f"  sector login {name} --server {security_address(config)} --fingerprint {pin}",
    )
    if (quota, file_quota) != (None, None):
        set_quota(options["config"], account.uid, quota, file_quota)


@user.command("set")
@click.argument("name")
@quota_options
@account_options
def change(name: str, quota: int | None, file_quota: int | None, **options: Any) -> None:
    """Change an account. Each option replaces its own setting, and leaves the others.

    An account that was given no folders has the whole tree, and is then kept to those named here.
    A quota needs no account, so for that NAME may also be a user of this host, or a uid.

    \b
    sector user set ana --no-jobs --read /data
    sector user set ana --quota 2T --file-quota 1M
    """
    fields, done = _fields(**options), f"Changed {name}."
    has_quota = (quota, file_quota) != (None, None)
    if fields.keys() & {"read", "write"}:
        accounts = ask_security(options["config"], protocol.GetOverview()).accounts
        if before := next((account for account in accounts if account.name == name), None):
            fields = _restricting(fields) if before.read == before.write == ("/",) else fields
            after = msgspec.structs.replace(before, **fields)
            read, write = (", ".join(each) or "none" for each in (after.read, after.write))
            done += f" Folders to read: {read}. To read and write: {write}."
    if fields or not has_quota:
        apply(options["config"], protocol.ChangeAccount(name, **fields), done)
    if has_quota:
        set_quota(options["config"], name, quota, file_quota)


@user.command()
@click.argument("name")
@secret_option("password")
@config_option
def passwd(name: str, password_file: Path | None, config: Path | None) -> None:
    """Give an account a new password, and end its logins.

    \b
    sector user passwd ana
    """
    password = read_secret("New password", password_file, new=True)
    apply(config, protocol.ChangeAccount(name, password=password), f"Changed {name}'s password.")


@user.command()
@click.argument("name")
@config_option
def logout(name: str, config: Path | None) -> None:
    """End all of an account's logins.

    \b
    sector user logout ana
    """
    apply(config, protocol.ChangeAccount(name, end_logins=True), f"Ended {name}'s logins.")


@user.command()
@click.argument("name")
@config_option
def remove(name: str, config: Path | None) -> None:
    """Remove an account, and bar its uid on trusted hosts too. Its files stay.

    \b
    sector user remove ana
    """
    apply(config, protocol.RemoveAccount(name), f"Removed {name}, and barred its uid.")


@user.command()
@click.argument("uid", type=int)
@config_option
def unbar(uid: int, config: Path | None) -> None:
    """Let trusted hosts use the uid of a removed account again.

    \b
    sector user unbar 2001
    """
    apply(config, protocol.ChangeRules(unbar_uid=uid), f"uid {uid} is no longer barred.")


@user.command()
@click.argument("required", type=bool, metavar="yes|no")
@config_option
def require(required: bool, config: Path | None) -> None:
    """Say whether users of trusted hosts need an account too.

    \b
    sector user require yes
    """
    done = f"Users of trusted hosts {'need an' if required else 'need no'} account."
    apply(config, protocol.ChangeRules(accounts_required=required), done)


@user.command("list")
@json_option
@config_option
def list_accounts(as_json: bool, config: Path | None) -> None:
    """Show the accounts.

    \b
    sector user list --json
    """
    overview = ask_security(config, protocol.GetOverview())
    accounts = sorted(overview.accounts, key=lambda account: account.name)
    if as_json:
        shown = [msgspec.structs.asdict(account) for account in accounts]
        for fields in shown:
            del fields["lineage"]
        rules = {"barred_uids": overview.barred_uids, "required": overview.accounts_required}
        click.echo(msgspec.json.encode({"accounts": shown, **rules}))
        return
    rows: list[tuple[object, ...]] = [("NAME", "UID", "GROUPS", "READ", "WRITE", "JOBS", "FROM")]
    rows += [
        (
            account.name,
            account.uid,
            ",".join(map(str, (account.gid, *account.groups))),
            ",".join(account.read) or "-",
            ",".join(account.write) or "-",
            "yes" if account.jobs else "no",
            ",".join(account.addresses) or "any",
        )
        for account in accounts
    ]
    click.echo(table(rows))
    if overview.barred_uids:
        click.echo(f"Barred uids: {', '.join(map(str, overview.barred_uids))}")
    if overview.accounts_required:
        click.echo("Users of trusted hosts need an account.")
