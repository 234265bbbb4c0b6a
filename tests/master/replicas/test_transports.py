from sectorfs.master.replicas.transports import SHARING_SECONDS, SharedCap
from sectorfs.protocol.links import LinkUse, Transport

CAP = 12 << 20


def use(moved=0, eager=False):
    return LinkUse(1, Transport.SRT, 0.08, 0.0, moved, eager)


def test_eager_links_share_what_modest_ones_leave_and_silent_ones_give_way():
    cap = SharedCap(CAP)
    cap.note(("a", 1), use(eager=True), now=0)
    assert cap.share(("a", 1)) == CAP
    cap.note(("b", 1), use(eager=True), now=0)
    cap.note(("c", 1), use(moved=2 << 20), now=0)
    assert cap.share(("a", 1)) == cap.share(("b", 1)) == 5 << 20
    assert cap.share(("c", 1)) == 4 << 20
    cap.note(("a", 1), use(eager=True), now=SHARING_SECONDS)
    assert cap.share(("a", 1)) == CAP
