"""In-memory objects, as a worker sees them: sealed memory files that the host holds for it."""

import fcntl
import mmap
import os
import pickle
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import xxhash

from sectorfs.base import linux
from sphered.runner.task_io import TaskIO

SEALS = linux.F_SEAL_WRITE | linux.F_SEAL_SHRINK | linux.F_SEAL_GROW
ALIGNMENT = 64

Chunks = Iterable[bytes | memoryview]


def mapped(descriptor: int) -> memoryview:
    if not (size := os.fstat(descriptor).st_size):
        return memoryview(b"")
    # Older kernels refuse a shared mapping of a sealed file. A private one copies no page either.
    return memoryview(mmap.mmap(descriptor, size, mmap.MAP_PRIVATE, mmap.PROT_READ))


class Objects:
    """Gets in-memory objects from the host, and builds and offers those that it lacks."""

    def __init__(self, io: TaskIO) -> None:
        self._io = io
        # By name and `lasting`. A fresh mapping would fault on every page.
        self._loaded: dict[tuple[bytes, bool], Any] = {}

    def forget(self) -> None:
        """Lets go of what the host may have dropped."""
        self._loaded.clear()

    def buffer(self, name: object, content: Callable[[], Chunks]) -> memoryview:
        found: memoryview = self._get(name, True, content, lambda view: view)
        return found

    def value(self, name: object, lasting: bool, build: Callable[[], Any]) -> Any:
        return self._get(name, lasting, lambda: _pickled(build()), _unpickled)

    def _get(
        self,
        name: object,
        lasting: bool,
        content: Callable[[], Chunks],
        load: Callable[[memoryview], Any],
    ) -> Any:
        digest = xxhash.xxh3_128_digest(repr(name).encode())
        if (digest, lasting) in self._loaded:
            self._io.note_use(digest, lasting)
            return self._loaded[digest, lasting]
        descriptor = self._io.recall(digest, lasting)
        is_new = descriptor is None
        if descriptor is None:
            descriptor = linux.memfd_create("object")
        with open(descriptor, "wb") as file:
            if is_new:
                file.writelines(content())
                file.flush()
                fcntl.fcntl(descriptor, linux.F_ADD_SEALS, SEALS)
                if not self._io.keep(digest, lasting, descriptor):
                    return load(mapped(descriptor))
            self._loaded[digest, lasting] = load(mapped(descriptor))
            return self._loaded[digest, lasting]


def _pickled(value: Any) -> Iterator[bytes | memoryview]:
    """The pickle and then its arrays, each aligned and after its length."""
    arrays: list[pickle.PickleBuffer] = []
    skeleton = pickle.dumps(value, protocol=5, buffer_callback=arrays.append)
    for part in (memoryview(skeleton), *(array.raw() for array in arrays)):
        yield struct.pack("Q", len(part)).ljust(ALIGNMENT, b"\0")
        yield part
        yield bytes(-len(part) % ALIGNMENT)


def _unpickled(view: memoryview) -> Any:
    parts = []
    while view:
        (length,) = struct.unpack_from("Q", view)
        parts.append(view[ALIGNMENT : ALIGNMENT + length])
        view = view[ALIGNMENT + length + -length % ALIGNMENT :]
    return pickle.loads(parts[0], buffers=parts[1:])
