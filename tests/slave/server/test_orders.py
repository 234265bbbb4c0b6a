"""A slave's life, and the master's orders."""

import errno
import json
import os
import shutil
import subprocess

import pytest
from msgspec.structs import replace

from sectorfs.errors import SectorError
from sectorfs.protocol import cluster
from sectorfs.protocol.data import BuildExtent
from sectorfs.protocol.extents import NewExtent
from sectorfs.slave.config import SlaveConfig
from tests.support.slaves import open_rig, until


async def copy(rig, extents, target, sources):
    ids = tuple(source.id for source in sources)
    orders = [cluster.CopyOrder(e.id, e.length, e.checksum, ids, rig.ticket(e)) for e in extents]
    return (await target.order(cluster.CopyExtents(orders, [s.info for s in sources]))).failures


async def test_copies_arrive_verified_and_one_failure_affects_no_other(tmp_path):
    contents = [os.urandom(size) for size in (100, 200, 300, 400, 1 << 20, 17 << 20)]
    async with open_rig(tmp_path, 2, local=False) as rig:
        source, target = rig.slaves
        extents = [await rig.write(content, [source]) for content in contents]
        source.flip(contents[0])
        extents[2] = replace(extents[2], checksum=1)
        failures = await copy(rig, extents, target, [source])
        assert "damaged" in failures.pop(extents[0].id)
        assert "differs" in failures.pop(extents[2].id)
        assert not failures
        del extents[2], extents[0], contents[2], contents[0]
        assert await target.extents() == sorted(extent.id for extent in extents)
        assert await rig.read(*extents, slaves=[target]) == b"".join(contents)


async def test_a_check_finds_bad_and_missing_copies_and_a_copy_replaces_them(tmp_path):
    contents = [os.urandom(size) for size in (100, 200, 1 << 20, 1 << 20, 1 << 20)]
    async with open_rig(tmp_path, 2) as rig:
        harmed, sound = rig.slaves
        extents = [await rig.write(content) for content in contents]
        ids = [extent.id for extent in extents]
        await until(lambda: harmed.new == set(ids))
        harmed.flip(contents[1])
        os.truncate(harmed.file_with(contents[2]), 500_000)
        harmed.file_with(contents[3]).unlink()
        findings = await harmed.order(cluster.CheckExtents(ids, verify=True))
        assert findings == cluster.CheckResult(missing=[ids[3]], bad=ids[1:3])
        findings = await sound.order(cluster.CheckExtents(ids[:1], checksums=[1]))
        assert findings.bad == findings.unlike == ids[:1]

        assert not await copy(rig, extents, harmed, [sound])
        assert await harmed.order(cluster.CheckExtents(ids, verify=True)) == cluster.CheckResult()
        assert await rig.read(*extents, slaves=[harmed]) == b"".join(contents)


async def test_an_extent_is_built_from_slices_wherever_they_are(tmp_path):
    async with open_rig(tmp_path, 2) as rig:
        builder, other = rig.slaves
        parts = [await rig.write(b"here, ", [builder]), await rig.write(b"there", [other])]
        id = os.urandom(16)
        built = await builder.order(BuildExtent(id, rig.layout(parts)))
        extent = NewExtent(id, 11, built.checksum, True, [built.receipt])
        rig.signer.check_receipts(extent)
        assert await rig.read(extent, slaves=[builder]) == b"here, there"


async def test_a_full_slave_keeps_its_reserve_and_takes_writes_again_after_deletions(tmp_path):
    async with open_rig(tmp_path, capacity="10M") as rig:
        (slave,) = rig.slaves
        extents = [await rig.write(bytes(1 << 20)) for _ in range(9)]
        with pytest.raises(SectorError) as refusal:
            await rig.write(bytes(800 << 10))
        assert refusal.value.errno == errno.ENOSPC
        await rig.write(b"small ones may use the reserve")
        vitals = await slave.order(cluster.DeleteExtents([extent.id for extent in extents]))
        assert 9 << 20 < vitals.free <= vitals.total == 10 << 20
        await rig.write(bytes(9 << 20))


async def test_a_failing_disk_takes_only_that_slave_out_of_writing_until_it_mends(tmp_path):
    async with open_rig(tmp_path, 2) as rig:
        failing, _ = rig.slaves
        extent = await rig.write(b"still readable")
        (failing.data / "incoming").rmdir()
        (failing.data / "incoming").touch()
        assert [r.slave for r in (await rig.write(bytes(1 << 20), copies=1)).receipts] == [2]
        await until(lambda: failing.vitals.fault)
        assert [r.slave for r in (await rig.write(b"small", copies=1)).receipts] == [2]
        assert await rig.read(extent, slaves=[failing]) == b"still readable"
        (failing.data / "incoming").unlink()
        await until(lambda: not failing.vitals.fault)
        await rig.write(b"again", [failing])


async def test_a_running_slave_makes_its_removed_folders_and_damaged_label_again(tmp_path):
    async with open_rig(tmp_path) as rig:
        (slave,) = rig.slaves
        small, _ = await rig.write(b"kept"), await rig.write(bytes(1 << 20))
        label, before = (slave.data / "store.json").read_bytes(), slave.connection
        (slave.data / "store.json").write_bytes(label.replace(b"slave-1", b"slave-3"))
        for folder in ("incoming", "extents"):
            shutil.rmtree(slave.data / folder)
        await until(lambda: slave.connection is not before and not slave.vitals.fault)
        assert await slave.extents() == [small.id]
        assert await rig.read(await rig.write(bytes(1 << 20))) == bytes(1 << 20)
        assert (slave.data / "store.json").read_bytes() == label


@pytest.mark.needs_root
async def test_a_forgotten_slave_starts_no_store_under_its_disks_bare_mount_point(tmp_path):
    disk = tmp_path / "slave-1"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=8M", "none", disk]
    subprocess.run(mount, check=True)
    try:
        async with open_rig(tmp_path) as rig:
            (slave,) = rig.slaves
            slave.kill()
            subprocess.run(["umount", "--lazy", disk], check=True)
            assert "mount the new disk" in await slave.refusal()
            assert not any(disk.iterdir())
            subprocess.run(mount, check=True)
            await slave.start()
    finally:
        subprocess.run(["umount", "--lazy", disk], check=False)


@pytest.mark.needs_root
async def test_a_disk_that_others_have_filled_or_that_is_read_only_is_still_read_from(tmp_path):
    disk = tmp_path / "slave-1"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8M", "none", disk], check=True)
    try:
        async with open_rig(tmp_path) as rig:
            (slave,) = rig.slaves
            content = [b"small", os.urandom(1 << 20)]
            extents = [await rig.write(part) for part in content]
            with pytest.raises(OSError, match="No space"):
                (disk / "ballast").write_bytes(bytes(8 << 20))
            with pytest.raises(SectorError) as refusal:
                await rig.write(b"more")
            assert refusal.value.errno == errno.ENOSPC
            slave.kill()
            await slave.start()
            assert await rig.read(*extents) == b"".join(content)

            (disk / "ballast").unlink()
            extents.append(await rig.write(b"more"))
            slave.kill()
            subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
            await slave.start()
            assert await rig.read(*extents) == b"".join(content) + b"more"
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


async def test_a_slave_that_is_being_drained_sends_writers_on_to_the_next(tmp_path):
    async with open_rig(tmp_path, 2) as rig:
        leaving, _ = rig.slaves
        leaving.draining = True
        await until(lambda: leaving.vitals.draining)
        assert [r.slave for r in (await rig.write(b"new", copies=1)).receipts] == [2]
        assert await leaving.extents() == []


async def test_a_slave_whose_store_has_vanished_starts_only_once_it_is_forgotten(tmp_path):
    async with open_rig(tmp_path) as rig:
        (slave,) = rig.listed = rig.slaves
        extent, store = await rig.write(b"kept"), slave.registration.store
        await until((slave.data / "mark").exists)
        slave.kill()
        slave.data.rename(tmp_path / "unmounted")
        assert "has vanished: mount its disk" in await slave.refusal()
        assert not slave.data.exists()

        (tmp_path / "unmounted").rename(slave.data)
        await slave.start()
        assert (slave.registration.store, slave.registration.watermark) == (store, b"mark")
        assert await rig.read(extent) == b"kept"

        shutil.rmtree(slave.data)
        await until(lambda: slave.process.poll() == 1)
        rig.listed = []
        await slave.start()
        assert slave.registration.store != store


async def test_a_store_that_is_in_use_foreign_or_newer_is_refused_untouched(tmp_path):
    async with open_rig(tmp_path, 2) as rig:
        first, second = rig.slaves
        extent = await rig.write(b"kept", [first])
        second.kill()
        replace(SlaveConfig.load(second.config), data=first.data).save(second.config)
        assert "another slave is using" in await second.refusal()
        first.kill()
        assert "belongs to 'slave-1'" in await second.refusal()
        label = first.data / "store.json"
        label.write_text(json.dumps({"version": 99}))
        assert "has version 99" in await first.refusal()
        label.write_text("a bad sector")
        await first.start()
        assert await rig.read(extent, slaves=[first]) == b"kept"
