"""PyTorch's Flight Recorders. NCCL's buffer is separate from that of the other back ends."""

from __future__ import annotations

import heapq
import os
import pickle
import re
import time
from typing import Any

from .entries import is_finished, is_p2p, ops_of
from .groups import Group

BUFFER_ENTRIES = "2000"
RECENT_OPS = 4
HISTORY_OPS = 64
_OLD_SIZE, _NEW_SIZE = "TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE"
_STATUS = re.compile(rb'completed_collective":"(-?\d+)","last_enqueued_collective":"(-?\d+)')
_DUMPS = {"nccl": "_dump_nccl_trace", "nccl-legacy": "_dump_nccl_trace", "xccl": "_dump_xccl_trace"}
_SHARED_DUMP = "_dump_fr_trace"


def _version(torch: Any) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", torch.version.__version__)[:2]))


def switch_on(torch: Any) -> None:
    """Give the recorder a size unless the user has. Newer torch warns of the old variable."""
    if _version(torch) < (2, 13) and _OLD_SIZE not in os.environ and _NEW_SIZE not in os.environ:
        has_new_name = hasattr(torch._C._distributed_c10d, _SHARED_DUMP)
        os.environ[_NEW_SIZE if has_new_name else _OLD_SIZE] = BUFFER_ENTRIES


class Recorder:
    """Made only once a group exists: an earlier dump would fix the size before the script can."""

    def __init__(self, torch: Any, groups: list[Group]) -> None:
        self.native = torch._C._distributed_c10d
        self.version = _version(torch)
        self.groups: dict[str, list[Group]] = {}
        for group in groups:
            if self._records(group.backend):
                self.groups.setdefault(_DUMPS.get(group.backend, _SHARED_DUMP), []).append(group)
        # On ROCm every dump of NCCL's buffer may call into RCCL, and hang there.
        unsafe = _DUMPS["nccl"] if getattr(torch.version, "hip", None) else ""
        dumps = [
            getattr(self.native, f"{name}_json", None) for name in self.groups if name != unsafe
        ]
        self.status_dumps = [dump for dump in dumps if dump]

    def _records(self, backend: str) -> bool:
        if os.environ.get(_NEW_SIZE, os.environ.get(_OLD_SIZE)) == "0":
            return False
        # With blocking wait no watchdog retires entries. The stack shows the op instead.
        waits = os.environ.get("TORCH_NCCL_BLOCKING_WAIT", os.environ.get("NCCL_BLOCKING_WAIT"))
        if backend.startswith("nccl") and waits not in (None, "0"):
            return False
        # The `nccl2` back end has a recorder of its own, which Python cannot dump (2.14).
        if backend == "nccl" and os.environ.get("TORCH_DIST_USE_NCCL2") == "1":
            return False
        # Before 2.4 a dump always has stacks, which would hold the GIL for seconds.
        known = self.version >= (2, 4) and (backend == "gloo" or backend in _DUMPS)
        return known and hasattr(self.native, _DUMPS.get(backend, _SHARED_DUMP))

    def recorded(self) -> list[str]:
        return [group.id for groups in self.groups.values() for group in groups]

    def status(self) -> list[tuple[bytes, bytes]]:
        """Each group's last completed and enqueued numbers: a sign of life, never of blame."""
        found = []
        for dump in self.status_dumps:
            text = dump(False, False)
            found += _STATUS.findall(text, max(0, text.rfind(b'"pg_status"')))
        return found

    def read(self, with_stacks: bool) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """Unfinished and finished ops. This holds the GIL and queries the GPU: stalls only."""
        pending: list[dict[str, Any]] = []
        finished: list[dict[str, Any]] = []
        keep = HISTORY_OPS if with_stacks else RECENT_OPS
        buffers = [self._entries(name, with_stacks) for name in self.groups]
        # Each buffer counts its entries apart.
        merged = heapq.merge(*buffers, key=lambda entry: entry.get("time_created_ns", 0))
        for order, entry in enumerate(merged):
            entry["record_id"] = order
        for groups, entries in zip(self.groups.values(), buffers):
            last_done = max((e["record_id"] for e in entries if is_finished(e)), default=0)
            now_ns = time.time_ns()
            for group in groups:
                own = _own(entries, group)
                waiting, done = ops_of(own, group.id, group.ranks, now_ns, keep)
                if self.version < (2, 5) and any(map(is_p2p, own)):
                    # Until 2.5 transfers shift a rank's numbers, so members' numbers differ.
                    waiting, done = [{**op, "seq": 0} for op in waiting], []
                pending += [{**op, "overtaken": op["order"] < last_done} for op in waiting]
                finished += done
        return sorted(pending, key=lambda op: op["order"]), finished

    def _entries(self, name: str, with_stacks: bool) -> list[dict[str, Any]]:
        dump = pickle.loads(getattr(self.native, name)(True, with_stacks, False))
        return list(dump.get("entries", ()))


def _own(entries: list[dict[str, Any]], group: Group) -> list[dict[str, Any]]:
    """A group's entries, without those of a destroyed group that had the same name."""
    named = [entry for entry in entries if entry["process_group"][0] == group.name]
    if not named or named[-1]["collective_seq_id"] > group.count():
        return []
    return [entry for entry in named if entry["pg_id"] == named[-1]["pg_id"]]
