"""What is stored about a finished segment. No I/O happens here."""

from sectorfs.errors import ProtocolError
from sectorfs.wire.messages import Message
from sphered.model.protocol import Result
from sphered.model.range_tables import is_valid
from sphered.records.shape import OutputShape


class SegmentResult(Message, frozen=True):
    """What a segment wrote. It is stored in the note of the file with its bytes."""

    size: int = 0  # of that whole file
    data: bytes = b""  # a range table by bucket
    lengths: bytes = b""  # likewise
    side_data: bytes = b""  # a table by place in `side_files`
    side_files: list[tuple[bytes, int]] = []  # name and mode
    checksum: int = 0
    shape: OutputShape = OutputShape()
    header: bytes = b""
    open_line: bool = False
    value: bytes = b""
    failure: str = ""
    skipped: bool = False
    bytes_read: int = 0
    bytes_local: int = 0
    bytes_written: int = 0
    cpu_seconds: float = 0.0
    peak_memory: int = 0
    keys: list[bytes] = []  # by which a later run may find it: see reuse_keys.py
    digests: dict[int, bytes] = {}  # by bucket
    durable: bool = False  # it was written as the job's output must be

    @classmethod
    def of(
        cls, result: Result, size: int, buckets: int, keys: list[bytes], *, durable: bool
    ) -> "SegmentResult":
        """`size` is that of all the attempt's extents."""
        if not (
            is_valid(result.data, buckets or 1, size)
            and is_valid(result.lengths, buckets or 1, size)
            and is_valid(result.side_data, len(result.side_files), size)
            and all(0 <= bucket < (buckets or 1) for bucket in result.digests)
        ):
            raise ProtocolError("an SPE host named bytes that it did not write")
        return cls(
            size,
            result.data,
            result.lengths,
            result.side_data,
            result.side_files,
            result.checksum,
            result.shape,
            result.header,
            result.open_line,
            result.value,
            skipped=result.skipped,
            bytes_read=result.bytes_read,
            bytes_local=result.bytes_local,
            bytes_written=result.bytes_written,
            cpu_seconds=result.cpu_seconds,
            peak_memory=result.peak_memory,
            keys=keys,
            digests=result.digests,
            durable=durable,
        )

    @property
    def fingerprint(self) -> tuple[int, bool, bytes]:
        """Equal for two attempts if what follows from one holds for the other."""
        return self.checksum, bool(self.failure), self.header

    @property
    def has_bytes(self) -> bool:
        return bool(self.data or self.lengths or self.side_data)
