"""`sector install` and `sector serve`: fitting into a host that runs systemd."""

import contextlib
import errno
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import click

import sectorfs
from sectorfs.base import apparmor
from sectorfs.base.atomic import write_atomically
from sectorfs.base.locations import SYSTEM_CONFIG_FOLDER, user_config_folder
from sectorfs.base.sizes import counted
from sectorfs.cli.common import completion_script
from sectorfs.cli.local_cluster import MODULES
from sectorfs.errors import SectorError
from sectorfs.wire.tuning import SOCKET_BUFFER, Sysctl

SHIPPED = Path(sectorfs.__file__).with_name("systemd")  # in a checkout, a link to contrib/systemd
SHIPPED_PROFILE = SHIPPED / "sector-bwrap.apparmor"
LOCAL = Path("/usr/local")
UNITS = LOCAL / "lib/systemd/system"
DOCUMENTS = LOCAL / "share/doc/sector-sphere"
COMPLETIONS = {
    "bash": "share/bash-completion/completions/{}",
    "zsh": "share/zsh/site-functions/_{}",
    "fish": "share/fish/vendor_completions.d/{}.fish",
}
HIDDEN_FROM_SERVICES = ("/home", "/root", "/tmp", "/var/tmp")
SYSCTLS = Path("/proc/sys")

Files = dict[Path, bytes | Path]  # the content of each file, or the target of each link


def host_files() -> Files:
    programs = Path(sysconfig.get_path("scripts"))
    files: Files = {}
    for unit in sorted([*SHIPPED.glob("*.service"), *SHIPPED.glob("*.target")]):
        files[UNITS / unit.name] = unit.read_bytes()
    for kind in ("sysusers", "tmpfiles", "modules-load"):
        files[LOCAL / f"lib/{kind}.d/sector.conf"] = (SHIPPED / f"sector.{kind}").read_bytes()
    # Its name sorts first, so that the host's own settings win.
    files[LOCAL / "lib/sysctl.d/00-sector.conf"] = (SHIPPED / "sector.sysctl").read_bytes()
    for example in [*SHIPPED.glob("examples/*.toml"), SHIPPED / "alerts.yml", SHIPPED_PROFILE]:
        files[DOCUMENTS / example.name] = example.read_bytes()
    for program in ("sector", "sphere"):
        if programs != LOCAL / "bin":
            files[LOCAL / "bin" / program] = programs / program
        for shell, place in COMPLETIONS.items():
            files[LOCAL / place.format(program)] = completion_script(program, shell).encode()
    for helper in ("mount.sector", "mount.fuse.sector"):
        files[Path("/sbin", helper)] = programs / "mount.sector"
    return files


def apparmor_files() -> Files:
    return {
        apparmor.PROFILE: SHIPPED_PROFILE.read_bytes(),
        apparmor.BWRAP: (SHIPPED / "sector-bwrap").read_bytes(),
    }


@click.command()
@click.option(
    "--root",
    type=click.Path(path_type=Path, file_okay=False),
    metavar="FOLDER",
    help="Only write the files, under this folder: to read them, or to build a package.",
)
@click.option("--remove", is_flag=True, help="Take the files away, once the units are disabled.")
@click.option(
    "--apparmor",
    "only_apparmor",
    is_flag=True,
    help="Only the AppArmor profile that lets jobs run on Ubuntu. It needs no systemd.",
)
def install(root: Path | None, remove: bool, only_apparmor: bool) -> None:
    """Give this host the systemd units, their accounts, the mount helper and example configs.

    It also puts sector and sphere in /usr/local/bin, with shell completion, allows the socket
    buffers and BBR that distant sites need, and on Ubuntu adds an AppArmor profile for jobs.
    It starts nothing. Run it again after an upgrade.

    \b
    sudo /opt/sector-sphere/bin/sector install
    """
    is_live = root is None
    if is_live and os.geteuid() != 0:
        raise SectorError(errno.EPERM, "this needs root: use sudo, or look with --root FOLDER")
    os.umask(0o022)
    if remove:
        files = apparmor_files() | ({} if only_apparmor else host_files())
        if is_live and apparmor.PROFILE.exists():
            with contextlib.suppress(SectorError):  # it was not loaded
                run_program("apparmor_parser", "--remove", str(apparmor.PROFILE))
        present = [path for place in files if os.path.lexists(path := _under(root, place))]
        for path in present:
            path.unlink()
        _reload_units(root)
        click.echo(f"Removed {counted(len(present), 'file')}. Configs, data and accounts stay.")
        return
    if not only_apparmor:
        _install_services(root)
    # Elsewhere it would grant nothing, and an older AppArmor could not read it.
    if apparmor.restricts_user_namespaces() or (only_apparmor and not is_live):
        _write(root, apparmor_files())
        if is_live:
            run_program("apparmor_parser", "--replace", str(apparmor.PROFILE))
        click.echo(f"The AppArmor profile for jobs is {_under(root, apparmor.PROFILE)}.")
    elif only_apparmor:
        click.echo("AppArmor does not restrict user namespaces here, so jobs need no profile.")
    if not only_apparmor:
        click.echo("Next: `sector init` on the first host, or `sector join` on another.")


def _install_services(root: Path | None) -> None:
    if root is None:
        _check_host()
    _write(root, host_files())
    if root is None:
        run_program("systemd-sysusers", "sector.conf")
        run_program("systemd-tmpfiles", "--create", "sector.conf")
        try:
            _tune_kernel()
        except (OSError, SectorError) as error:  # as in a container
            click.echo(f"The settings for distant sites are not in force: {error}", err=True)
    _reload_units(root)
    click.echo(
        f"The units are in {_under(root, UNITS)}, and examples in {_under(root, DOCUMENTS)}."
    )


def _under(root: Path | None, place: Path) -> Path:
    return (root or Path("/")) / place.relative_to("/")


def _write(root: Path | None, files: Files) -> None:
    for place, content in files.items():
        path = _under(root, place)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            path.unlink(missing_ok=True)
            path.symlink_to(content)
        else:
            write_atomically(path, content, 0o755 if place == apparmor.BWRAP else 0o644)


def is_systemd_running() -> bool:
    return Path("/run/systemd/system").exists()


def _reload_units(root: Path | None) -> None:
    if root is None and is_systemd_running():
        run_program("systemctl", "daemon-reload")


def _tune_kernel() -> None:
    """Does now what sector.sysctl does at boot, but takes away nothing that the host has."""
    files = {sysctl: SYSCTLS / sysctl.replace(".", "/") for sysctl in Sysctl}
    for buffer in (files[Sysctl.RECEIVE_BUFFER], files[Sysctl.SEND_BUFFER]):
        if int(buffer.read_text()) < SOCKET_BUFFER:
            buffer.write_text(str(SOCKET_BUFFER))
    if "bbr" not in (allowed := files[Sysctl.BBR].read_text().split()):
        available = files[Sysctl.BBR].with_name("tcp_available_congestion_control")
        if "bbr" not in available.read_text().split() and os.access(files[Sysctl.BBR], os.W_OK):
            run_program("modprobe", "tcp_bbr")
        files[Sysctl.BBR].write_text(" ".join([*allowed, "bbr"]))


def _check_host() -> None:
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


def run_program(*command: str, seconds: float | None = 120) -> str:
    done = subprocess.run(
        command, capture_output=True, text=True, errors="replace", timeout=seconds
    )
    if done.returncode:
        raise SectorError(errno.EIO, f"`{' '.join(command)}` failed: {done.stderr.strip()}")
    return done.stdout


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
