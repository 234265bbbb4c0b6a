"""Real programs, unchanged."""

import json
import os
import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ["git", "rsync", "sqlite3", "vim", "gcc"])),
    reason="needs the packages that `contrib/run test` installs",
)


@pytest.fixture
def tree(tmp_path):
    root = tmp_path / "tree"
    shutil.copytree(Path(json.__file__).parent, root / "json")
    (root / "empty").touch()
    (root / "read-only").write_text("text")
    (root / "read-only").chmod(0o444)
    (root / "link").symlink_to("json/tool.py")
    os.link(root / "json/decoder.py", root / "hard")
    os.utime(root / "hard", ns=(1, 1_000_000_000_123_456_789))
    return root


@pytest.mark.parametrize(
    "copy",
    [
        "cp -a {tree} {a}",
        "tar -c --format=posix -C {tree}/.. tree | tar -xp -C {a}",
        "rsync -aH --modify-window=-1 {tree} {a}",
    ],
)
def test_a_copied_tree_differs_in_nothing(cluster, a, b, tree, copy):
    cluster.shell(copy.format(tree=tree, a=a))
    assert cluster.shell(f"rsync -aHnic --modify-window=-1 {tree} {b}").stdout == ""


def test_tar_sees_no_change_while_copies_are_still_being_made(cluster, a, tree):
    (tree / "large").write_bytes(os.urandom(5 << 20))
    done = cluster.shell(f"cp -r {tree} {a}; for i in 1 2 3; do tar -c -C {a} tree | wc -c; done")
    assert done.stderr == ""


def test_a_git_repository_made_on_one_mount_is_sound_on_the_other(cluster, a, b, tree):
    git = "git -c user.name=Tester -c user.email=tester@example.org"
    cluster.shell(f"git init -q; git add .; {git} commit -qm first", cwd=tree)
    cluster.shell(f"git clone -q --no-local {tree} {a}/clone")
    cluster.shell(f"echo more >> empty; {git} commit -qam second; git gc -q", cwd=a / "clone")
    done = cluster.shell("git fsck --full; git status -s; git log --format=%s", cwd=b / "clone")
    assert (done.stdout, done.stderr) == ("second\nfirst\n", "")


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_a_vacuumed_database_is_intact_on_the_other_mount(cluster, a, b, journal):
    script = f"""
        pragma journal_mode = {journal};
        create table t(n integer primary key, filler);
        insert into t select value, randomblob(500) from generate_series(1, 4000);
        delete from t where n % 2;
        vacuum;
    """
    cluster.run("sqlite3", "-bail", a / "db", script)
    check = cluster.run("sqlite3", b / "db", "pragma integrity_check; select count(*) from t")
    assert check.stdout.split() == ["ok", "2000"]


def test_inserts_from_both_mounts_at_once_all_arrive(cluster, a, b):
    cluster.run("sqlite3", a / "db", "create table t(n)")
    cluster.shell(f"""
        insert() {{
            seq $2 $3 | sed 's/.*/insert into t values (&);/' |
                sqlite3 -bail -cmd '.timeout 100000' $1/db
        }}
        insert {a} 1 30 & insert {b} 31 60; wait $!
    """)
    check = cluster.run("sqlite3", b / "db", "pragma integrity_check; select sum(n) from t")
    assert check.stdout.split() == ["ok", str(sum(range(61)))]


def test_vim_saves_without_a_prompt_or_leftovers(cluster, a, b):
    (a / "notes").write_text("old\n")
    edits = ["-c", "s/old/new/", "-c", "w", "-c", "s/new/newer/", "-c", "wq"]
    done = cluster.run("vim", "-N", "-u", "NONE", "-i", "NONE", *edits, a / "notes", input="")
    assert "WARNING" not in done.stdout
    assert (os.listdir(b), (b / "notes").read_text()) == (["notes"], "newer\n")


def test_a_program_built_on_one_mount_runs_on_the_other(cluster, a, b):
    for word in ("first", "again"):
        (a / "main.c").write_text(f'#include <stdio.h>\nint main(void) {{ puts("{word}"); }}\n')
        cluster.shell("TMPDIR=. gcc -c main.c; gcc main.o -o main", cwd=a)
        assert cluster.run(b / "main").stdout == f"{word}\n"
