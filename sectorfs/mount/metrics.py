"""What a mount tells Prometheus, besides the kernel's requests."""

from sectorfs.base.metrics import Metric
from sectorfs.client.files.files import Files


async def of_mount(files: Files) -> list[Metric]:
    session = files.client.session
    return [
        Metric.of_connection(session.connection is not None),
        Metric("open_files", "Files that it holds open at the master", len(session.handles)),
        Metric("buffered_bytes", "Memory for unsent writes and read-ahead", files.budget.used),
    ]
