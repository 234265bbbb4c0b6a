import os
import pickle
import subprocess
import sys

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
