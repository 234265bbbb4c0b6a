"""What `sector` and `sphere` do alike, and what people get wrong."""

import functools
import json
import os
import subprocess

import click
import pytest
from click.testing import CliRunner

from contrib.reference import contexts, sector, sphere
from sectorfs.auth.recovery import RecoveryKey
from sectorfs.base.locations import default_local_folder
from sectorfs.base.mounts import MountEntry
from sectorfs.base.version import VERSION
from sectorfs.cli.fstab import mount_arguments
from sectorfs.mount.kernel import point
from tests.support.cluster import PROGRAMS

CLIENTS = [
    context
    for top in (sector, sphere)
    for context in contexts(top)
    if any(each.name == "config" for each in context.command.params)
    and context.command.name != "serve"
]


@pytest.mark.parametrize("program", [sector, sphere])
def test_version_and_help(program):
    assert (
        CliRunner().invoke(program, ["--version"]).output == f"{program.name}, version {VERSION}\n"
    )
    assert CliRunner().invoke(program, ["help", "completion"]).output.startswith("Usage:")
    assert "..." not in CliRunner().invoke(program, ["-h"]).output.partition("Options")[2]


def test_a_misspelt_command_gets_the_nearest():
    result = CliRunner().invoke(sector, ["staus"])
    assert (result.exit_code, "Did you mean 'status'?" in result.output) == (2, True)


@pytest.mark.parametrize(
    ("typed", "offered"), [("sector serve sl", "slave"), ("sphere run --det", "--detach")]
)
def test_bash_completes(typed, offered):
    program = typed.split()[0]
    script = f"""
        eval "$({program} completion bash)"
        COMP_WORDS=({typed}) COMP_CWORD=2
        _{program}_completion {program}
        echo "${{COMPREPLY[@]}}"
    """
    environment = {**os.environ, "PATH": f"{PROGRAMS}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=environment, text=True).split() == [
        offered
    ]


@pytest.mark.parametrize("context", CLIENTS, ids=lambda context: context.command_path)
@pytest.mark.parametrize("word", ["1", "\udcff\n"])
def test_a_broken_config_and_odd_words_get_no_traceback(context, word, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "client.toml").write_text("masters = oops\n")
    arguments = [each for each in context.command.params if isinstance(each, click.Argument)]
    words = [*context.command_path.split()[1:], *[word] * len(arguments), "--config=client.toml"]
    result = CliRunner().invoke(context.find_root().command, words, catch_exceptions=False)
    assert result.exit_code in (1, 2) and "Error: " in result.output


def test_the_mount_helper_keeps_only_the_options_that_are_ours():
    arguments = mount_arguments("sector", "/a", "ro,_netdev,x-systemd.automount,config=/c,wait=5")
    assert {"--config=/c", "--wait=5"} <= set(arguments)
    assert arguments[-5:] == ["-o", "fsname=sector,ro", "--detach", "--", "/a"]
    assert "fsname=sector,ro" in mount_arguments("/sector", "/sector", "ro")
    assert r"fsname=a\,b,remount" in mount_arguments("a,b", "/a", "remount,user_id=0")


def test_init_prints_json_and_puts_the_metrics_where_it_is_told(tmp_path):
    places = [f"--config-dir={tmp_path}/etc", f"--data-dir={tmp_path}/var"]
    result = CliRunner().invoke(sector, ["init", "127.0.0.1", "--metrics=::1", "--json", *places])
    printed = json.loads(result.output)
    assert RecoveryKey.parse(printed["recovery_key"])
    assert f"sector serve master --config {tmp_path}/etc/master.toml" in printed["start"]
    assert 'metrics = "[::1]:7511"' in (tmp_path / "etc/master.toml").read_text()
    for service, status in (("master", 0), ("slave", 78)):
        check = ["serve", service, "--check", f"--config={tmp_path}/etc/master.toml"]
        assert subprocess.run([PROGRAMS / "sector", *check], timeout=100).returncode == status


def test_an_ordinary_users_init_leaves_the_folder_of_up_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() or 2001)
    for name in ("XDG_CONFIG_HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))
    assert CliRunner().invoke(sector, ["init", "127.0.0.1"]).exit_code == 0
    assert (tmp_path / "XDG_DATA_HOME/sector/security").is_dir()
    assert not default_local_folder().exists()


def test_install_under_a_root_writes_there_and_remove_leaves_no_file(tmp_path):
    def files():
        return {path.name for path in tmp_path.rglob("*") if not path.is_dir()}

    subprocess.run([PROGRAMS / "sector", "install", "--root", tmp_path], check=True)
    assert {"sphered.service", "mount.fuse.sector", "slave.toml", "_sphere"} <= files()
    subprocess.run([PROGRAMS / "sector", "install", "--root", tmp_path, "--remove"], check=True)
    assert not files()


def test_init_and_restore_do_not_look_at_a_mount_which_may_have_no_master(tmp_path, monkeypatch):
    mount, link = tmp_path / "mount", tmp_path / "link"
    link.symlink_to("mount")
    entry = MountEntry(mount, "0:99", "fuse.sector", frozenset())
    monkeypatch.setattr(point, "mount_table", lambda: [entry])

    def stat(real, path, **options):
        target = os.path.normpath(str(path))
        assert target != str(mount) and not (target == str(link) and real.__name__ == "stat")
        return real(path, **options)

    for real in (os.stat, os.lstat):
        monkeypatch.setattr(os, real.__name__, functools.partial(stat, real))
    places = [f"--config-dir={tmp_path}/etc", f"--data-dir={tmp_path}/var"]
    made = CliRunner().invoke(sector, ["init", "127.0.0.1", f"--mount={link}/", *places])
    assert made.exit_code == 0, made.exception
    assert f'mount = "{mount}"' in (tmp_path / "etc/client.toml").read_text()
    for given, said in ((mount, "give this host's ADDRESS"), (__file__, "is a file")):
        assert said in CliRunner().invoke(sector, ["restore", f"--mount={given}"]).output
