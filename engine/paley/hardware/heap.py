"""Keeps a process's start cheap in time and in memory."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def lasting() -> Iterator[None]:
    """For imports, whose objects live as long as the process. Collecting among them adds a fifth to their time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def trim() -> None:
    """Gives the system back what loading has freed."""
    with suppress(AttributeError):  # only glibc has it, and only glibc keeps that memory
        ctypes.CDLL(None).malloc_trim(0)
