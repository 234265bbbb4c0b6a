"""What a file is packed in, told by its first bytes, and unpacking it in bounded memory.

A name never decides, and a compressed file that is cut short or damaged always fails.
"""

import bz2
import contextlib
import lzma
import re
from collections.abc import Iterator

from sectorfs.errors import SectorError, quoted
from sphered.records.formats import BadRecords
from sphered.records.stored import LARGEST_READ, Stored, chunks_of, file_of

SIGNATURE_BYTES = 1024

# These are unpacked. Each has its usual suffix, which is also xopen's name for it.
COMPRESSIONS = {"gzip": "gz", "bzip2": "bz2", "xz": "xz", "zstd": "zst"}
# Two files of these kinds, end to end, are one valid file.
JOINABLE = (*COMPRESSIONS, "lz4")
PICTURES = ("PNG", "JPEG", "GIF", "TIFF", "FITS")

_SIGNATURES = {
    "gzip": rb"\x1f\x8b\x08",
    "bzip2": rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\0",
    "zstd": rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18\x04\0\0\0",
    "lz4": rb"\x04\x22\x4d\x18",
    "compress (.Z)": rb"\x1f\x9d\x90",
    "lzma": rb"\x5d\0\0.\0\xff{8}",
    "Snappy": rb"\xff\x06\0\0sNaPpY",
    "zip": rb"PK(?:\x03\x04|\x05\x06)",
    "tar": rb".{257}ustar(?:\0|  \0)",
    "7z": rb"7z\xbc\xaf\x27\x1c",
    "rar": rb"Rar!\x1a\x07",
    "BAM": rb"BAM\x01",
    "BCF": rb"BCF\x02",
    "CRAM": rb"CRAM[\x01-\x04]",
    "Parquet": rb"PAR1[\x15\x19].",
    "ORC": rb"ORC.{0,8}[\0-\x08]",
    "Arrow": rb"ARROW1\0\0",
    "Avro": rb"Obj\x01",
    "HDF5": rb"\x89HDF\r\n",
    "NetCDF": rb"CDF[\x01\x02\x05]",
    "NumPy": rb"\x93NUMPY",
    "SQLite": rb"SQLite format 3\0",
    "Office": rb"\xd0\xcf\x11\xe0\xa1\xb1",
    "PDF": rb"%PDF-\d\.\d",
    "PNG": rb"\x89PNG\r\n",
    "JPEG": rb"\xff\xd8\xff[\xdb\xe0-\xef]",
    "GIF": rb"GIF8[79]a.{0,8}\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "FITS": rb"SIMPLE  = {20}T[^\n]{130}",
    "WAV": rb"RIFF.{4}WAVE",
    "MP4": rb"\0\0\0.ftyp",
}
PACKINGS = tuple(_SIGNATURES)
_SIGNATURE = re.compile(b"|".join(b"(%b)" % each for each in _SIGNATURES.values()), re.DOTALL)
_BGZF = re.compile(rb"\x1f\x8b\x08\x04.{8}BC\x02\0", re.DOTALL)
_BGZF_END = b"\x1b\0\x03" + bytes(9)  # the size and content of an empty block


def packing_of(head: bytes) -> str:
    """The name of the compression, archive or binary format that starts so, or ""."""
    found = _SIGNATURE.match(head)
    return PACKINGS[found.lastindex - 1] if found and found.lastindex else ""


def innermost_packing(head: bytes) -> str:
    """Like `packing_of`, but looks inside compression, so that a tar.gz counts as tar."""
    packing = packing_of(head)
    if packing in COMPRESSIONS:
        with contextlib.suppress(BadRecords):
            inner = next(_decompressed(b"", packing, iter([head]), SIGNATURE_BYTES), b"")
            return packing_of(inner) or packing
    return packing


def without_suffix(name: str, packing: str) -> str:
    """What a file is called once it is unpacked."""
    if packing not in COMPRESSIONS:
        return name
    return re.sub(rf"(?i)\.(?:{COMPRESSIONS[packing]}|bgzf?|gzip|zstd)(?=(?:\.\d+)?$)", "", name)


def unpacked(stored: Stored) -> Iterator[bytes]:
    """The bytes of a plain or compressed file. Any other packing is refused."""
    head = stored.read(0, min(stored.size, SIGNATURE_BYTES))
    packing, chunks = packing_of(head), chunks_of(stored, 0, stored.size)
    if packing in COMPRESSIONS:
        if _BGZF.match(head) and not _has_end_block(stored):
            raise BadRecords(
                f"{quoted(stored.name)} is truncated: it is BGZF, and lacks the block that ends "
                "such a file. Copy it in again"
            )
        chunks = _decompressed(stored.name, packing, chunks, LARGEST_READ)
        head = next(chunks, b"")
        _refuse_packed(stored.name, packing_of(head), f" within {packing}")
        yield head
    else:
        _refuse_packed(stored.name, packing, "")
        if is_damaged_at_start(stored.name, head):
            raise BadRecords(
                f"{quoted(stored.name)} is neither compressed nor text: it is truncated or "
                "damaged, so copy it in again"
            )
    yield from chunks


def is_damaged_at_start(name: bytes, head: bytes) -> bool:
    """Whether a file with no signature is named as compressed, and is not plain text either."""
    suffix = name.lower().rpartition(b".")[2].decode(errors="replace")
    if b"." not in name or suffix not in COMPRESSIONS.values():
        return False
    return (len(head) < 10 and b"\n" not in head) or b"\0" in head


def _refuse_packed(name: bytes, packing: str, within: str) -> None:
    if packing:
        what = "archive" if packing in ("zip", "tar", "7z", "rar") else "file"
        raise BadRecords(
            f"{quoted(name)} is not text but a {packing} {what}{within}: unpack or convert it "
            'first, or set records = "file" and have the program do that'
        )


def _has_end_block(stored: Stored) -> bool:
    return stored.read(stored.size - len(_BGZF_END), stored.size) == _BGZF_END


def _decompressed(name: bytes, packing: str, chunks: Iterator[bytes], size: int) -> Iterator[bytes]:
    from xopen import xopen

    try:
        if packing in ("bzip2", "xz"):
            yield from _every_stream(packing, chunks, size)
        else:
            with xopen(file_of(chunks), "rb", threads=0, format=COMPRESSIONS[packing]) as file:
                yield from iter(lambda: file.read(size), b"")
    except EOFError:
        raise BadRecords(f"{quoted(name)} is truncated: copy it in again") from None
    except (SectorError, MemoryError):
        raise
    except Exception as error:  # each library that xopen may choose has an error of its own
        raise BadRecords(f"{quoted(name)} cannot be decompressed: {error}") from None


def _every_stream(packing: str, chunks: Iterator[bytes], size: int) -> Iterator[bytes]:
    """Decompresses concatenated bzip2 or xz streams, and raises if any is damaged.

    xopen would use bz2.open and lzma.open, which take a damaged stream for the end of the file.
    """
    start = bz2.BZ2Decompressor if packing == "bzip2" else lzma.LZMADecompressor
    stream = start()
    for data in chunks:
        while data := data.lstrip(b"\0") if stream.eof else data:  # zeros may pad a stream
            stream = start() if stream.eof else stream
            yield from filter(None, [stream.decompress(data, size)])
            while not stream.eof and not stream.needs_input:
                yield stream.decompress(b"", size)
            data = stream.unused_data if stream.eof else b""
    if not stream.eof:
        raise EOFError
