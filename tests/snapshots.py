"""A short way to write snapshots.

Each rank has a node of its own, and has stood still for a minute.
"""

from msgspec.structs import replace

from rankwatch.diagnosis.snapshot import Node, Rank, Snapshot
from rankwatch.probe.groups import runs_of
from rankwatch.wire.messages import Settings
from rankwatch.wire.observations import (
    Activity,
    Ending,
    Frame,
    Group,
    Inspection,
    Op,
    Process,
    Pulse,
    Standstill,
    Task,
    Wait,
)

NOW, PID = 1000.0, 100


def at(line):
    return (Frame("/job/train.py", line, "step"),)


def rank(
    *pending,
    seconds=60,
    busy=False,
    moves=False,
    state="S",
    wait="",
    line=1,
    ending=None,
    ended=60,
    counters=(),
    recorded=True,
    phase="joined",
    node=None,
    **seen,
):
    activity = (Activity(PID, PID, 0, 1.0, 0),) if busy else ()
    standstill = Standstill(seconds, activity, 0 if moves else seconds, False, seconds)
    main = Task(PID, PID, "MainThread", seen.pop("frames", at(line)), Wait(wait))
    inspection = Inspection(PID, 0, (main,), pending=pending, **{"answered": True} | seen)
    process = Process(PID, 0, 1, phase, ("world",), ("world",) * recorded)
    pulse = Pulse(PID, state, 0, seconds, counters, standstill=standstill)
    return Rank(
        0,
        Node("", **{"heard_at": NOW} | (node or {})),
        process,
        pulse,
        inspection,
        NOW,
        ending,
        NOW - ended,
    )


def op(seq, name="all_reduce", group="world", **more):
    return Op(name, group, seq, **more)


def transfer(name, peer, **more):
    return Op(name, "world", p2p=True, peer=peer, **more)


def syncs(*pending, **more):
    """As on NCCL: it has run ahead, and spins in `loss.item()`."""
    return rank(*pending, **{"busy": True, "names": ("loss", "item"), "line": 9} | more)


def idle(**more):
    return rank(**{"wait": "sleep", "line": 5} | more)


def works(*pending, **more):
    return rank(*pending, busy=True, moves=True, line=7, **more)


def advances(**more):
    busy = works(seconds=0.1, **more)
    return replace(busy, inspection=None, pulse=replace(busy.pulse, standstill=None))


def ended(ago=60, **ending):
    return rank(ending=Ending(**{"gone": True} | ending), ended=ago)


def left(**more):
    return rank(ending=Ending(gone=True, code=0), phase="left", **more)


def snapshot(ranks, backend="nccl", groups=None, timeout=600, **more):
    """A rank that is None has no agent."""
    members = {"world": range(len(ranks))} | (groups or {})
    placed = {
        n: replace(
            r,
            number=n,
            node=replace(r.node, name=f"node-{n}"),
            process=replace(r.process, rank=n, world_size=len(ranks)),
        )
        for n, r in enumerate(ranks)
        if r
    }
    return Snapshot(
        placed,
        {
            name: Group(name, name, backend, tuple(runs_of(numbers)), timeout)
            for name, numbers in members.items()
        },
        tuple(each.node for each in placed.values()),
        len(ranks),
        Settings(30),
        **more,
    )
