import shutil
from pathlib import Path

import sectorfs
from tests.faults import harness


def test_every_kind_of_fault_leaves_acknowledged_data_whole():
    result = harness.run(seed=1, count=12, long_share=0)
    assert not result.violations
    assert len(result.faults) >= 11
    assert all(result.calls[call] for call in ("change", "rename", "remove", "read_shared"))
    assert result.calls["whole copies checked"] > 20


def test_the_harness_catches_a_master_that_forgets_extents_when_it_restarts(tmp_path, monkeypatch):
    shutil.copytree(Path(sectorfs.__file__).parent, tmp_path / "sectorfs")
    source = tmp_path / "sectorfs/master/replicas/catalog.py"
    sound = "        for key, count, size in store.rows("
    assert source.read_text().count(sound) == 1
    forgetful = "        store.write(\"UPDATE extents SET cohort = ':0:', checksum = 0\")\n"
    source.write_text(source.read_text().replace(sound, forgetful + sound))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setitem(harness.SETTINGS, "admin", {"deadline": 2})

    result = harness.run(seed=1, count=1, long_share=0, kinds=["kill the master"])
    assert any("cannot be read" in violation for violation in result.violations)
    assert any("no live copy" in violation for violation in result.violations)
