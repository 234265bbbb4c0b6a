"""An SPE host counts every slave of its host as local."""

from collections import Counter
from types import SimpleNamespace

from sectorfs.protocol.extents import Placement, SlaveInfo, Slice
from sphered.jobs import streams
from sphered.jobs.callbacks import nearest_first
from sphered.jobs.hosts import HostPool
from sphered.jobs.workspace import on_any_disk
from sphered.scheduler.work import Node

# "b" has one certificate, and the slaves of "c" joined one by one.
DOMAINS = {"a": "a", "b": "b", "b:2": "b", "c1": "c", "c2": "c"}
SLAVES = {
    id: SlaveInfo(id, name, domain, 1, "/site/rack", "", domain)
    for id, (name, domain) in enumerate(DOMAINS.items())
}
A, B, B2, C1, C2 = SLAVES
NODES = [
    Node("a", "a", "/site/rack", 1, failure_domain="a"),
    Node("b", "b", "/site/rack", 1),  # it was listed before any of its slaves had joined
    Node("c", "c1", "/site/rack", 1, failure_domain="c"),
]


def test_a_segment_is_at_home_beside_any_disk_that_holds_it():
    def homes(*ids):
        found = HostPool.homes_beside(SimpleNamespace(_hosts=NODES), map(SLAVES.get, ids))
        return [home.slave for home in found]

    assert (homes(B2), homes(C2), homes(B, B2, A)) == (["b"], ["c1"], ["b", "a"])


def test_a_host_reads_from_its_own_disks_first():
    assert [nearest_first((A, B2, C2), SLAVES, node)[0] for node in NODES] == [A, B2, C2]


def test_bytes_that_are_spread_over_a_hosts_disks_count_together(monkeypatch):
    holders = [(A, B), (A, B2), (A, B, C1), (A, B2, C1)]
    slices = [Slice(0, 10, b"", 0, ids) for ids in holders]
    monkeypatch.setattr(streams, "slices_of", lambda spans: slices)
    monkeypatch.setattr(streams, "slaves_of", lambda spans: SLAVES)
    assert [slave.name for slave in streams.holders_of([])] == ["a", "b", "b:2"]


def test_attempts_write_to_each_disk_by_its_room_and_their_second_copy_elsewhere():
    a, b, b2 = SLAVES[A], SLAVES[B], SLAVES[B2]
    placement = Placement([b, a], 2, [(b, 300), (b2, 100)])
    drawn = Counter(
        tuple(slave.name for slave in on_any_disk(placement).slaves[:2]) for _ in range(1000)
    )
    assert drawn.keys() == {("b", "a"), ("b:2", "a")}
    assert drawn["b", "a"] > drawn["b:2", "a"]
