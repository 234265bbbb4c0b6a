"""What a slave tells Prometheus."""

from sectorfs.base.metrics import Metric
from sectorfs.slave.server.membership import Membership
from sectorfs.slave.server.orders import Orders
from sectorfs.slave.server.service import DataService


async def of_slave(service: DataService, orders: Orders, membership: Membership) -> list[Metric]:
    vitals, master = orders.vitals(), membership.master
    return [
        Metric.of_connection(master is not None and not master.closed.is_set()),
        Metric("disk_capacity_bytes", "The size of its disk, or its `capacity`", vitals.total),
        Metric("disk_free_bytes", "What is free of that", vitals.free),
        Metric("disk_used_bytes", "What its extents take", service.store.index.used),
        Metric("disk_failing", "1 if its disk takes no writes", bool(vitals.fault)),
        Metric(
            "damaged_copies_total", "Copies that failed a checksum", service.store.corrupt_count
        ),
        Metric("transfers", "Transfers in progress", vitals.load),
        Metric(
            "transferred_bytes_total",
            "Bytes written by clients, and read over a socket",
            dict(service.transferred),
            ("direction",),
        ),
    ]
