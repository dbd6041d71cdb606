"""Giving freed memory back to the system."""

from __future__ import annotations

import ctypes
import platform


def trim() -> None:
    """glibc keeps what each thread has freed, and over a long pass those holes add up."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
