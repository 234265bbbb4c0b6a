"""The guide to whole backups in docs/undo.md, and `--archive`."""

import os
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.needs_root

PAGE = (Path(__file__).parents[2] / "docs" / "undo.md").read_text()
SURVEY = """
    mkdir -p survey/{raw,closed,empty}; cd survey
    setfattr -n user.sector.replication -v 2 raw; setfattr -n user.sector.trash -v 30d .
    echo one > raw/a; ln raw/a closed/same; echo two > tool; ln -s raw/a link; mkfifo pipe
    setfattr -n user.sector.replication -v 1 tool
    setfattr -n user.note -v 0x00ff raw/a; setfattr -n user.note -v folder closed
    chown -h 1234:99 raw/a link closed; chown 7:8 tool pipe
    chmod 4755 tool; chmod 444 raw/a; chmod 2550 closed; chmod 1777 empty
    setfacl -m u:55:r raw/a pipe; setfacl -m g:66:rx,d:u:55:rwx raw; setcap cap_net_raw+ep tool
"""
POLICIES = ("user.sector.replication", "user.sector.trash")


def described(top):
    found, first_names = {}, {}
    for path in sorted([top, *top.rglob("*")]):
        name, status = str(path.relative_to(top)), path.lstat()
        found[name] = [status.st_mode, status.st_uid, status.st_gid, status.st_mtime_ns]
        found[name].append(first_names.setdefault(status.st_ino, name))
        if path.is_symlink():
            found[name].append(os.readlink(path))
        else:
            policies = () if path.is_fifo() else POLICIES
            found[name] += [os.getxattr(path, each) for each in (*os.listxattr(path), *policies)]
            found[name].append(path.is_file() and path.read_bytes())
    return found


def test_the_guide_brings_a_tree_back_whole_and_a_second_run_updates_it(cluster, folder, tmp_path):
    guide = PAGE.partition("## Whole backups")[2].partition("\n## ")[0]
    guide = guide.replace("/sector/", f"{folder}/").replace("/backups/", f"{tmp_path}/")
    back_up, restore, shown = re.findall(r"```\w+\n(.*?)```", guide, re.DOTALL)
    changes = (
        "cd survey; setfattr -x user.note raw/a; chown 5 tool; cp -p raw/a b; mv b closed/same"
    )
    for script, copied in ((SURVEY, 5), (changes, 2)):
        cluster.shell(script, cwd=folder)
        assert f"verified {copied} files" in cluster.shell(back_up).stdout
        cluster.shell(restore)
        assert described(folder / "restored") == described(folder / "survey")
    command, _, output = shown.removeprefix("$ ").partition("\n")
    assert cluster.shell(command).stdout == output.strip()


def test_a_policy_that_cannot_be_set_is_reported_and_costs_no_content(cluster, folder, tmp_path):
    (tmp_path / "f").write_text("content")
    os.setxattr(tmp_path / "f", "user.sector.sites", b"atlantis")
    done = cluster.sector("put", "-a", tmp_path, folder / "copy", check=False)
    assert done.returncode == 1 and "cannot set user.sector.sites" in done.stderr
    assert (folder / "copy/f").read_text() == "content"
