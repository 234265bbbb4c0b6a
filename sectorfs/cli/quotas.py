"""The parts of `sector user` that deal with quotas, which the master keeps by uid."""

import os
import pwd
from collections.abc import Callable
from pathlib import Path

import click
import msgspec

from sectorfs.base.sizes import counted, format_size
from sectorfs.cli.common import config_option, json_option, run_with_client, table
from sectorfs.cli.security import Command
from sectorfs.protocol.quotas import (
    ListUsage,
    SetUserQuota,
    UserUsage,
    parse_file_quota,
    parse_quota,
)
from sectorfs.protocol.sessions import Caller


def quota_options(command: Command) -> Command:
    def option(name: str, metavar: str, parse: Callable[[str], int], help: str) -> None:
        def convert(_: click.Context, __: click.Parameter, text: str | None) -> int | None:
            try:
                return None if text is None else parse(text.strip())
            except ValueError as error:
                raise click.BadParameter(str(error)) from None

        click.option(name, metavar=metavar, callback=convert, help=help)(command)

    option("--file-quota", "COUNT", parse_file_quota, "The most files and folders, or 'none'.")
    option("--quota", "SIZE", parse_quota, "The most bytes that it may own, such as 2T, or 'none'.")
    return command


def set_quota(config: Path | None, user: str | int, size: int | None, files: int | None) -> None:
    """`user` is a uid, or the name of an account or else of a user of this host."""
    uid = user if isinstance(user, int) else _uid_of(user, _list_usage(config))
    usage = run_with_client(config, lambda client: client.call(SetUserQuota(uid, size, files)))
    size_limit = format_size(usage.quota) if usage.quota else "any number of bytes"
    file_limit = counted(usage.file_quota, "file") if usage.file_quota else "any number of files"
    click.echo(
        f"uid {uid} may own {size_limit} in {file_limit}, "
        f"and owns {format_size(usage.size)} in {counted(usage.files, 'file')}."
    )


@click.command()
@json_option
@config_option
def usage(as_json: bool, config: Path | None) -> None:
    """Show what each user owns and may own, the largest first.

    Sizes are those of one copy. The trash does not count against a quota, and jobs' working files
    have an allowance of their own. A user who is no admin sees only their own row.

    \b
    sector user usage
    """
    users = sorted(_list_usage(config), key=lambda user: -user.size)
    if as_json:
        click.echo(msgspec.json.encode(users))
        return
    rows = [
        (
            user.uid,
            user.name or "-",
            format_size(user.size),
            format_size(user.quota) if user.quota else "-",
            user.files,
            user.file_quota or "-",
            format_size(user.job_size),
            format_size(user.trash_size),
        )
        for user in users
    ]
    header = "UID", "ACCOUNT", "SIZE", "QUOTA", "FILES", "FILE QUOTA", "JOBS", "TRASH"
    click.echo(table([header, *rows]))


def _list_usage(config: Path | None) -> list[UserUsage]:
    request = ListUsage(Caller(os.geteuid(), os.getegid()))
    return run_with_client(config, lambda client: client.call(request))


def _uid_of(name: str, known: list[UserUsage]) -> int:
    for user in known:
        if name and user.name == name:
            return user.uid
    if name.isascii() and name.isdecimal() and len(name) <= 10:
        return int(name)
    try:
        return pwd.getpwnam(name).pw_uid
    except KeyError:
        raise click.UsageError(
            f"{name!r} is neither an account nor a user of this host: give the uid"
        ) from None
