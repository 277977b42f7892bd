"""Assigns to the variables of running code, as a debugger does."""

import ctypes
import sys
from types import FrameType


def assign(frame: FrameType, values: dict[str, object]) -> None:
    if values:
        frame.f_locals.update(values)
        if sys.version_info < (3, 13):  # before PEP 667, a function's f_locals is only a snapshot
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
