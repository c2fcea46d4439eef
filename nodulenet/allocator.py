"""Telling glibc to keep freed memory. Fresh pages for every feature map take as long as the convolutions do."""

import ctypes
import mmap
import sys

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_HEAP_BYTES = 1 << 30


def keep_freed_memory() -> None:
    """Affects the whole process, so commands call it and the library does not."""
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    if libc is None or not hasattr(libc, "mallopt"):
        return
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    libc.mallopt(_M_ARENA_MAX, 1)
    # The heap grows now, untouched and so at no cost, to ask that it be filled with huge pages later.
    libc.valloc.restype = ctypes.c_void_p
    heap = ctypes.c_void_p(libc.valloc(ctypes.c_size_t(_HEAP_BYTES)))
    if heap:
        libc.madvise(heap, ctypes.c_size_t(_HEAP_BYTES), mmap.MADV_HUGEPAGE)
        libc.free(heap)
