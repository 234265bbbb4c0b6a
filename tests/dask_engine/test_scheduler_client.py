"""Against a scheduler of the test's own making."""

import os
import pickle
import struct
from unittest.mock import Mock

import msgpack
import pytest
import trio

from sectorfs.base.addresses import listen, port_of
from sectorfs.base.config import BadConfig
from sectorfs.base.tasks import open_background
from sectorfs.errors import SectorError
from sphered.dask.engine import DaskEngine
from sphered.dask.host import slave_beside
from sphered.dask.messages import WorkerInvitation
from sphered.dask.scheduler_client import SchedulerClient
from sphered.model.config import SpheredConfig
from tests.support.jobs import Jobs


def message(*frames):
    sizes = struct.pack(f"<{len(frames) + 1}Q", len(frames), *map(len, frames))
    return struct.pack("<Q", len(sizes) + sum(map(len, frames))) + sizes + b"".join(frames)


async def call_answered_by(answer, folder):
    async def answer_once():
        async with await listener.accept() as stream:
            await stream.send_all(message(msgpack.packb({})) + answer)
            await stream.send_eof()
            await trio.sleep_forever()

    async with await listen("127.0.0.1:0") as listener, open_background() as nursery:
        nursery.start_soon(answer_once)
        address = f"127.0.0.1:{port_of(listener)}"
        config = SpheredConfig([], folder, dask_scheduler=address, dask_credentials=folder)
        return await SchedulerClient(config).call(len, b"")


async def test_a_pickle_in_a_reply_is_never_loaded(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "loaded"),)

    header = {"pickled-obj": pickle.dumps(MakesAFolder()), "num-sub-frames": 0}
    reply = {"status": "error", "exception": {"__Pickled__": 1}, "exception_text": "Oops()"}
    with pytest.raises(SectorError, match="Oops"):
        await call_answered_by(message(msgpack.packb(reply), msgpack.packb(header)), tmp_path)
    assert not (tmp_path / "loaded").exists()


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (b"", "hung up"),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "does not answer as Dask's scheduler"),
        (struct.pack("<3Q", 0, 1, 1 << 40), "over the limit"),
        (message(b"\xc1"), "malformed"),
    ],
)
async def test_a_wrong_answer_is_refused_by_name(answer, complaint, tmp_path):
    with pytest.raises(SectorError, match=complaint):
        await call_answered_by(answer, tmp_path)


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ('dask_scheduler = "ucx://h:1"', "'dask_scheduler' has 'ucx://h:1'"),
        ('dask_scheduler = "tcp://h:1"', "'dask_credentials' is missing"),
        ('dask_scheduler = "tls://h:1"\ndask_credentials = "d"', "go together"),
        ('dask_tls_ca = "ca.pem"', "go together"),
        ('dask_listen = "0.0.0.0:7504"', "an address that workers can dial"),
    ],
)
def test_a_bad_config_names_the_key(keys, complaint, tmp_path):
    (path := tmp_path / "sphered.toml").write_text(f'masters = ["m:1"]\ncredentials = "c"\n{keys}')
    with pytest.raises(BadConfig, match=complaint):
        SpheredConfig.load(path)


def test_dask_is_off_until_the_admin_names_a_cluster(cluster, folder):
    jobs = Jobs(cluster, folder)
    jobs.given({"a": "text\n"})
    assert "`dask_scheduler`" in jobs.failure(engine="dask", command="cat")


@pytest.mark.parametrize(
    ("address", "keys", "complaint"),
    [
        ("tcp://scheduler:1", {}, "in the clear"),
        ("192.0.2.1:1", {}, "in the clear"),
        ("tcp://scheduler:1", {"dask_trust_network": True}, "`dask_users`"),
        ("tls://scheduler:1", {"dask_tls_ca": "a", "dask_tls_identity": "b"}, "`dask_users`"),
        ("tcp://localhost:1", {}, "`dask_users`"),
        ("[::1]:1", {}, "`dask_users`"),
    ],
)
async def test_the_key_leaves_the_host_in_the_clear_only_by_consent(
    address, keys, complaint, tmp_path, monkeypatch
):
    monkeypatch.setattr("sphered.dask.engine.Credentials", Mock())
    config = SpheredConfig([], tmp_path, dask_scheduler=address, dask_credentials=tmp_path, **keys)
    with pytest.raises(SectorError, match=complaint):  # with no user listed, nothing is dialled
        async with DaskEngine(config, Mock(), Mock(), Mock()).open(1000):
            pass


def test_a_worker_is_beside_a_slave_of_its_own_host_only():
    slaves = {"a": "127.0.0.1", "b": "127.0.0.1", "far": "192.0.2.1"}
    assert [slave_beside("w", rank, slaves) for rank in range(3)] == ["a", "b", "a"]
    assert slave_beside("b", 0, slaves) == "b"
    assert slave_beside("far", 0, {"far": slaves["far"]}) == ""


def test_an_invitation_keeps_its_secrets_out_of_dasks_logs():
    assert "hush" not in repr([WorkerInvitation("id", "hush", "", b"", b"hush", {})])
