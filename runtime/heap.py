"""Tells the allocators when to keep freed memory, and when to give it back. Of C libraries, only glibc is told."""

import ctypes
import gc
import os
import platform

TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3  # mallopt's parameters


def tune_allocators() -> None:
    """glibc returns each large tensor to the system and faults it in again, which can outlast the arithmetic."""
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")  # else a GPU's memory fragments
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(MMAP_THRESHOLD, 256 << 20)
        ctypes.CDLL(None).mallopt(TRIM_THRESHOLD, 512 << 20)


def release_freed_memory() -> None:
    """For when another process is about to need it."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
