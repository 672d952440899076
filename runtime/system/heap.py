"""Tells the allocators when to keep freed memory, and when to give it back. Of C libraries, only glibc is told."""

import ctypes
import gc
import mmap
import os
import platform
import threading
import time
from functools import cache

TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3  # mallopt's parameters
TRIM_SECONDS = 8
KERNELS = 64  # kept by oneDNN. It makes one for each shape, and attention has a new shape at every token
PAGEOUT = 21  # madvise's


@cache
def tune_allocators() -> None:
    """glibc returns each large tensor to the system and faults it in again, which can outlast the arithmetic."""
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")  # else a GPU's memory fragments
    for cache_size in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # oneDNN's, and PyTorch's around it
        os.environ.setdefault(cache_size, str(KERNELS))
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(MMAP_THRESHOLD, 256 << 20)
        ctypes.CDLL(None).mallopt(TRIM_THRESHOLD, 512 << 20)
        threading.Thread(target=trim_now_and_then, daemon=True).start()


def trim_now_and_then() -> None:
    """Holes in the heap that nothing fits again would otherwise add up to gigabytes."""
    while True:
        time.sleep(TRIM_SECONDS)
        ctypes.CDLL(None).malloc_trim(0)


def release_freed_memory() -> None:
    """For when another process is about to need it."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def page_out(address: int, size: int) -> None:
    """Let Linux take back the file-backed pages here, which will not be read for a while. Nothing is lost."""
    if platform.libc_ver()[0] == "glibc":
        start = address - address % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + size - start), PAGEOUT)
