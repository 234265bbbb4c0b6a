"""The trash, through real mounts."""

import contextlib
import os
import random
import shutil
import stat
from collections import defaultdict

import pytest

from sectorfs.master.fs.trash.earlier import SHORTEST_PAUSE
from tests.mount.test_model import NAMES, outcome, random_operation
from tests.support.trash import in_trash, stay_within_a_day

LISTING = r"find project -printf '%p %M %u %g %n %T@ %l\n' | sort; cat project/a/*/*"


@pytest.fixture
def trash(a):
    """The counterpart of `a`."""
    stay_within_a_day()
    return in_trash(a.parent, a)


def test_one_mv_undoes_rm_rf(cluster, a, b, trash, durability):
    made = """
        mkdir -p project/{a/{1,2,3},empty}; chmod 750 project/a; chown 1234:99 project/a/2
        for n in $(seq 30); do echo $n > project/a/$((n % 3 + 1))/$n; done
        ln project/a/1/3 project/again; ln -s a/2 project/link
    """
    before = cluster.shell(f"{made}\n{LISTING}", cwd=a).stdout
    cluster.shell(f"rm -rf project; mv {trash}/project .", cwd=a)
    assert [cluster.shell(LISTING, cwd=each).stdout for each in (a, b)] == [before] * 2
    (a / "project/a/1/3").write_text("it can be written again")
    assert (b / "project/again").read_text() == "it can be written again"


def test_a_restored_repository_and_database_work_as_before(cluster, a, trash, durability):
    """The database's folder has a snapshot, so `rm -rf` only empties it."""
    commit = "git -C repo -c user.name=a -c user.email=a@localhost commit -q --allow-empty -m"
    script = f"""
        set -e
        git init -q repo; {commit} one; git -C repo branch b; git -C repo branch -qD b
        mkdir data data/.snapshots/s
        sqlite3 data/db 'CREATE TABLE t (a); INSERT INTO t VALUES (1); INSERT INTO t VALUES (2)'
        sleep {SHORTEST_PAUSE / 10**9 + 0.2}
        rm -rf repo data || true
        mv {trash}/repo .; mv {trash}/data/* data; rmdir data/.snapshots/s
        find repo -name '*.lock'; {commit} two; sqlite3 data/db 'SELECT COUNT(*) FROM t'
    """
    assert cluster.shell(script, cwd=a).stdout == "2\n"


def test_a_look_sees_every_removal_that_has_returned(a, b, trash, durability):
    for number in range(8):
        (a / f"f{number}").write_text("first")
    for number, seen_at in enumerate([trash, in_trash(b.parent, b)] * 4):
        assert not (seen_at / f"f{number}").exists()
        (a / f"f{number}").write_text("second")
        assert (seen_at / f"f{number}").read_text() == "first"
        (a / f"f{number}").unlink()
        assert (seen_at / f"f{number}").read_text() == "second"
        assert len(os.listdir(seen_at)) == 2 * number + 2
    assert ".trash" not in os.listdir(a.parent)


def test_an_open_file_looks_removed(a, trash, durability):
    (a / "f").write_text("kept")
    with open(a / "f", "r+") as file:
        (a / "f").unlink()
        assert os.fstat(file.fileno()).st_nlink == 0
        file.write("lost")
    assert (trash / "f").read_text() == "kept"
    shutil.rmtree(trash)
    assert not trash.exists()


def test_a_job_s_overwrite_is_undone(cluster, a, trash):
    (a / "in").write_text("x\n")
    for word in ("first", "second"):
        spec = {"input": f"{a.name}/in", "output": f"{a.name}/out", "command": f"echo {word}"}
        cluster.run_job(f"{a.name}-{word}", {**spec, "overwrite": True})
    assert os.listdir(trash) == ["out"]
    cluster.shell(f"mv out newer; mv {trash}/out .", cwd=a)
    assert cluster.shell("cat out/* newer/*", cwd=a).stdout == "first\nsecond\n"


def _files(folder):
    found = {}
    for name in NAMES:
        with contextlib.suppress(OSError):
            path = folder / name
            if stat.S_ISREG(path.lstat().st_mode) and path == path.resolve():
                found[name] = path.read_bytes()
    return found


@pytest.mark.parametrize("seed", range(int(os.environ.get("SECTOR_SEEDS", 2))))
def test_random_operations_lose_no_file(a, b, trash, tmp_path, seed, durability):
    """The trash has the latest of what each name lost, and holds nothing that was not lost."""
    chance, lost, ever = random.Random(seed), defaultdict(list), set()
    for top in map(str, range(5)):
        for folder in (a / top, model := tmp_path / top):
            folder.mkdir()
            for name in "fgh":
                (folder / name).write_text(top + name)
        for step in range(40):
            what, operation = random_operation(chance, small=True)
            before = _files(model)
            result = outcome(operation, model)
            assert outcome(operation, a / top) == result, (step, what)
            ever |= set(before.values())
            kind, one, other = what.split()
            gone = {"unlink": one, "rename": other}.get(kind)
            if gone in before and result is None and not os.path.lexists(model / one):
                lost[f"{top}/{gone}"].append(before[gone])
    kept = defaultdict(set)
    top = in_trash(b.parent, b)
    for path in top.rglob("*"):
        if path.is_file() and not path.is_symlink():
            name = "/".join(part.partition(".~")[0] for part in path.relative_to(top).parts)
            kept[name].add(path.read_bytes())
    assert lost and all(contents[-1] in kept[name] for name, contents in lost.items())
    assert set().union(*kept.values()) <= ever
