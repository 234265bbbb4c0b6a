import os
import pickle
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
from fsspec.tests import abstract


@pytest.fixture
def options(cluster):
    return {"config": str(cluster.client_config)}


@pytest.fixture
def fs(options):
    return fsspec.filesystem("sector", **options)


@pytest.fixture
def top(folder):
    return f"/{folder.name}"


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture
    def fs(self, options):
        return fsspec.filesystem("sector", **options)

    @pytest.fixture
    def fs_path(self, top):
        return top


class TestCopy(abstract.AbstractCopyTests, Fixtures):
    pass


class TestGet(abstract.AbstractGetTests, Fixtures):
    pass


class TestPut(abstract.AbstractPutTests, Fixtures):
    pass


class TestPipe(abstract.AbstractPipeTests, Fixtures):
    pass


class TestOpen(abstract.AbstractOpenTests, Fixtures):
    pass


def test_pandas_pyarrow_and_dask_read_and_write(options, top, folder):
    import dask.dataframe
    import pandas
    import pyarrow.parquet

    table = pandas.DataFrame({"n": range(50_000), "square": [n * n for n in range(50_000)]})
    table.to_csv(f"sector://{top}/new/table.csv", index=False, storage_options=options)
    assert pandas.read_csv(folder / "new/table.csv").equals(table)

    parts = dask.dataframe.read_csv(f"sector:/{top}/new/*.csv", 200_000, storage_options=options)
    assert parts.npartitions > 1
    parts.to_parquet(f"sector://{top}/parts", write_index=False, storage_options=options)
    sector = fsspec.filesystem("sector", **options)
    assert pyarrow.parquet.read_table(f"{top}/parts", filesystem=sector).to_pandas().equals(table)


def test_large_files_are_written_appended_and_read_at_any_place(fs, top, folder):
    content = os.urandom(12 << 20)
    with fs.open(f"{top}/file", "wb") as file:
        for start in range(0, len(content), 1_000_003):
            file.write(content[start : start + 1_000_003])
    with fs.open(f"{top}/file", "ab") as file:
        file.write(b"end")
    assert (folder / "file").read_bytes() == content + b"end"
    assert fs.cat_file(f"{top}/file", -5) == content[-2:] + b"end"
    assert pickle.loads(pickle.dumps(fs)).cat_file(f"{top}/file", 7, 99) == content[7:99]


def test_a_transaction_shows_all_or_nothing(fs, top, folder):
    (folder / "kept").write_text("old")
    with pytest.raises(ZeroDivisionError), fs.transaction:
        fs.pipe(f"{top}/kept", b"new")
        raise ZeroDivisionError
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"kept": "old"}
    with fs.transaction:
        fs.pipe(f"{top}/kept", b"new")
        assert (folder / "kept").read_text() == "old"
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"kept": "new"}


def test_mistakes_raise_the_usual_errors_and_lose_nothing(fs, top, folder):
    (folder / "file").write_text("mine")
    with pytest.raises(FileNotFoundError):
        fs.open(f"{top}/missing")
    with pytest.raises(IsADirectoryError):
        fs.open(top)
    with pytest.raises(OSError, match="not empty"):
        fs.rm(top)
    with pytest.raises(OSError, match="onto itself"):
        fs.cp_file(f"{top}/file", f"{top}/./file")
    fs.mv(f"{top}/file", f"{top}/file")
    assert (folder / "file").read_text() == "mine"


def test_removing_a_tree_does_not_follow_its_links(fs, top, folder):
    for name in ("doomed", "precious"):
        (folder / name).mkdir()
        (folder / name / "file[1]").touch()
    (folder / "doomed/link").symlink_to("../precious")
    fs.mv(f"{top}/doomed", f"{top}/moved")
    fs.rm(f"{top}/moved", recursive=True)
    assert fs.find(top) == [f"{top}/precious/file[1]"]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def with_twins(folder, name):
    """Beside each odd name is one that it would match as a pattern. Each file holds its path."""
    for path in (f"{name}/{name}", f"{name}/run1", f"run1/{name}", "run1/run1"):
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(path)
    return contents(folder)


odd_names = pytest.mark.parametrize("name", ["run[1]", "run?", "*"])


@odd_names
def test_a_name_that_exists_is_read_and_not_what_it_matches(fs, options, top, folder, name):
    with_twins(folder, name)
    path = f"{top}/{name}/{name}"
    assert fs.cat(path) == f"{name}/{name}".encode()
    assert fs.glob(path) == list(fs.glob(path, detail=True)) == [path]
    assert fs.glob(f"{top}/{name}/r*1") == [f"{top}/{name}/run1"]
    assert set(fs.expand_path(f"{top}/{name}", True)) == {
        f"{top}/{name}",
        path,
        f"{top}/{name}/run1",
    }
    for url in (f"sector://{path}", [f"sector://{path}"]):
        assert [file.path for file in fsspec.open_files(url, **options)] == [path]


@odd_names
def test_a_name_that_exists_is_removed_and_not_what_it_matches(fs, top, folder, name):
    before = with_twins(folder, name)
    fs.rm([f"{top}/run1/{name}"])
    fs.rm(f"{top}/{name}", recursive=True)
    assert contents(folder) == {"run1/run1": before["run1/run1"]}


@odd_names
@pytest.mark.parametrize("method", ["copy", "mv", "get", "put"])
def test_a_name_that_exists_is_copied_like_any_other(fs, top, folder, tmp_path, method, name):
    here, there = (tmp_path, str(tmp_path)), (folder, top)
    source, source_path = here if method == "put" else there
    target, target_path = here if method == "get" else there
    with_twins(source, name)
    (target / "out").mkdir()
    getattr(fs, method)(f"{source_path}/run1/{name}", f"{target_path}/out/file")
    getattr(fs, method)(f"{source_path}/{name}", f"{target_path}/out", recursive=True)
    expected = {path: path for path in (f"{name}/{name}", f"{name}/run1")}
    assert contents(target / "out") == {"file": f"run1/{name}", **expected}
    assert (source / "run1/run1").exists()


def test_a_move_by_pattern_or_list_loses_nothing(fs, top, folder):
    for path in ("in/a[1]", "in/a1", "in/deep/er/file", "one/file", "out/deep/kept"):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(path)
    fs.mv(f"{top}/in/", f"{top}/out", recursive=True, maxdepth=1)
    assert sorted(contents(folder / "in")) == ["deep/er/file"]
    (folder / "in/more").write_text("more")
    fs.mv(f"{top}/in/*", f"{top}/out", recursive=True)
    fs.mv([f"{top}/one"], [f"{top}/out/two"], recursive=True)
    moved = ["a1", "a[1]", "deep/er/file", "deep/kept", "more", "two/file"]
    assert sorted(contents(folder)) == [f"out/{path}" for path in moved]


def test_paths_may_be_path_objects(fs, top, folder, tmp_path):
    (folder / "tree").mkdir()
    (folder / "file").write_text("text")
    fs.mv(Path(top, "file"), Path(top, "moved"))
    fs.mv(f"{top}/moved", Path(top, "tree"))
    fs.mv(Path(top, "tree"), f"{top}/renamed")
    fs.copy(Path(top, "renamed"), Path(top, "copy"), recursive=True)
    fs.get(Path(top, "copy/moved"), tmp_path / "got")
    fs.put(tmp_path / "got", Path(top, "back"))
    assert contents(folder) == dict.fromkeys(["renamed/moved", "copy/moved", "back"], "text")


def test_a_pickled_open_file_reads_on_from_where_it_was(fs, top, folder):
    (folder / "file").write_text("0123456789")
    with fs.open(f"{top}/file") as file:
        file.read(4)
        with pickle.loads(pickle.dumps(file)) as twin:
            assert twin.read() == file.read() == b"456789"


def test_a_forked_child_gets_a_client_of_its_own(cluster, top, folder):
    script = f"""
import fsspec, os
fs = fsspec.filesystem("sector")
fs.pipe("{top}/parent", b"1")
if os.fork():
    os.wait()
    fs.pipe("{top}/after", b"3")
else:
    fs.pipe("{top}/child", b"2")
"""
    cluster.run(sys.executable, "-c", script, stdin=subprocess.DEVNULL)
    assert sorted(os.listdir(folder)) == ["after", "child", "parent"]


def test_a_default_acl_takes_the_place_of_the_umask(cluster, fs, top, folder):
    cluster.shell("mkdir plain shared; setfacl -m d:u:55:rwx,d:o::- shared", cwd=folder)
    before = os.umask(0o077)
    try:
        for name in ("plain", "shared"):
            fs.pipe(f"{top}/{name}/new/f", b"")
    finally:
        os.umask(before)
    made = [folder / name / path for name in ("plain", "shared") for path in ("new", "new/f")]
    assert [path.stat().st_mode & 0o777 for path in made] == [0o700, 0o600, 0o770, 0o660]


@pytest.mark.needs_root
def test_an_append_only_file_takes_only_appends_and_keeps_its_birth_time(fs, top, folder):
    fs.pipe(path := f"{top}/log", b"one")
    born = fs.created(path)
    subprocess.run(["chattr", "+a", folder / "log"], check=True)
    try:
        with fs.open(path, "ab") as file:
            file.write(b", two")
        with pytest.raises(PermissionError, match="append-only"):
            fs.pipe(path, b"other")
    finally:
        subprocess.run(["chattr", "-a", folder / "log"], check=True)
    assert fs.cat(path) == b"one, two"
    assert fs.created(path) == born < fs.modified(path)
