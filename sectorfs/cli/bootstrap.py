"""`sector init`, `token` and `join`: making a real cluster, host by host."""

import errno
import ipaddress
import json
import os
import re
import shlex
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sectorfs.auth.credentials import fingerprint, read_ca, read_identity
from sectorfs.auth.tokens import JOIN_ROLES, Token
from sectorfs.base.locations import (
    IDENTITY_FILE,
    SYSTEM_CONFIG_FOLDER,
    user_config_folder,
    user_data_folder,
)
from sectorfs.cli.common import config_option, load_client_config
from sectorfs.cli.security import (
    Command,
    ask_security,
    read_secret,
    secret_option,
    security_address,
)
from sectorfs.cli.systemd import UNITS
from sectorfs.errors import SectorError, quoted
from sectorfs.mount.kernel import point
from sectorfs.protocol.security import MakeToken
from sectorfs.wire.identity import Role

if TYPE_CHECKING:
    from sectorfs.cli.host_layout import HostLayout

SYSTEM_DATA_FOLDER = Path("/var/lib/sector")
STANDBY_DATABASE = "postgresql://DATABASE-HOST/sector"


def _mount_point(context: click.Context, option: click.Parameter, given: str | None) -> Path | None:
    """click.Path would stat it, which waits for a master if the cluster is mounted there."""
    if given is None:
        return None
    folder = point.resolved(Path(given))
    if not point.device_at(folder) and os.path.isfile(folder):
        raise click.BadParameter(f"{quoted(given)} is a file, not a folder")
    return folder


def layout_options(command: Command) -> Command:
    folder = click.Path(path_type=Path, file_okay=False, resolve_path=True)
    options = [
        click.option(
            "--config-dir", type=folder, help="Default: /etc/sector, or ~/.config/sector."
        ),
        click.option(
            "--data-dir", type=folder, help="Default: /var/lib/sector, or ~/.local/share/sector."
        ),
        click.option(
            "--mount",
            metavar="DIRECTORY",
            callback=_mount_point,
            help="Where hosts mount the cluster. Default: /sector, or ~/sector.",
        ),
        click.option(
            "--listen",
            default="0.0.0.0",
            show_default=True,
            metavar="ADDRESS",
            help="The local address that services bind; :: for IPv6.",
        ),
        click.option(
            "--metrics",
            default="127.0.0.1",
            show_default=True,
            metavar="ADDRESS",
            help="The local address on which they answer Prometheus.",
        ),
        click.option(
            "--port",
            "ports",
            multiple=True,
            metavar="SERVICE=PORT",
            help="Default: security=7500, master=7501, slave=7502, spe=7503.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def make_layout(
    config_dir: Path | None,
    data_dir: Path | None,
    mount: Path | None,
    listen: str,
    metrics: str,
    ports: Iterable[str],
) -> "HostLayout":
    """Makes the layout from the values of `layout_options`."""
    from sectorfs.cli.host_layout import PORTS, HostLayout

    for option, address in (("--listen", listen), ("--metrics", metrics)):
        try:
            ipaddress.ip_address(address)
        except ValueError:
            hint = f"{address!r}: write an IP address of this host, with no port"
            raise click.BadParameter(hint, param_hint=option) from None
    chosen = dict(PORTS)
    for choice in ports:
        service, _, port = choice.lower().partition("=")
        if service not in PORTS or not port.isdecimal() or int(port) > 65535:
            raise click.BadParameter(
                f"{choice!r}: write one of {', '.join(PORTS)}, then = and a port",
                param_hint="--port",
            )
        chosen[Role(service)] = int(port)
    if os.geteuid() == 0:
        usual = (SYSTEM_CONFIG_FOLDER, SYSTEM_DATA_FOLDER, Path("/sector"))
    else:
        usual = (user_config_folder(), user_data_folder(), Path.home() / "sector")
    folders = (config_dir or usual[0], data_dir or usual[1], mount or usual[2])
    return HostLayout(*folders, listen, chosen, metrics)


def _start_commands(layout: "HostLayout", roles: Iterable[Role]) -> list[str]:
    from sectorfs.cli.host_layout import SERVICES

    units, commands = [], []
    for role in roles:
        config = ["--config", str(layout.config(role))]
        if role in SERVICES:
            units.append(role if role is Role.SPHERED else f"sector-{role}")
            commands.append(["sector", "serve", role, *config])
        else:
            units.append(f"sector-mount@{_unit_instance(layout.mount)}")
            commands.append(["sector", "mount", *config, str(layout.mount)])
    usual = (layout.configs, layout.data) == (SYSTEM_CONFIG_FOLDER, SYSTEM_DATA_FOLDER)
    if usual and (UNITS / "sphered.service").exists():
        commands = [["systemctl", "enable", "--now", *units]]
    return [shlex.join(command) for command in commands]


def _unit_instance(folder: Path) -> str:
    """As `systemd-escape --path` writes it."""
    name = bytes(folder).strip(b"/")
    escaped = re.sub(rb"^\.|[^\w.:/]", lambda odd: b"\\x%02x" % odd[0][0], name)
    return escaped.decode().replace("/", "-")


def _print_next_steps(layout: "HostLayout", roles: Iterable[Role]) -> None:
    click.echo("\n  ".join(["Start on this host:", *_start_commands(layout, roles)]))


def checked_address(address: str) -> str:
    address = address.strip("[]")
    flags = 0 if re.fullmatch(r"[\w.-]+", address) else socket.AI_NUMERICHOST
    try:
        found = str(socket.getaddrinfo(address, None, flags=flags)[0][4][0])
    except (OSError, UnicodeError):
        raise click.BadParameter(
            f"{address!r} is not a known host name or an IP address; a port goes in --port",
            param_hint="ADDRESS",
        ) from None
    # Debian gives a host's own name a loopback address, at which its slave would then be listed.
    if ipaddress.ip_address(found).is_loopback and address not in (found, "localhost"):
        raise click.BadParameter(
            f"here {address!r} stands for {found}, which other hosts cannot reach: "
            "give this host's IP address, or mend /etc/hosts",
            param_hint="ADDRESS",
        )
    return address


@click.command()
@click.argument("address")
@click.option("--name", help="Of this host's certificates. Default: its host name.")
@click.option("--json", "as_json", is_flag=True, help="Print the key and the next steps as JSON.")
@layout_options
def init(address: str, name: str | None, as_json: bool, **options: Any) -> None:
    """Make a new cluster, on its first host, which others reach at ADDRESS.

    Writes the configs and credentials of the security server, the master, sphered and the admin.

    \b
    sudo sector init 10.1.0.1
    """
    from sectorfs.cli.host_layout import FIRST_HOST_ROLES
    from sectorfs.securityd.ca import create_cluster
    from sectorfs.securityd.members import check_name

    layout = make_layout(**options)
    name = name or socket.gethostname().partition(".")[0]
    check_name(name)
    address = checked_address(address)
    for role in FIRST_HOST_ROLES:
        for path in (layout.config(role), layout.store(role), layout.credentials(role)):
            if os.path.lexists(path):
                raise SectorError(
                    errno.EEXIST,
                    f"{path} exists, so this host may belong to a cluster: "
                    "move it away, or choose other folders with --config-dir and --data-dir",
                )
    layout.prepare()
    recovery_key = create_cluster(layout.store(Role.SECURITY))
    layout.write_first_host(name, address)
    if as_json:
        start = _start_commands(layout, FIRST_HOST_ROLES)
        click.echo(json.dumps({"recovery_key": recovery_key, "start": start}, indent=2))
        return
    click.echo(
        "The recovery key is shown only this once. Keep it secret, and away from this host:\n"
        "it rebuilds the cluster if this host is lost, and whoever has it controls the cluster.\n"
        f"\n  {recovery_key}\n"
    )
    _print_next_steps(layout, FIRST_HOST_ROLES)
    click.echo("Then add slaves with `sector token slave NAME`.")


@click.command()
@click.argument("role", type=click.Choice([role.value for role in JOIN_ROLES], False))
@click.argument("name")
@click.option(
    "--minutes", type=click.IntRange(1, 1440), default=15, show_default=True, help="Until it ends."
)
@config_option
def token(role: str, name: str, minutes: int, config: Path | None) -> None:
    """Print a token with which one host can join, once, in that role and under that name.

    \b
    sector token slave node1 | ssh node1 sudo sector join
    """
    secret = ask_security(config, MakeToken(Role(role), name, minutes * 60))
    client = load_client_config(config)
    digest = bytes.fromhex(fingerprint(read_ca(client.credentials)))
    click.echo(Token(security_address(client), Role(role), name, digest, secret).text())


@click.command()
@secret_option("token")
@layout_options
def join(token_file: Path | None, **options: Any) -> None:
    """Join a cluster with a token from `sector token`. A slave gets its SPE host too.

    Configs that exist are kept, so a host whose certificate has ended can join again.

    \b
    sudo sector join --token-file node1.token
    """
    import trio

    from sectorfs.auth import enrolment

    layout = make_layout(**options)
    invitation = Token.parse(read_secret("Token", token_file))
    roles = JOIN_ROLES[invitation.role]
    folders = [layout.credentials(role) for role in roles]
    for role, folder in zip(roles, folders, strict=True):
        _check_replaceable(folder, layout.config(role), invitation)
    layout.prepare()
    is_new = not layout.config(invitation.role).exists()
    masters = trio.run(enrolment.join, invitation, folders)
    for role in roles:
        layout.write_config(role, invitation.name, invitation.security, masters, STANDBY_DATABASE)
    click.echo(f"Joined as the {invitation.role} {invitation.name}.")
    if invitation.role is Role.MASTER and is_new:
        click.echo(
            f"Set `database` in {layout.config(Role.MASTER)} to that of the other masters. "
            "The cluster learns this master's address when it starts."
        )
    _print_next_steps(layout, roles)


def _check_replaceable(credentials: Path, config: Path, invitation: Token) -> None:
    if (credentials / IDENTITY_FILE).exists():
        held = (read_identity(credentials).name, fingerprint(read_ca(credentials)))
        if held == (invitation.name, invitation.ca_digest.hex()):
            return
        obstacle = credentials
    elif config.exists():
        obstacle = config
    else:
        return
    raise SectorError(
        errno.EEXIST,
        f"{obstacle} is of another cluster, role or name: "
        "move it away, or choose other folders with --config-dir and --data-dir",
    )
