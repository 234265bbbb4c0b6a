"""`sector login`, `logout` and `passwd`: an account's own commands."""

import errno
import getpass
from pathlib import Path

import click

from sectorfs.auth.credentials import read_ca, read_identity
from sectorfs.base.config import ClientConfig
from sectorfs.base.locations import IDENTITY_FILE, user_config_folder
from sectorfs.cli.common import config_option, load_client_config
from sectorfs.cli.security import read_secret, secret_option, security_address
from sectorfs.errors import SectorError
from sectorfs.protocol.security import ChangePassword

LOGIN_FOLDER = "login"
CONFIG = "client.toml"
LOGGED_OUT_CONFIG = "logged-out.toml"  # renamed, so that commands find another client.toml

folder_option = click.option(
    "--dir",
    "folder",
    type=click.Path(path_type=Path, file_okay=False, resolve_path=True),
    default=user_config_folder,
    help="Where the login and its client.toml are kept. Default: ~/.config/sector.",
)


def _earlier_login(folder: Path) -> ClientConfig | None:
    path = folder / CONFIG
    if not path.exists() and not (path := folder / LOGGED_OUT_CONFIG).exists():
        return None
    config = ClientConfig.load(path)
    if config.credentials != folder / LOGIN_FOLDER:
        raise SectorError(errno.EEXIST, f"{path} is not a login's: choose a folder with --dir")
    return config


def _current_login(folder: Path) -> ClientConfig:
    config = _earlier_login(folder)
    if config is None or not (config.credentials / IDENTITY_FILE).exists():
        raise SectorError(errno.ENOENT, f"nobody is logged in at {folder}: run `sector login`")
    return config


def _known_cluster(given: Path | None, earlier: ClientConfig | None) -> tuple[ClientConfig, bytes]:
    """The cluster's config and CA, from what this machine already has."""
    try:
        config = earlier if earlier and not given else load_client_config(given)
        return config, read_ca(config.credentials)
    except SectorError as error:
        if given:
            raise
        raise click.UsageError(
            "the first login needs --server and --fingerprint, which an admin can tell you"
        ) from error


@click.command()
@click.argument("name", required=False)
@click.option("--server", metavar="HOST:PORT", help="The security server.")
@click.option("--fingerprint", help="Of the cluster's CA, from an admin; needed with --server.")
@secret_option("password")
@folder_option
@config_option
def login(
    name: str | None,
    server: str | None,
    fingerprint: str | None,
    password_file: Path | None,
    folder: Path,
    config: Path | None,
) -> None:
    """Log in to an account, for commands and mounts that act as it.

    Without --server, the cluster is that of the last login, or of a config that you can read.
    A login lasts while it is in use, and ends after about a day unused.

    \b
    sector login ana --server head:7500 --fingerprint 3f9c...
    sector mount ~/sector
    """
    import trio
    from msgspec.structs import replace

    from sectorfs.auth.enrolment import fetch_ca, log_in

    credentials = folder / LOGIN_FOLDER
    earlier = _earlier_login(folder)
    if server and fingerprint:
        ca = trio.run(fetch_ca, server, fingerprint)
    else:
        known, ca = _known_cluster(config, earlier)
        server = server or security_address(known)
        if fingerprint:
            ca = trio.run(fetch_ca, server, fingerprint)
    if name is None:
        logged_in = (credentials / IDENTITY_FILE).exists()
        name = read_identity(credentials).name if logged_in else getpass.getuser()
    password = read_secret(f"Password of {name}", password_file)
    masters = trio.run(log_in, server, ca, name, password, credentials)
    kept = earlier or ClientConfig(masters, credentials)
    settings = replace(kept, masters=masters, credentials=Path(LOGIN_FOLDER), security=server)
    settings.save(folder / CONFIG)
    (folder / LOGGED_OUT_CONFIG).unlink(missing_ok=True)
    click.echo(f"Logged in as {name}; the config is {folder / CONFIG}")


@click.command()
@folder_option
def logout(folder: Path) -> None:
    """Delete the login's key from this machine. Unmount first.

    \b
    fusermount3 -u ~/sector && sector logout
    """
    (_current_login(folder).credentials / IDENTITY_FILE).unlink()
    (folder / CONFIG).replace(folder / LOGGED_OUT_CONFIG)
    click.echo("Logged out.")


@click.command()
@folder_option
def passwd(folder: Path) -> None:
    """Change your password, which ends your logins on other machines.

    From standard input, it takes the old password and the new as two lines.

    \b
    sector passwd
    """
    import trio

    from sectorfs.auth.enrolment import ask_anonymously, log_in

    config = _current_login(folder)
    name, ca = read_identity(config.credentials).name, read_ca(config.credentials)
    old = read_secret("Old password", None)
    new = read_secret("New password", None, new=True)
    server = security_address(config)
    trio.run(ask_anonymously, server, ca, ChangePassword(name, old, new))
    trio.run(log_in, server, ca, name, new, config.credentials)
    click.echo("Changed your password.")
