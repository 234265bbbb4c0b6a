import shutil
from pathlib import Path

import pytest

import sectorfs
from tests.faults import harness


def test_every_kind_of_fault_leaves_acknowledged_data_whole():
    result = harness.run(seed=1, count=20, long_share=0)
    assert not result.violations
    assert len(result.faults) >= 17
    assert result.calls["bytes followed"] and result.calls["contested rename"]
    assert all(result.calls[call] for call in ("change", "rename", "remove", "read_shared"))
    assert result.calls["whole copies checked"] > 20


@pytest.fixture
def break_build(tmp_path, monkeypatch):
    """The services that start afterwards run a copy of the source, with one line put in."""

    def put_in(file, line, before):
        shutil.copytree(Path(sectorfs.__file__).parent, tmp_path / "sectorfs")
        source = tmp_path / "sectorfs" / file
        assert source.read_text().count(before) == 1
        source.write_text(source.read_text().replace(before, f"{line}\n        {before}"))
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        monkeypatch.setitem(harness.SETTINGS, "admin", {"deadline": 2})

    return put_in


def test_the_harness_catches_a_master_that_forgets_extents_when_it_restarts(break_build):
    forget = "store.write(\"UPDATE extents SET cohort = ':0:', checksum = 0\")"
    break_build("master/replicas/catalog.py", forget, before="for key, count, size in store.rows(")
    result = harness.run(seed=1, count=1, long_share=0, kinds=["kill the master"])
    assert any("cannot be read" in violation for violation in result.violations)
    assert any("no live copy" in violation for violation in result.violations)


def test_the_harness_catches_wrong_bytes_that_no_error_or_checksum_shows(break_build):
    zero = "data[0] = memoryview(b'\\0' + bytes(data[0])[1:])"
    break_build("dataplane/extents.py", zero, before="content = as_content(data)")
    result = harness.run(seed=1, count=1, long_share=0, kinds=["freeze a slave"])
    assert any("differs" in violation for violation in result.violations)
