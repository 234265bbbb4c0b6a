"""What `sector install` does about AppArmor and the sysctls, on stand-ins for /proc/sys."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from sectorfs.base import apparmor
from sectorfs.cli import systemd
from sectorfs.wire.tuning import SOCKET_BUFFER, Sysctl
from sphered.spe.config import SpeConfig
from sphered.spe.sandbox.confinement import confined, how_to_allow


@pytest.fixture
def restriction(tmp_path, monkeypatch):
    monkeypatch.setattr(apparmor, "RESTRICTION", tmp_path / "restriction")
    return apparmor.RESTRICTION


def install(root, *options):
    """Returns the files that are then under `root`."""
    umask = os.umask(0o022)
    done = CliRunner().invoke(
        systemd.install, ["--root", str(root), *options], catch_exceptions=False
    )
    os.umask(umask)
    assert done.exit_code == 0, done.output
    return {"/" / path.relative_to(root) for path in root.rglob("*") if not path.is_dir()}


@pytest.mark.parametrize(("value", "is_needed"), [(None, False), ("0\n", False), ("1\n", True)])
def test_a_host_gets_the_profile_only_if_it_is_restricted(tmp_path, restriction, value, is_needed):
    if value:
        restriction.write_text(value)
    files = install(tmp_path / "root")
    assert (apparmor.PROFILE in files, apparmor.BWRAP in files) == (is_needed, is_needed)
    restriction.unlink(missing_ok=True)
    assert not install(tmp_path / "root", "--remove")


def test_the_profile_alone_is_attached_to_a_program_that_starts_bubblewrap(tmp_path):
    assert install(tmp_path, "--apparmor") == {apparmor.PROFILE, apparmor.BWRAP}
    assert (
        f"profile sector-bwrap {apparmor.BWRAP} "
        in Path(f"{tmp_path}{apparmor.PROFILE}").read_text()
    )
    assert b"bubblewrap" in subprocess.check_output([f"{tmp_path}{apparmor.BWRAP}", "--version"])
    everything = install(tmp_path)
    left = install(tmp_path, "--apparmor", "--remove")
    assert everything - left == {apparmor.PROFILE, apparmor.BWRAP}


@pytest.mark.skipif(
    not (shutil.which("apparmor_parser") and os.path.exists("/etc/apparmor.d/abi/4.0")),
    reason="needs AppArmor 4",
)
def test_apparmor_can_compile_the_profile():
    parser = ["apparmor_parser", "--skip-kernel-load", "--skip-cache", systemd.SHIPPED_PROFILE]
    assert subprocess.run(parser).returncode == 0


def test_sandboxes_go_through_the_profile_once_it_is_installed(tmp_path, monkeypatch):
    monkeypatch.setattr(apparmor, "BWRAP", tmp_path / "sector-bwrap")
    config = SpeConfig([], tmp_path / "keys", tmp_path / "data", "slave")
    assert shutil.which("bwrap") in confined(config, tmp_path, 7, 7, 3)
    apparmor.BWRAP.touch()
    command = confined(config, tmp_path, 7, 7, 3)
    assert str(apparmor.BWRAP) in command and shutil.which("bwrap") not in command


def test_a_refused_sandbox_names_the_command_that_lifts_the_restriction(restriction):
    assert "AppArmor" not in how_to_allow()
    restriction.write_text("1\n")
    sudo, program, *arguments = how_to_allow().split("`")[1].split()
    assert (sudo, arguments) == ("sudo", ["install", "--apparmor"])
    assert os.access(program, os.X_OK)


def test_the_settings_for_boot_are_those_that_status_asks_for(tmp_path):
    install(tmp_path)
    lines = (tmp_path / "usr/local/lib/sysctl.d/00-sector.conf").read_text().splitlines()
    settings = dict(line.split(" = ") for line in lines if line and line[0] != "#")
    assert "bbr" in settings.pop(Sysctl.BBR).split()
    assert settings == dict.fromkeys(
        (Sysctl.RECEIVE_BUFFER, Sysctl.SEND_BUFFER), f"{SOCKET_BUFFER}"
    )
    assert "\ntcp_bbr\n" in (tmp_path / "usr/local/lib/modules-load.d/sector.conf").read_text()


def test_tuning_a_running_kernel_takes_nothing_away(tmp_path, monkeypatch):
    before = {
        "net/core/rmem_max": "212992\n",
        "net/core/wmem_max": "67108864\n",
        "net/ipv4/tcp_allowed_congestion_control": "reno htcp\n",
        "net/ipv4/tcp_available_congestion_control": "reno cubic htcp\n",
    }
    for name, value in before.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(value)
    commands = []
    monkeypatch.setattr(systemd, "SYSCTLS", tmp_path)
    monkeypatch.setattr(systemd, "run_program", lambda *command: commands.append(command))
    for _ in range(2):
        systemd._tune_kernel()
    after = [(tmp_path / name).read_text().strip() for name in before]
    assert after[:3] == ["4194304", "67108864", "reno htcp bbr"]
    assert commands == [("modprobe", "tcp_bbr")]
