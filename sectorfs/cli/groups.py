"""`sector group`: named groups of accounts."""

import grp
from collections.abc import Iterable
from pathlib import Path

import click
import msgspec

from sectorfs.cli.common import config_option, json_option, table
from sectorfs.cli.security import apply, ask_security
from sectorfs.protocol.groups import AddGroup, ChangeGroup, Group, ListGroups, RemoveGroup

_UNKNOWN = ", nor has the cluster: give its number, or see `sector group list`"


def group_numbers(config: Path | None, groups: list[str]) -> tuple[int, ...]:
    """Each is a number, the name of one of the cluster's groups, or else of one of this host's."""
    has_names = not all(group.isdecimal() for group in groups)
    named = {one.name: one.gid for one in ask_security(config, ListGroups())} if has_names else {}
    return tuple(
        int(group) if group.isdecimal() else named.get(group) or _local_gid(group, _UNKNOWN)
        for group in groups
    )


def _local_gid(name: str, advice: str) -> int:
    try:
        return grp.getgrnam(name).gr_gid
    except KeyError:
        raise click.UsageError(f"this host has no group {name!r}{advice}") from None


def _names(lists: Iterable[str]) -> tuple[str, ...]:
    return tuple(" ".join(lists).replace(",", " ").split())


@click.group()
def group() -> None:
    """Add, change and remove groups of accounts.

    Changes apply at once, to running mounts and jobs too.
    """


@group.command()
@click.argument("name")
@click.option("--gid", type=int, help="Default: that of this host's group NAME.")
@click.option("--members", multiple=True, metavar="A,B", help="Accounts.")
@config_option
def add(name: str, gid: int | None, members: tuple[str, ...], config: Path | None) -> None:
    """Add a group. Accounts that have its gid already are members too.

    \b
    sector group add lab --gid 3000 --members ana,ben
    """
    gid = _local_gid(name, ": give --gid") if gid is None else gid
    apply(config, AddGroup(Group(name, gid, _names(members))), f"Added {name}, with gid {gid}.")


@group.command("set")
@click.argument("name")
@click.option("--name", "new_name", help="A new name.")
@click.option("--gid", type=int, help="A new gid. Files keep the old one, until you run chgrp.")
@click.option("--members", multiple=True, metavar="A,B", help="All its accounts; '' for none.")
@config_option
def change(
    name: str, new_name: str | None, gid: int | None, members: tuple[str, ...], config: Path | None
) -> None:
    """Change a group. Each option replaces its own setting, and leaves the others.

    \b
    sector group set lab --members ana,carl
    """
    request = ChangeGroup(name, new_name, gid, _names(members) if members else None)
    note = "" if gid is None else " Its files keep their gid: change that with chgrp."
    apply(config, request, f"Changed {name}.{note}")


@group.command("add-member")
@click.argument("name")
@click.argument("accounts", nargs=-1, required=True)
@config_option
def add_member(name: str, accounts: tuple[str, ...], config: Path | None) -> None:
    """Add accounts to a group.

    \b
    sector group add-member lab carl dora
    """
    names = _names(accounts)
    apply(config, ChangeGroup(name, joining=names), f"Added {', '.join(names)} to {name}.")


@group.command("remove-member")
@click.argument("name")
@click.argument("accounts", nargs=-1, required=True)
@config_option
def remove_member(name: str, accounts: tuple[str, ...], config: Path | None) -> None:
    """Take accounts out of a group.

    \b
    sector group remove-member lab ben
    """
    names = _names(accounts)
    apply(config, ChangeGroup(name, leaving=names), f"Removed {', '.join(names)} from {name}.")


@group.command()
@click.argument("name")
@config_option
def remove(name: str, config: Path | None) -> None:
    """Remove a group, and take its gid from all accounts. Its files keep the gid.

    \b
    sector group remove lab
    """
    apply(config, RemoveGroup(name), f"Removed {name}.")


@group.command("list")
@json_option
@config_option
def list_groups(as_json: bool, config: Path | None) -> None:
    """Show the groups and their members.

    \b
    sector group list --json
    """
    groups = ask_security(config, ListGroups())
    if as_json:
        click.echo(msgspec.json.encode([msgspec.structs.asdict(one) for one in groups]))
    else:
        rows = [(one.name, one.gid, ",".join(one.members) or "-") for one in groups]
        click.echo(table([("NAME", "GID", "MEMBERS"), *rows]))
