"""When glibc returns freed memory to the kernel."""

import ctypes
import functools

_BLOCK_BYTES = 16 << 20
_M_ARENA_MAX = -8


@functools.cache
def keep_message_buffers() -> None:
    """Without this, page faults take more than half of the time that large messages need.

    glibc raises its thresholds to the largest block that has been freed. Unlike mallopt, that is
    something which any program may do, and so is fit for a library.
    """
    bytes(_BLOCK_BYTES)


def use_one_arena() -> None:
    """Call it before there are threads. `malloc_trim` cannot shorten their own arenas."""
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def return_freed_memory() -> None:
    """For the server's own processes."""
    ctypes.CDLL(None).malloc_trim(0)
