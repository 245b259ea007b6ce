"""Whether the main thread waits for its GPU, and for how long it has been in that one call."""

from __future__ import annotations

import ctypes
from types import FrameType
from typing import Iterable

SYNC_NAMES = frozenset({"item", "cpu", "tolist", "numpy", "synchronize", "_cuda_synchronize"})
# A copy waits for the work that is queued before it. Lines that do not wait have these names too.
_COPY_NAMES = frozenset({"copy_", "to", "cuda"})


def is_sync(file: str, names: Iterable[str]) -> bool:
    """A graph's replay waits too, once the GPU's queue is full."""
    return not SYNC_NAMES.isdisjoint(names) or file.endswith("/torch/cuda/graphs.py")


class DeviceWait:
    """A loop that replays graphs is at the same instruction in every sample, as a hung one is.

    So the interpreter is asked to empty a set, which it does at the main thread's next bytecode.
    That is a call from C to C, and runs no Python that could be traced or interrupted.
    """

    def __init__(self) -> None:
        self._asked_at: set[float] = set()

    def seconds(self, frame: FrameType, names: list[str], now: float) -> float:
        for asked_at in self._asked_at.copy():
            return now - asked_at
        if is_sync(frame.f_code.co_filename, names) or not _COPY_NAMES.isdisjoint(names):
            self._asked_at.add(now)
            api = ctypes.pythonapi  # Indexing gives functions whose argtypes nobody has set.
            if api["Py_AddPendingCall"](api["PySet_Clear"], ctypes.py_object(self._asked_at)):
                self._asked_at.clear()  # Its queue is full.
        return 0
