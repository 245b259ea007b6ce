"""What the arguments of a call in progress say, for the ops that no recorder shows."""

from __future__ import annotations

import os
from types import FrameType
from typing import Any

from .frames import DDP_CALLS, P2P_CALLS, SETUP_CALLS
from .groups import Group, runs_of


def identity_in(call: FrameType) -> tuple[int, int]:
    """Rank and world size of a process that is still inside init_process_group."""
    arguments = call.f_locals
    rank, world_size = arguments.get("rank", -1), arguments.get("world_size", -1)
    return (
        int(os.environ.get("RANK", -1) if rank < 0 else rank),
        int(os.environ.get("WORLD_SIZE", -1) if world_size < 0 else world_size),
    )


def store_address_in(call: FrameType) -> str | None:
    """Where init_process_group connects. Empty for a file, and None if the environment says."""
    arguments = call.f_locals
    scheme, _, address = str(arguments.get("init_method") or "").partition("://")
    return None if scheme == "env" else address.partition("?")[0] * (scheme == "tcp")


def op_in(call: FrameType, groups: list[Group]) -> dict[str, Any]:
    name, arguments = call.f_code.co_name, call.f_locals
    if name in SETUP_CALLS:
        ranks = arguments.get("ranks") if name == "new_group" else None
        return {"name": name, "runs": runs_of(sorted(ranks or ()))}
    handle = arguments.get("group") or arguments.get("process_group")
    handle = handle or getattr(arguments.get("self"), "process_group", None)
    chosen = [g for g in groups if (g.handle() is handle if handle else g.label == "default")]
    op: dict[str, Any] = {"name": DDP_CALLS.get(name, name)}
    if not chosen:
        return op
    op["group"] = chosen[0].id
    if name in P2P_CALLS:
        side = "src" if name.endswith("recv") else "dst"
        local = arguments.get(f"group_{side}")
        peer = arguments.get(side) if local is None else chosen[0].ranks[local]
        op.update(name=name[-4:], p2p=True, peer=None if peer is None else int(peer))
    return op
