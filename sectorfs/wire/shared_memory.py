"""Memory files, through which programs on one host pass many bytes without a socket."""

import ctypes
import fcntl
import mmap
import os

from sectorfs.base import linux

HUGE_PAGE = 2 << 20
_MAP_FIXED = 0x10

_libc = ctypes.CDLL(None, use_errno=True)
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.mmap.restype = ctypes.c_void_p


class SharedMemory:
    """A memory file of fixed size, mapped here, whose descriptor can go to another program."""

    def __init__(self, name: str, size: int) -> None:
        self.descriptor = linux.memfd_create(name)
        try:
            os.ftruncate(self.descriptor, size)
            # Without seals the other side could shrink the file, and we would crash on its pages.
            seals = linux.F_SEAL_SHRINK | linux.F_SEAL_GROW | linux.F_SEAL_SEAL
            fcntl.fcntl(self.descriptor, linux.F_ADD_SEALS, seals)
            self.view = map_aligned(self.descriptor)
        except OSError:
            self.close()
            raise
        self._enlarged: set[int] = set()

    def small_pages(self, start: int, end: int) -> list[int]:
        """The offsets of the huge pages that fit in the range, and have not been asked for."""
        fitting = range(start + -start % HUGE_PAGE, end - HUGE_PAGE + 1, HUGE_PAGE)
        return [offset for offset in fitting if offset not in self._enlarged]

    def enlarge(self, pages: list[int]) -> None:
        """Asks for huge pages, which are quicker to copy from and to map. It takes a while."""
        self._enlarged.update(pages)
        for offset in pages:
            address = linux.address_of(self.view) + offset
            ctypes.string_at(address, 1)  # the kernel collapses no range that is all hole
            _libc.madvise(address, HUGE_PAGE, linux.MADV_COLLAPSE)  # a failure only costs speed

    def unmap(self) -> None:
        """Stops the pages from counting as this process's memory. They keep their content."""
        _libc.madvise(linux.address_of(self.view), len(self.view), mmap.MADV_DONTNEED)

    def close(self) -> None:
        os.close(self.descriptor)


def map_aligned(descriptor: int) -> memoryview:
    """The whole file, at an address where the kernel can map huge pages of it."""
    size = os.fstat(descriptor).st_size
    room = memoryview(mmap.mmap(-1, size + HUGE_PAGE))  # unmaps the file too, when it is freed
    view = room[-linux.address_of(room) % HUGE_PAGE :][:size]
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    address = linux.address_of(view)
    if _libc.mmap(address, size, access, flags, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return view
