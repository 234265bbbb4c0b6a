"""Snapshots as users meet them: through mounts, tools and jobs."""

import errno
import json
import os
import random
import shutil

import fsspec
import pytest

from tests.mount.test_model import NAMES, facts, outcome, random_operation


def test_each_equals_a_copy_made_at_that_moment(a, b, durability):
    """Changes that are still in a mount's log count, and so do links and renames from outside."""
    chance, taken = random.Random(1), {}
    (a / "d").mkdir()
    for number in range(8):
        writer, taker = chance.choice([a, b]), chance.choice([a, b])
        for _ in range(25):
            outcome(random_operation(chance, small=True)[1], writer)
        (taker / f".snapshots/{number}").mkdir()
        taken[number] = {name: outcome(facts, writer / name) for name in NAMES}
    for number, copy in taken.items():
        top = chance.choice([a, b]) / f".snapshots/{number}"
        assert {name: outcome(facts, top / name) for name in NAMES} == copy
        top.rmdir()
        assert not any((mount / f".snapshots/{number}").exists() for mount in (a, b))


def test_rm_leaves_it_and_cp_restores_from_it(cluster, a, b, durability, tmp_path):
    content = os.urandom(300_000)
    (a / "work/sub").mkdir(parents=True)
    for number in range(12):
        (a / f"work/sub/{number}").write_text(f"{number}\n")
    (a / "work/large").write_bytes(content)
    assert os.listdir(b / "work/sub/.snapshots") == os.listdir(a / "work/sub/.snapshots") == []
    (a / "work/.snapshots/s").mkdir()
    assert os.listdir(b / "work/sub/.snapshots") == os.listdir(a / "work/sub/.snapshots") == ["s"]
    assert sorted(os.listdir(a / "work")) == ["large", "sub"]
    assert (a / "work/sub/.snapshots/s/3").read_text() == "3\n"
    for change in (lambda path: path.write_text(""), os.unlink, os.utime):
        with pytest.raises(OSError, match=os.strerror(errno.EROFS)):
            change(a / "work/.snapshots/s/large")
    with pytest.raises(OSError, match=os.strerror(errno.ENOTEMPTY)):
        shutil.rmtree(a / "work")
    assert os.listdir(b / "work") == []

    def held_alone():
        listed = json.loads(cluster.sector("snapshots", "--json").stdout)
        return {each["path"]: each["held_alone"] for each in listed}[f"/{a.name}/work/.snapshots/s"]

    cluster.shell("cp -a .snapshots/s/. . && diff -r . .snapshots/s", cwd=b / "work")
    assert (a / "work/large").read_bytes() == content
    assert held_alone() < 1000  # so the restored file shares the snapshot's bytes
    (b / "work/.snapshots/s").rmdir()
    shutil.rmtree(a / "work")


def test_put_takes_no_snapshot_for_a_folder_of_that_name(cluster, folder, tmp_path):
    (tmp_path / ".snapshots/1").mkdir(parents=True)
    (tmp_path / "f").write_text("copied")
    done = cluster.sector("put", tmp_path, f"/{folder.name}/copy", check=False)
    assert done.returncode != 0
    assert "Sector's own" in done.stderr
    assert (folder / "copy/f").read_text() == "copied"
    assert os.listdir(folder / "copy/.snapshots") == []


@pytest.mark.parametrize(
    "copy",
    ["rsync -a --delete {source}/ .", "tar -c -C {source} . | tar -x", "cp -a {source}/. ."],
)
def test_a_copy_reports_a_folder_of_that_name_and_changes_no_snapshot(
    cluster, folder, tmp_path, copy
):
    for path in (tmp_path / ".snapshots/1/f", tmp_path / "sub/.snapshots/2/f", tmp_path / "sub/z"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("copied")
    (folder / ".snapshots/mine").mkdir()
    done = cluster.shell(copy.format(source=tmp_path), cwd=folder, check=False)
    assert done.returncode != 0
    assert ".snapshots/1" in done.stderr and "sub/.snapshots" in done.stderr
    assert (folder / "sub/z").read_text() == "copied"
    assert os.listdir(folder / ".snapshots") == ["mine"]
    assert os.listdir(folder / "sub/.snapshots") == []
    (folder / ".snapshots/mine").rmdir()


def test_jobs_get_and_fsspec_read_it(cluster, folder, tmp_path):
    (folder / "in").mkdir()
    (folder / "in/text").write_text("then\n")
    (folder / ".snapshots/s").mkdir()
    (folder / "in/text").write_text("now\n")
    top, output = f"{folder.name}/.snapshots/s", f"{folder.name}/out"
    command = f"cat - {cluster.mount}/{top}/in/text"
    spec = {"input": f"{top}/in", "read": [top], "output": output, "command": command}
    cluster.run_job(folder.name, spec | {"merge": True})
    assert (folder / "out").read_text() == "then\nthen\n"
    cluster.sector("get", f"/{top}", tmp_path / "copy")
    assert (tmp_path / "copy/in/text").read_text() == "then\n"
    remote = fsspec.filesystem("sector", config=str(cluster.client_config))
    assert remote.cat(f"sector://{top}/in/text") == b"then\n"
    (folder / ".snapshots/s").rmdir()
