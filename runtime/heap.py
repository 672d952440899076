"""Tells glibc when to keep freed memory, and when to give it back. Other C libraries are left alone."""

import ctypes
import gc
import platform

TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3  # mallopt's parameters


def keep_freed_memory() -> None:
    """glibc returns each large tensor to the system and faults it in again, which can outlast the arithmetic."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(MMAP_THRESHOLD, 256 << 20)
        ctypes.CDLL(None).mallopt(TRIM_THRESHOLD, 512 << 20)


def release_freed_memory() -> None:
    """For when another process is about to need it."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
