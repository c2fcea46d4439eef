"""Tuning how memory is managed. This affects the whole process, so commands do it and the library does not."""

import ctypes
import gc
import mmap
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# From glibc's malloc.h and Linux's mman.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
_MADV_POPULATE_WRITE = 23

_HEAP_BYTES = 2**30
_NEVER_TRIM_BYTES = 2**31 - 1  # the most that a C int holds


def keep_freed_memory(needed_soon: int = 0) -> None:
    """Tells glibc to keep freed memory. Fresh pages for every feature map take as long as the convolutions do.

    Args:
        needed_soon: Bytes to fetch at once on another core, while this one imports torch.
    """
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "mallopt"):
        return
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, _NEVER_TRIM_BYTES)
    libc.mallopt(_M_ARENA_MAX, 1)
    if not hasattr(mmap, "MADV_HUGEPAGE"):  # Some builds of Python lack it.
        return
    # The heap grows now, untouched and so at no cost, to ask that it be filled with huge pages later.
    libc.valloc.restype = ctypes.c_void_p
    heap = ctypes.c_void_p(libc.valloc(ctypes.c_size_t(_HEAP_BYTES)))
    if not heap:
        return
    libc.madvise(heap, ctypes.c_size_t(_HEAP_BYTES), mmap.MADV_HUGEPAGE)
    libc.free(heap)
    if needed_soon:
        arguments = (heap, ctypes.c_size_t(needed_soon), _MADV_POPULATE_WRITE)  # It changes no byte.
        threading.Thread(target=libc.madvise, args=arguments, daemon=True).start()


@contextmanager
def long_lived() -> Iterator[None]:
    """Spares the garbage collector what is made inside: importing torch makes many objects and little garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
