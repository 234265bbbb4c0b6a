"""Finding out whether a UDF has kept a memoryview of a buffer that the next task would reuse."""

import ctypes
import gc
import weakref
from typing import Self

GENERATIONS = 3


class ViewTracker:
    """Tells whether a UDF still holds a view of some memory.

    Every slice of the view, and every array on it, keeps one owner object alive. The tracker has
    only a weak reference to that object.
    """

    def __init__(self, owner: object) -> None:
        self._owner = weakref.ref(owner)

    @classmethod
    def of(cls, memory: memoryview) -> tuple[Self, memoryview]:
        owner = (ctypes.c_char * len(memory)).from_buffer(memory)
        return cls(owner), memoryview(owner).cast("B")

    @property
    def is_held(self) -> bool:
        return self._owner() is not None

    def is_outstanding(self) -> bool:
        """Whether it is held by anything but garbage."""
        for generation in range(GENERATIONS):
            if self.is_held:
                gc.collect(generation)
        return self.is_held
