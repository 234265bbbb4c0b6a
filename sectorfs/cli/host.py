"""`sector install` and `sector serve`: fitting into a host that runs systemd."""

import errno
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import click

import sectorfs
from sectorfs.cli.common import completion_script
from sectorfs.cli.local_cluster import MODULES
from sectorfs.config import SYSTEM_CONFIG_FOLDER, user_config_folder, write_atomically
from sectorfs.errors import SectorError

SHIPPED = Path(sectorfs.__file__).with_name("systemd")  # in a checkout, a link to contrib/systemd
LOCAL = Path("/usr/local")
UNITS = LOCAL / "lib/systemd/system"
DOCUMENTS = LOCAL / "share/doc/sector-sphere"
COMPLETIONS = {
    "bash": "share/bash-completion/completions/{}",
    "zsh": "share/zsh/site-functions/_{}",
    "fish": "share/fish/vendor_completions.d/{}.fish",
}
HIDDEN_FROM_SERVICES = ("/home", "/root", "/tmp", "/var/tmp")


def host_files() -> dict[Path, bytes | Path]:
    """The content of each file that a host gets, or the target of each link."""
    programs = Path(sysconfig.get_path("scripts"))
    files: dict[Path, bytes | Path] = {}
    for unit in sorted(SHIPPED.glob("*.service")):
        files[UNITS / unit.name] = unit.read_bytes()
    for kind in ("sysusers", "tmpfiles"):
        files[LOCAL / f"lib/{kind}.d/sector.conf"] = (SHIPPED / f"sector.{kind}").read_bytes()
    for example in [*sorted(SHIPPED.glob("examples/*.toml")), SHIPPED / "alerts.yml"]:
        files[DOCUMENTS / example.name] = example.read_bytes()
    for program in ("sector", "sphere"):
        if programs != LOCAL / "bin":
            files[LOCAL / "bin" / program] = programs / program
        for shell, place in COMPLETIONS.items():
            files[LOCAL / place.format(program)] = completion_script(program, shell).encode()
    for helper in ("mount.sector", "mount.fuse.sector"):
        files[Path("/sbin", helper)] = programs / "mount.sector"
    return files


@click.command()
@click.option(
    "--root",
    type=click.Path(path_type=Path, file_okay=False),
    metavar="FOLDER",
    help="Only write the files, under this folder: to read them, or to build a package.",
)
@click.option("--remove", is_flag=True, help="Take the files away, once the units are disabled.")
def install(root: Path | None, remove: bool) -> None:
    """Give this host the systemd units, their accounts, the mount helper and example configs.

    It also puts sector and sphere in /usr/local/bin, with shell completion. It starts nothing.
    Run it again after an upgrade.

    \b
    sudo /opt/sector-sphere/bin/sector install
    """
    if root is None:
        _check_host(remove)
    os.umask(0o022)
    files = host_files()
    for place, content in files.items():
        path = (root or Path("/")) / place.relative_to("/")
        if remove or isinstance(content, Path):
            path.unlink(missing_ok=True)
        if remove:
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            path.symlink_to(content)
        else:
            write_atomically(path, content)
    if root is None and not remove:
        _run("systemd-sysusers", "sector.conf")
        _run("systemd-tmpfiles", "--create", "sector.conf")
    if root is None and Path("/run/systemd/system").exists():
        _run("systemctl", "daemon-reload")
    if remove:
        click.echo(f"Removed {len(files)} files. Configs, data and accounts stay.")
    else:
        click.echo(
            f"The units are in {root or ''}{UNITS}, and examples in {root or ''}{DOCUMENTS}."
        )
        click.echo("Next: `sector init` on the first host, or `sector join` on another.")


def _check_host(removing: bool) -> None:
    if os.geteuid() != 0:
        raise SectorError(errno.EPERM, "this needs root: use sudo, or look with --root FOLDER")
    if removing:
        return
    if not shutil.which("systemd-sysusers"):
        raise SectorError(
            errno.ENOENT, "this host has no systemd: have your service manager run `sector serve`"
        )
    for folder in (Path(sys.prefix), Path(sys.base_prefix), SHIPPED.parent):
        real = folder.resolve()
        closed = any(not step.stat().st_mode & 0o001 for step in (real, *real.parents))
        if closed or any(map(real.is_relative_to, HIDDEN_FROM_SERVICES)):
            raise SectorError(
                errno.EACCES,
                f"the services' accounts could not read {folder}: install into a folder such as "
                "/opt/sector-sphere, with the system's Python and a umask of 022",
            )


def _run(*command: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120)
    if done.returncode:
        raise SectorError(errno.EIO, f"`{' '.join(command)}` failed: {done.stderr.strip()}")


@click.command()
@click.argument("service", type=click.Choice(list(MODULES), False))
@click.option(
    "--config",
    type=click.Path(path_type=Path, dir_okay=False, readable=False),
    metavar="FILE",
    help="Default: SERVICE.toml in /etc/sector if it is there, else in ~/.config/sector.",
)
@click.option("--check", is_flag=True, help="Only read the config. Exits 0 if it is well formed.")
def serve(service: str, config: Path | None, check: bool) -> None:
    """Run one service in the foreground, as the systemd units do.

    \b
    sector serve slave
    sector serve master --check && systemctl restart sector-master
    """
    usual = [folder / f"{service}.toml" for folder in (SYSTEM_CONFIG_FOLDER, user_config_folder())]
    config = config or next(filter(os.path.exists, usual), usual[0])
    arguments = [MODULES[service], str(config.absolute()), *["--check"] * check]
    os.execv(sys.executable, [sys.executable, "-P", "-m", *arguments])
