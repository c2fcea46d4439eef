"""A front door: the public name of `base/allocator.py`."""

from nodulenet.base.allocator import keep_freed_memory

__all__ = ["keep_freed_memory"]
