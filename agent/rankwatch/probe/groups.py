"""The process groups of this rank, under ids on which all of their members agree."""

from __future__ import annotations

import sys
import weakref
import zlib
from typing import Any, Iterator, Sequence

DEFAULT_TIMEOUT_SECONDS = 600.0


def runs_of(ranks: Sequence[int], limit: int = -1) -> list[tuple[int, int, int]]:
    """Write ranks, in their order, as (start, stop, step) ranges. A mesh's group is one range."""
    runs: list[tuple[int, int, int]] = []
    first = 0
    while first < len(ranks) and len(runs) != limit:
        step = ranks[first + 1] - ranks[first] if first + 1 < len(ranks) else 1
        last = first
        while last + 1 < len(ranks) and ranks[last + 1] - ranks[last] == step:
            last += 1
        runs.append((ranks[first], ranks[last] + step, step))
        first = last + 1
    return runs


def group_id(name: str, backend: str, ranks: Sequence[int]) -> str:
    return f"{name}/{backend}/{zlib.crc32(repr(runs_of(ranks)).encode()):x}"


def label_of(name: str, description: str) -> str:
    return name[:8] if description in ("", "undefined") else description


class Group:
    """One back end of one process group. A mixed group counts its CPU and GPU ops apart."""

    def __init__(self, handle: Any, name: str, ranks: list[int], backend: str, device: str) -> None:
        self.handle = weakref.ref(handle)  # A strong one keeps a destroyed group's threads alive.
        self.name, self.ranks, self.backend, self.device = name, ranks, backend, device
        self.id = group_id(name, backend, ranks)
        self.label = label_of(name, getattr(handle, "group_desc", ""))

    def _backend(self) -> Any:
        handle: Any = self.handle()
        if not hasattr(handle, "_get_backend"):
            return handle
        return handle._get_backend(sys.modules["torch"].device(self.device))

    def count(self) -> int:
        try:
            return int(self._backend()._get_sequence_number_for_group())
        except (AttributeError, RuntimeError):  # Destroyed, or a back end that does not count.
            return 0

    def describe(self) -> dict[str, Any]:
        try:
            timeout = self._backend().options._timeout.total_seconds()
        except (AttributeError, RuntimeError):
            timeout = DEFAULT_TIMEOUT_SECONDS
        return {
            "id": self.id,
            "name": self.label,
            "backend": self.backend,
            "runs": runs_of(self.ranks),
            "timeout_seconds": timeout if timeout > 0 else DEFAULT_TIMEOUT_SECONDS,
        }


def table(c10d: Any, name: str) -> Any:
    """One of c10d's tables of groups: module globals until torch 1.13, then fields of `_world`."""
    world = getattr(c10d, "_world", None)
    return getattr(c10d, f"_{name}", {}) if world is None else getattr(world, name, {})


def _backends(c10d: Any, handle: Any) -> Iterator[tuple[str, str]]:
    config = table(c10d, "pg_backend_config").get(handle) or table(c10d, "pg_map")[handle][0]
    seen = set()
    for pair in str(config).split(","):
        device, _, backend = pair.rpartition(":")
        if backend not in seen:
            seen.add(backend)
            yield backend, device or ("cuda" if backend == "nccl" else "cpu")


def discover(c10d: Any) -> list[Group]:
    groups: list[Group] = []
    default = c10d.GroupMember.WORLD
    for handle, name in list(table(c10d, "pg_names").items()):
        local_ranks = table(c10d, "pg_group_ranks")[handle]
        ranks = sorted(local_ranks, key=local_ranks.get)
        for backend, device in _backends(c10d, handle):
            group = Group(handle, name, ranks, backend, device)
            if handle is default:
                group.label = "default"
            elif not name.isdigit():
                # Hashed names can differ between members (torch 2.13); the order of making cannot.
                twins = sum(other.ranks == ranks and other.backend == backend for other in groups)
                group.id = group_id(f"twin{twins}", backend, ranks)
            groups.append(group)
    return groups
