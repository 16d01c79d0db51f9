"""Huge pages for the CPU's large arrays. NumPy asks for them too.

Kernels walk down matrices whose rows are each a page or more, and with small pages they wait for the TLB.
"""

import ctypes
import mmap
import sys

_LEAST = 4 << 20


def ask_for_huge_pages(address: int, size: int) -> None:
    """Only a hint: the system may have none."""
    if size >= _LEAST and sys.platform == "linux":
        skipped = -address % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped), mmap.MADV_HUGEPAGE
        )
